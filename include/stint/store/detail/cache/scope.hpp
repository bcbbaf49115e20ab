#pragma once

#include <string>
#include <utility>

#include <stint/core/error.hpp>

namespace stint::detail {

/// Marks the calls that a cache makes to its inner store, so that an encrypting store can refuse to
/// hand it plain text. The mark is on the thread, so it passes through any wrappers between them.
class cache_scope {
 public:
  cache_scope() = default;
  cache_scope(const cache_scope&) = delete;
  cache_scope& operator=(const cache_scope&) = delete;
  ~cache_scope() { is_open_ = was_open_; }

  static void refuse_to_decrypt(const std::string& place) {
    if (!is_open_) return;
    throw config_error{"a cache around the encryption of " + place +
                       " would keep plain text on its disk; put the encrypted_store outside the "
                       "cached_store"};
  }

 private:
  static inline thread_local bool is_open_ = false;
  bool was_open_ = std::exchange(is_open_, true);
};

}  // namespace stint::detail

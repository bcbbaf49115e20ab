#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/time.hpp>
#include <stint/store/store.hpp>

namespace stint {
namespace detail {
struct key_wrapper;
}

/// What protects the data keys of an `encrypted_store`.
class wrapping_key {
 public:
  /// Reads 256 bits now: in hexadecimal, in base64 or raw.
  STINT_INLINE static wrapping_key from_file(const std::string& path);

  /// Runs `command wrap` and `command unwrap` when they are needed, without a shell. Each turns
  /// its standard input into its standard output, and exits with 2 if the key is not its own.
  STINT_INLINE static wrapping_key from_command(std::vector<std::string> command,
                                                seconds timeout = seconds{60});

 private:
  friend class encrypted_store;
  explicit wrapping_key(std::shared_ptr<const detail::key_wrapper> wrapper)
      : wrapper_{std::move(wrapper)} {}

  std::shared_ptr<const detail::key_wrapper> wrapper_;
};

/// Encrypts and authenticates the objects of another store with AES-256-GCM. Each folder in
/// `checkpoints` has a data key, and all else shares one. The name `stint-keys` is its own.
///
/// A wrong key throws `config_error`, a key command that fails `storage_error`, and bytes that are
/// not the ones written `damage_error`. Copies share their keys.
class encrypted_store : public detail::erased::store_handle {
 public:
  /// Touches nothing. `former` keys only unwrap.
  STINT_INLINE encrypted_store(any_store inner, const wrapping_key& key,
                               const std::vector<wrapping_key>& former = {});

  /// Wraps every data key with the present key, so that the former ones can go, and says how many
  /// there are. It is safe beside a running job, and to interrupt.
  STINT_INLINE std::size_t rewrap() const;
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/store/encrypted.ipp>
#endif

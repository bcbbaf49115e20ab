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

/// The user's key, which encrypts ("wraps") the data keys of an `encrypted_store`.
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

/// A store that encrypts and authenticates the objects of another with AES-256-GCM. Each folder in
/// `checkpoints` has a data key, and all other objects share one. The name `stint-keys` is
/// reserved. Any thread may call, and copies share their keys.
///
/// A wrong key throws `config_error`, a failing key command `storage_error`, and altered bytes
/// `damage_error`; only `size` gives a guess for a damaged object. `require_writable` tries the
/// key, and makes the store's data key if there is none. Unless the inner store is a
/// `piecewise_store`, `create` holds an encrypted copy in memory.
class encrypted_store : public detail::erased::store_handle {
 public:
  /// Makes no call to the inner store. `former` keys only unwrap.
  STINT_INLINE encrypted_store(any_store inner, const wrapping_key& key,
                               const std::vector<wrapping_key>& former = {});

  /// Wraps every data key with the present key, so that the former keys can go, and returns the
  /// number of data keys. It is safe beside a running job, and safe to interrupt.
  STINT_INLINE std::size_t rewrap() const;
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/store/encrypted.ipp>
#endif

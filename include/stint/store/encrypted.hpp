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
class encrypted_objects;
struct key_wrapper;
}  // namespace detail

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
class encrypted_store {
 public:
  /// Touches nothing. `former` keys only unwrap.
  STINT_INLINE encrypted_store(any_store inner, const wrapping_key& key,
                               const std::vector<wrapping_key>& former = {});

  /// Wraps every data key with the present key, so that the former ones can go, and says how many
  /// there are. It is safe beside a running job, and to interrupt.
  STINT_INLINE std::size_t rewrap() const;

  /// Tries the inner store and the wrapping key, and makes the store's data key if it has none. A
  /// key command that fails for a few seconds, and has never worked here, throws `config_error`.
  STINT_INLINE void require_writable() const;

  /// If the inner store is no `piecewise_store`, these hold an encrypted copy in memory.
  STINT_INLINE bool create(const std::string& key, std::span<const std::byte> bytes,
                           readers who = readers::anyone) const;
  STINT_INLINE bool create_streaming(const std::string& key, std::span<const std::byte> bytes,
                                     const arrival& await) const;
  STINT_INLINE void replace(const std::string& key, std::span<const std::byte> bytes) const;
  STINT_INLINE void append(const std::string& key, std::span<const std::byte> bytes) const;
  STINT_INLINE std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                               std::span<std::byte> into) const;
  /// A damaged object still has a size, which is a guess. Reading it throws.
  STINT_INLINE std::optional<std::uint64_t> size(const std::string& key) const;
  STINT_INLINE std::vector<std::string> list(const std::string& key) const;
  STINT_INLINE void remove(const std::string& key) const;
  STINT_INLINE std::string locate(const std::string& key) const;

 private:
  STINT_INLINE detail::encrypted_objects& objects_for(const std::string& key) const;

  std::shared_ptr<detail::encrypted_objects> objects_;
};

static_assert(streaming_store<encrypted_store>);

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/store/encrypted.ipp>
#endif

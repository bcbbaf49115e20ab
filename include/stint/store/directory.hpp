#pragma once

#include <string>

#include <stint/core/config.hpp>
#include <stint/store/store.hpp>

namespace stint {

/// The default store: a local or shared POSIX directory with hard links. Any thread may call. Names
/// that start with a dot are reserved for files that are being written.
///
/// The root and the folders directly in it may be symbolic links. A deeper link leads out of the
/// store, which reads through it, refuses to write there, and removes only the link.
class directory_store {
 public:
  /// Touches no file. A folder is made by the first write below it.
  STINT_INLINE explicit directory_store(const std::string& path);

  /// Opens the directory and calls `require_writable`.
  STINT_INLINE static directory_store writable(const std::string& path);

  /// Throws `config_error` unless the directory is there.
  STINT_INLINE static directory_store existing(const std::string& path);

  /// Makes the directory if need be, and throws `config_error` unless files can be created and
  /// linked in it. It waits for no disk.
  STINT_INLINE void require_writable() const;

  /// Large buffers that start on a 4 KiB boundary are written past the page cache.
  STINT_INLINE bool create(const std::string& key, std::span<const std::byte> bytes,
                           readers who = readers::anyone) const;
  STINT_INLINE bool create_streaming(const std::string& key, std::span<const std::byte> bytes,
                                     const arrival& await) const;
  /// Writes one piece while the next is produced, in 32 MiB of memory.
  STINT_INLINE bool create_from(const std::string& key, std::uint64_t size,
                                const piece_maker& produce, readers who = readers::anyone) const;
  STINT_INLINE void replace(const std::string& key, std::span<const std::byte> bytes) const;
  STINT_INLINE void append(const std::string& key, std::span<const std::byte> bytes) const;
  STINT_INLINE std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                               std::span<std::byte> into) const;
  STINT_INLINE std::optional<std::uint64_t> size(const std::string& key) const;
  STINT_INLINE std::vector<std::string> list(const std::string& key) const;
  STINT_INLINE void remove(const std::string& key) const;
  STINT_INLINE std::string locate(const std::string& key) const;

 private:
  /// The first symbolic link on the way to a key that leads out of the store, if there is one.
  STINT_INLINE std::optional<std::string> foreign_link(const std::string& key) const;
  STINT_INLINE std::string path_to_write(const std::string& key) const;

  std::string root_;
};

static_assert(streaming_store<directory_store> && piecewise_store<directory_store>);

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/store/directory.ipp>
#endif

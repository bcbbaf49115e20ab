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
///
/// `require_writable` makes the directory if need be, and throws `config_error` unless files can be
/// created and linked in it; it waits for no disk. Large buffers that start on a 4 KiB boundary are
/// written past the page cache. `create_from` writes one piece while the next is produced, in
/// 32 MiB of memory.
class directory_store : public detail::erased::store_handle {
 public:
  /// Touches no file. A folder is made by the first write below it.
  STINT_INLINE explicit directory_store(const std::string& path);
  /// Opens the directory and calls `require_writable`.
  STINT_INLINE static directory_store writable(const std::string& path);
  /// Throws `config_error` unless the directory is there.
  STINT_INLINE static directory_store existing(const std::string& path);
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/store/directory.ipp>
#endif

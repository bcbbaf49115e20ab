#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <stint/core/config.hpp>
#include <stint/core/time.hpp>
#include <stint/store/store.hpp>

namespace stint {
namespace detail {
class cached_reader;
}

/// Revisions for a store whose objects are files, taken from their inodes and times.
STINT_INLINE revision_source file_revisions(any_store files);

/// Revisions for the files of complete checkpoints in any store, taken from the checksum at the
/// start of their manifest. A shard that is overwritten under the same manifest is not noticed.
STINT_INLINE revision_source manifest_revisions(any_store run);

struct cache_options {
  /// The cache's folder, on a local disk. Any stores, processes and users may share it.
  std::string folder{};
  /// The most bytes that one user's blocks take there.
  std::uint64_t capacity = std::uint64_t{16} << 30U;
  /// How much is fetched and dropped at once.
  std::size_t block_bytes = std::size_t{8} << 20U;
  /// Smaller objects are read past the cache.
  std::uint64_t smallest = std::uint64_t{64} << 10U;
  /// How long to wait for another process's fetch before reading past the cache.
  seconds patience{30};
  /// Unless given, those of a `revisioned_store`, or else `file_revisions`.
  revision_source revisions{};
};

/// What one `cached_store` and its copies have read.
struct cache_statistics {
  std::uint64_t hit_bytes = 0;
  std::uint64_t fetched_bytes = 0;   ///< Into the cache.
  std::uint64_t bypassed_bytes = 0;  ///< Read past it.
  std::string last_problem{};        ///< With the cache's disk, which no call throws for.
};

/// A store that keeps what is read from another on local disk, so that a host's processes fetch
/// each block once between them. Every read asks for the object's revision, so no read is stale.
/// All other calls go straight to the inner store. Any thread may call.
///
/// If the inner store decrypts, a read throws `config_error`: the cache would hold plain text.
class cached_store : public detail::erased::store_handle {
 public:
  /// Checks the options, and touches neither the disk nor the inner store.
  STINT_INLINE cached_store(any_store inner, cache_options options);

  STINT_INLINE cache_statistics statistics() const;
  STINT_INLINE void require_writable() const;

  STINT_INLINE std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                               std::span<std::byte> into) const;

 private:
  std::shared_ptr<detail::cached_reader> reader_;
};

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/store/cached.ipp>
#endif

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

/// For a store that locates its objects as files: their inodes and times.
STINT_INLINE revision_source file_revisions(any_store files);

/// For any store, but only for the files of complete checkpoints: the start of their manifest,
/// which is a checksum of them all. It misses a shard that is overwritten under the same manifest.
STINT_INLINE revision_source manifest_revisions(any_store run);

struct cache_options {
  /// On a local disk. Any stores, processes and users may share it.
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

/// Of one store and its copies.
struct cache_statistics {
  std::uint64_t hit_bytes = 0;
  std::uint64_t fetched_bytes = 0;   ///< Into the cache.
  std::uint64_t bypassed_bytes = 0;  ///< Read past it.
  std::string last_problem{};        ///< With the cache's disk, which no call throws for.
};

/// Keeps what is read from another store on local disk, so that a host's processes fetch each
/// block once between them. Every read asks for the object's revision, so none is stale, whoever
/// changed the object. All else goes straight to the inner store.
///
/// If the inner store decrypts, a read throws `config_error`: the cache would hold plain text.
class cached_store : public detail::erased::store_handle {
 public:
  /// Touches nothing.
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

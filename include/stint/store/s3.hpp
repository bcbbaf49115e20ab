#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/store/s3_options.hpp>
#include <stint/store/store.hpp>

namespace stint {
namespace detail {
class s3_objects;
}

/// A store under a prefix of an S3 bucket. It needs the component `stint::s3`. Names that start
/// with a dot are not listed, and copies share their connections and credentials.
class s3_store {
 public:
  /// `s3://bucket[/prefix]`. It does not connect yet. A refusal throws `config_error` until the
  /// server has granted a request of that kind, read or write, and `storage_error` from then on.
  STINT_INLINE explicit s3_store(const std::string& url,
                                 const s3_options& options = s3_options::from_environment());

  /// Refuses `readers::owner`, which a bucket cannot honour.
  STINT_INLINE bool create(const std::string& key, std::span<const std::byte> bytes,
                           readers who = readers::anyone) const;
  /// Only the calling thread calls `await`.
  STINT_INLINE bool create_streaming(const std::string& key, std::span<const std::byte> bytes,
                                     const arrival& await) const;
  /// It holds one part of at most 16 MiB for each connection, or more above 156 GiB.
  STINT_INLINE bool create_from(const std::string& key, std::uint64_t size,
                                const piece_maker& produce, readers who = readers::anyone) const;
  STINT_INLINE void replace(const std::string& key, std::span<const std::byte> bytes) const;
  /// S3 cannot append, so this reads the whole object and writes it again.
  STINT_INLINE void append(const std::string& key, std::span<const std::byte> bytes) const;
  STINT_INLINE std::optional<std::size_t> read(const std::string& key, std::uint64_t offset,
                                               std::span<std::byte> into) const;
  STINT_INLINE std::optional<std::uint64_t> size(const std::string& key) const;
  STINT_INLINE std::vector<std::string> list(const std::string& key) const;
  /// It also aborts unfinished uploads.
  STINT_INLINE void remove(const std::string& key) const;
  STINT_INLINE std::string locate(const std::string& key) const;
  /// By their ETags.
  STINT_INLINE revision_source revisions() const;

 private:
  std::shared_ptr<const detail::s3_objects> objects_;
};

static_assert(streaming_store<s3_store> && piecewise_store<s3_store> && revisioned_store<s3_store>);

inline void add_s3(store_openers& stores, const s3_options& options) {
  stores["s3"] = [options](const std::string& url) -> any_store { return s3_store{url, options}; };
}

/// `add_s3(options.stores)` lets a job's stores be `s3://` URLs. The variables and AWS's files are
/// read only when one is opened.
inline void add_s3(store_openers& stores) {
  stores["s3"] = [](const std::string& url) -> any_store { return s3_store{url}; };
}

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/store/s3.ipp>
#endif

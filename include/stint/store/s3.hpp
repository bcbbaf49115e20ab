#pragma once

#include <string>

#include <stint/core/config.hpp>
#include <stint/store/s3_options.hpp>
#include <stint/store/store.hpp>

namespace stint {

/// A store under a prefix of an S3 bucket. It needs the component `stint::s3`. Any thread may call,
/// and copies share their connections and credentials. A failing request is retried until the
/// timeout. Names that start with a dot are not listed, and `create` refuses `readers::owner`.
///
/// `create_streaming` calls `await` only on the calling thread. `create_from` holds one part of at
/// most 16 MiB for each connection, or more above 156 GiB. `append` reads the object and writes it
/// again, `remove` also aborts unfinished uploads, and `revisions` gives ETags.
class s3_store : public detail::erased::store_handle {
 public:
  /// `s3://bucket[/prefix]`. It does not connect yet. A refusal throws `config_error` until the
  /// server has granted a request of that kind, read or write, and `storage_error` from then on.
  STINT_INLINE explicit s3_store(const std::string& url,
                                 const s3_options& options = s3_options::from_environment());
};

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

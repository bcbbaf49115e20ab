#pragma once

#include <string>

#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/time.hpp>
#include <stint/store/store.hpp>

namespace stint {

struct etcd_options {
  /// PEM files, for `etcds://`. Without a CA, the system's are trusted.
  std::string ca_file{};
  std::string certificate_file{};
  std::string key_file{};
  /// How long one request goes round the endpoints before the call fails.
  seconds timeout{15};

  /// From `ETCDCTL_CACERT`, `ETCDCTL_CERT`, `ETCDCTL_KEY` and `STINT_ETCD_TIMEOUT`.
  STINT_INLINE static etcd_options from_environment(
      const environment& variables = environment::of_process());
};

/// A store in an etcd cluster, for a job's rendezvous. It needs the component `stint::etcd`. Any
/// thread may call, and copies share their connections. Names that start with a dot are reserved,
/// and `create` refuses `readers::owner`.
class etcd_store : public detail::erased::store_handle {
 public:
  /// `etcd://host:port[,host:port...]/prefix`, or `etcds://` for TLS. It does not connect yet. If
  /// every endpoint turns it away before any has answered, that call throws `config_error`.
  STINT_INLINE explicit etcd_store(const std::string& url,
                                   const etcd_options& options = etcd_options::from_environment());
};

/// `add_etcd(options.stores)` lets a job's rendezvous be an `etcd://` or `etcds://` URL.
inline void add_etcd(store_openers& stores,
                     const etcd_options& options = etcd_options::from_environment()) {
  stores["etcd"] = stores["etcds"] = [options](const std::string& url) -> any_store {
    return etcd_store{url, options};
  };
}

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/store/etcd.ipp>
#endif

#include <fmt/core.h>

#include <stint/store/detail/etcd/backend.hpp>
#include <stint/store/detail/input_checks.hpp>
#include <stint/store/etcd.hpp>

namespace stint {
namespace detail {

/// Checks the URL and the options, and opens the store without connecting.
inline std::shared_ptr<etcd_backend> open_etcd(const etcd_url& url, const etcd_options& options) {
  require_request_timeout("etcd", options.timeout);
  require_setting(options.certificate_file.empty() == options.key_file.empty(),
                  "etcd's client certificate (ETCDCTL_CERT) and key (ETCDCTL_KEY) go together");
  const auto require_usable = [&](const char* what, const std::string& path) {
    require_setting(path.empty() || url.tls,
                    fmt::format("{} is set, but only etcds:// URLs use TLS", what));
    require_readable_file(what, path);
  };
  require_usable("etcd's CA (ETCDCTL_CACERT)", options.ca_file);
  require_usable("etcd's client certificate (ETCDCTL_CERT)", options.certificate_file);
  require_usable("etcd's client key (ETCDCTL_KEY)", options.key_file);
  return std::make_shared<etcd_backend>(
      url, http_credentials{options.ca_file, options.certificate_file, options.key_file},
      options.timeout);
}

}  // namespace detail

etcd_options etcd_options::from_environment(const environment& variables) {
  etcd_options result;
  result.ca_file = variables.text("ETCDCTL_CACERT").value_or("");
  result.certificate_file = variables.text("ETCDCTL_CERT").value_or("");
  result.key_file = variables.text("ETCDCTL_KEY").value_or("");
  result.timeout =
      seconds{variables.number<double>("STINT_ETCD_TIMEOUT").value_or(result.timeout.count())};
  return result;
}

etcd_store::etcd_store(const std::string& url, const etcd_options& options)
    : store_handle{detail::open_etcd(detail::etcd_url::parse(url), options)} {}

}  // namespace stint

#include <fmt/core.h>
#include <unistd.h>

#include <stint/core/detail/posix.hpp>
#include <stint/core/half.hpp>
#include <stint/store/detail/etcd/objects.hpp>
#include <stint/store/etcd.hpp>

namespace stint {
namespace detail {

inline void validate(const etcd_options& options, const etcd_url& url) {
  if (!is_finite(static_cast<float>(options.timeout.count())) || options.timeout < seconds{0.1} ||
      options.timeout > seconds{1e6}) {
    throw config_error{fmt::format("the etcd timeout of {:g} s is not within 0.1 s to 1e6 s",
                                   options.timeout.count())};
  }
  if (options.certificate_file.empty() != options.key_file.empty()) {
    throw config_error{
        "etcd's client certificate (ETCDCTL_CERT) and key (ETCDCTL_KEY) go together"};
  }
  const auto require_usable = [&](const char* what, const std::string& path) {
    if (path.empty()) return;
    if (!url.tls) {
      throw config_error{fmt::format("{} is set, but only etcds:// URLs use TLS", what)};
    }
    // The path is left out, as it may be a key that was given in place of its file's name.
    if (::access(path.c_str(), R_OK) != 0) {
      throw config_error{fmt::format("cannot read the file of {}: {}", what, errno_text())};
    }
  };
  require_usable("etcd's CA (ETCDCTL_CACERT)", options.ca_file);
  require_usable("etcd's client certificate (ETCDCTL_CERT)", options.certificate_file);
  require_usable("etcd's client key (ETCDCTL_KEY)", options.key_file);
}

inline std::string_view text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace detail

etcd_options etcd_options::from_environment(const environment& variables) {
  etcd_options result;
  result.ca_file = variables.text("ETCDCTL_CACERT").value_or("");
  result.certificate_file = variables.text("ETCDCTL_CERT").value_or("");
  result.key_file = variables.text("ETCDCTL_KEY").value_or("");
  if (const auto timeout = variables.number<double>("STINT_ETCD_TIMEOUT")) {
    result.timeout = seconds{*timeout};
  }
  return result;
}

etcd_store::etcd_store(const std::string& url, const etcd_options& options) {
  const auto parsed = detail::etcd_url::parse(url);
  detail::validate(options, parsed);
  objects_ = std::make_shared<detail::etcd_objects>(
      parsed, detail::http_credentials{options.ca_file, options.certificate_file, options.key_file},
      options.timeout);
}

bool etcd_store::create(const std::string& key, std::span<const std::byte> bytes,
                        readers who) const {
  if (who == readers::owner) {
    throw config_error{"a secret is never kept in etcd, so " + locate(key) + " cannot be made"};
  }
  return objects_->create(key, detail::text_of(bytes));
}

void etcd_store::replace(const std::string& key, std::span<const std::byte> bytes) const {
  objects_->replace(key, detail::text_of(bytes));
}

void etcd_store::append(const std::string& key, std::span<const std::byte> bytes) const {
  objects_->append(key, detail::text_of(bytes));
}

std::optional<std::size_t> etcd_store::read(const std::string& key, std::uint64_t offset,
                                            std::span<std::byte> into) const {
  return objects_->read(key, offset, {reinterpret_cast<char*>(into.data()), into.size()});
}

std::optional<std::uint64_t> etcd_store::size(const std::string& key) const {
  return objects_->size(key);
}

std::vector<std::string> etcd_store::list(const std::string& key) const {
  return objects_->list(key);
}

void etcd_store::remove(const std::string& key) const { objects_->remove(key); }

std::string etcd_store::locate(const std::string& key) const { return objects_->locate(key); }

}  // namespace stint

#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <stint/store/detail/input_checks.hpp>

namespace stint::detail {

/// Whether the path is names joined by `/`, of which none is empty or starts with a dot.
inline bool is_plain_path(const std::string& path) {
  const auto enclosed = "/" + path + "/";
  return enclosed.find("//") == std::string::npos && enclosed.find("/.") == std::string::npos;
}

/// The parts of an `etcd_store`'s URL.
struct etcd_url {
  std::string text;
  bool tls = false;
  std::vector<std::string> endpoints;  ///< Each is `host:port`.
  std::string prefix;                  ///< With a slash before it, and none after.

  static etcd_url parse(const std::string& url) {
    if (url.find_first_of("@?#") != std::string::npos) {  // Not quoted: it may hold a password.
      throw config_error{"an etcd URL takes no user, password or query"};
    }
    const auto require = [&](bool holds, const std::string& otherwise) {
      require_setting(holds, "the URL '" + url + "' " + otherwise +
                                 "; its form is etcd[s]://host:port[,host:port...]/prefix");
    };
    etcd_url result{url, url.starts_with("etcds://"), {}, {}};
    require(result.tls || url.starts_with("etcd://"), "is not etcd's");
    if (url.ends_with('/')) result.text.pop_back();
    const auto hosts = url.find("://") + 3;
    const auto path = result.text.find('/', hosts);
    require(path != std::string::npos, "has no prefix");
    result.prefix = result.text.substr(path);
    require(is_plain_path(result.prefix.substr(1)),
            "has a name in its prefix that is empty or starts with a dot");
    for (auto start = hosts; start <= path;) {
      const auto end = std::min(url.find(',', start), path);
      const auto& endpoint = result.endpoints.emplace_back(url.substr(start, end - start));
      require(is_endpoint(endpoint), "has the bad endpoint '" + endpoint + "'");
      start = end + 1;
    }
    return result;
  }

 private:
  static bool is_endpoint(const std::string& endpoint) {
    const auto colon = endpoint.rfind(':');
    return colon != std::string::npos && is_host(endpoint.substr(0, colon)) &&
           is_port(endpoint.substr(colon + 1));
  }

  static bool is_host(std::string_view host) {
    const bool ipv6 = host.starts_with('[') && host.ends_with(']');
    if (ipv6) host = host.substr(1, host.size() - 2);
    const std::string_view allowed =
        ipv6 ? "0123456789abcdefABCDEF:."
             : "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-_";
    return !host.empty() && host.find_first_not_of(allowed) == std::string_view::npos;
  }

  static bool is_port(const std::string& digits) {
    std::uint16_t port = 0;
    const char* end = digits.data() + digits.size();
    return std::from_chars(digits.data(), end, port).ptr == end && port != 0;
  }
};

}  // namespace stint::detail

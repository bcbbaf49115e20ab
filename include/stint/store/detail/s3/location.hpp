#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <string_view>

#include <stint/store/detail/input_checks.hpp>
#include <stint/store/detail/s3/aws_signature.hpp>
#include <stint/store/detail/s3/web_address.hpp>
#include <stint/store/s3_options.hpp>

namespace stint::detail {

/// Maps an S3 store's keys to object names, and those to the host and path of a request.
class s3_location {
 public:
  s3_location(const std::string& url, const s3_options& options) {
    parse(url);
    server_ = web_address::parse(
        options.endpoint.empty() ? aws_endpoint("s3", options.region) : options.endpoint,
        "the S3 endpoint (AWS_ENDPOINT_URL)");
    is_google_ = options.dialect == s3_dialect::automatic
                     ? server_.host.ends_with(".googleapis.com")
                     : options.dialect == s3_dialect::google;
    if (!is_virtual_hosted(options.addressing)) {
      server_.path.append("/").append(bucket_);
      return;
    }
    if (server_.host.starts_with('[') ||
        server_.host.find_first_not_of("0123456789.") == std::string::npos) {
      throw config_error{"virtual-hosted addressing needs a host name, not " + server_.host};
    }
    server_.authority = bucket_ + "." + server_.authority;
  }

  /// The key's name in the bucket.
  std::string object(const std::string& key) const {
    if (!key.empty() && !is_plain(key)) {
      throw config_error{
          fmt::format("the key '{}' is not a plain path below {}", key, url_of(prefix_))};
    }
    return prefix_.empty() || key.empty() ? prefix_ + key : prefix_ + "/" + key;
  }

  std::string url_of(const std::string& object) const {
    return fmt::format("s3://{}{}{}", bucket_, object.empty() ? "" : "/", object);
  }

  bool is_google() const { return is_google_; }
  signing_names names() const { return is_google_ ? googles_names : signing_names{}; }
  const std::string& scheme() const { return server_.scheme; }
  const std::string& authority() const { return server_.authority; }

  /// The path of a request for an object, or for the bucket if `object` is empty.
  std::string path_of(const std::string& object) const {
    if (object.empty() && !server_.path.empty()) return server_.path;
    return server_.path + "/" + percent_encoded(object, "/");
  }

 private:
  static bool is_plain(const std::string& path) {
    const auto enclosed = "/" + path + "/";
    const auto has = [&](const char* part) { return enclosed.find(part) != std::string::npos; };
    return !has("//") && !has("/./") && !has("/../") &&
           std::ranges::none_of(path, [](unsigned char each) { return each < ' '; });
  }

  void parse(const std::string& url) {
    constexpr std::string_view start = "s3://";
    if (url.find_first_of("@?") != std::string::npos) {  // Not quoted: it may hold a secret.
      throw config_error{"an S3 URL takes no key, secret or query; set the AWS_* variables"};
    }
    const auto require = [&](bool holds, const char* otherwise) {
      require_setting(
          holds, fmt::format("the URL '{}' {}; its form is s3://bucket/prefix", url, otherwise));
    };
    require(url.starts_with(start), "is not S3's");
    const auto slash = std::min(url.find('/', start.size()), url.size());
    bucket_ = url.substr(start.size(), slash - start.size());
    require(is_plain(bucket_) && percent_encoded(bucket_) == bucket_, "has no valid bucket name");
    if (slash + 1 >= url.size()) return;
    prefix_ = url.substr(slash + 1);
    if (prefix_.ends_with('/')) prefix_.pop_back();
    require(is_plain(prefix_), "has a name in its prefix that is empty, a dot or two");
  }

  bool is_virtual_hosted(s3_addressing asked) const {
    if (asked != s3_addressing::automatic) return asked == s3_addressing::virtual_hosted;
    const auto is_in = [host = "." + server_.host](const char* domain) {
      return host.ends_with(domain);
    };
    if (is_in(".cwobject.com") || is_in(".cwlota.com")) return true;  // They serve no other kind.
    // A dot in the name would not match AWS's certificate.
    return (is_in(".amazonaws.com") || is_in(".amazonaws.com.cn")) &&
           bucket_.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
  }

  std::string bucket_;
  std::string prefix_;
  web_address server_;
  bool is_google_ = false;
};

}  // namespace stint::detail

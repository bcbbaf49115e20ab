#pragma once

#include <curl/curl.h>
#include <fmt/core.h>

#include <memory>
#include <string>

namespace stint::detail {

inline std::string aws_endpoint(const char* service, const std::string& region) {
  return fmt::format("https://{}.{}.amazonaws.com{}", service, region,
                     region.starts_with("cn-") ? ".cn" : "");
}

/// The parts of an endpoint's HTTP URL.
struct web_address {
  std::string scheme;
  std::string host;
  std::string authority;  ///< The host, and the port unless it is the scheme's own.
  std::string path;       ///< Without a slash at the end.

  /// An error says `what` the URL is, and does not quote it, as it may hold a password.
  static web_address parse(const std::string& url, const std::string& what) {
    const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed{curl_url(), curl_url_cleanup};
    const auto part = [&](CURLUPart which) {
      char* text = nullptr;
      curl_url_get(parsed.get(), which, &text, CURLU_NO_DEFAULT_PORT);
      const std::unique_ptr<char, void (*)(void*)> owner{text, curl_free};
      return std::string{text == nullptr ? "" : text};
    };
    const bool is_url = curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) == CURLUE_OK;
    web_address result{part(CURLUPART_SCHEME), part(CURLUPART_HOST), {}, part(CURLUPART_PATH)};
    if (!is_url || (result.scheme != "http" && result.scheme != "https") ||
        !(part(CURLUPART_USER) + part(CURLUPART_PASSWORD)).empty()) {
      throw config_error{what + " must have the form http[s]://host[:port], without a password"};
    }
    const auto port = part(CURLUPART_PORT);
    result.authority = port.empty() ? result.host : result.host + ":" + port;
    if (result.path.ends_with('/')) result.path.pop_back();
    return result;
  }
};

}  // namespace stint::detail

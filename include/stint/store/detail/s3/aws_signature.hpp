#pragma once

#include <fmt/chrono.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include <array>
#include <ctime>
#include <map>
#include <string>
#include <string_view>

#include <stint/core/detail/random.hpp>
#include <stint/store/detail/text.hpp>
#include <stint/store/s3_credentials.hpp>

// Signs S3 requests (SigV4). libcurl's own signer makes no canonical path or query before 8.3.
namespace stint::detail {

/// Headers, by names in lower case, or the parameters of a query.
using named_values = std::map<std::string, std::string>;

inline std::string digest_of(const EVP_MD* kind, std::string_view bytes) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  if (EVP_Digest(bytes.data(), bytes.size(), digest.data(), &size, kind, nullptr) != 1) {
    throw error{fmt::format("OpenSSL cannot compute {}", EVP_MD_get0_name(kind))};
  }
  return {digest.begin(), digest.begin() + size};
}

inline std::string sha256_hex(std::string_view bytes) {
  const auto digest = digest_of(EVP_sha256(), bytes);
  return to_hex(std::as_bytes(std::span{digest}));
}

inline std::string hmac_sha256(std::string_view key, std::string_view text) {
  std::array<unsigned char, 32> code{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(), code.data(),
           nullptr) == nullptr) {
    throw error{"OpenSSL cannot compute HMAC-SHA256"};
  }
  return {code.begin(), code.end()};
}

inline std::string percent_encoded(std::string_view text, std::string_view also_kept = {}) {
  constexpr std::string_view kept =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~";
  std::string result;
  for (const char each : text) {
    if (kept.find(each) != std::string_view::npos ||
        also_kept.find(each) != std::string_view::npos) {
      result += each;
    } else {
      result += fmt::format("%{:02X}", static_cast<unsigned char>(each));
    }
  }
  return result;
}

/// The names must need no encoding.
inline std::string canonical_query(const named_values& parameters) {
  std::string query;
  for (const auto& [name, value] : parameters) {
    query += fmt::format("{}{}={}", query.empty() ? "" : "&", name, percent_encoded(value));
  }
  return query;
}

struct signable_request {
  std::string_view method;
  std::string path;      ///< Encoded.
  std::string query;     ///< Canonical.
  named_values headers;  ///< With `host` and `x-amz-content-sha256`.
};

/// Adds the date, the session's token, and the signature of the request with all its headers.
inline void sign_for_s3(signable_request& request, const s3_credentials& key,
                        const std::string& region, std::time_t now) {
  const auto time = fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(now));
  const auto day = time.substr(0, 8);
  request.headers["x-amz-date"] = time;
  if (!key.session_token.empty()) request.headers["x-amz-security-token"] = key.session_token;

  std::string lines;
  std::string names;
  for (const auto& [name, value] : request.headers) {
    lines += fmt::format("{}:{}\n", name, value);
    names += fmt::format("{}{}", names.empty() ? "" : ";", name);
  }
  const auto canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", request.method, request.path, request.query, lines,
                  names, request.headers.at("x-amz-content-sha256"));
  const auto scope = fmt::format("{}/{}/s3/aws4_request", day, region);
  const auto summary =
      fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", time, scope, sha256_hex(canonical));
  auto code = "AWS4" + key.secret;
  for (const auto text :
       std::array<std::string_view, 5>{day, region, "s3", "aws4_request", summary}) {
    code = hmac_sha256(code, text);
  }
  request.headers["authorization"] =
      fmt::format("AWS4-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}", key.key_id,
                  scope, names, to_hex(std::as_bytes(std::span{code})));
}

}  // namespace stint::detail

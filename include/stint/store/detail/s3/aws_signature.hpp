#pragma once

#include <fmt/chrono.h>

#include <array>
#include <ctime>
#include <map>
#include <string>
#include <string_view>

#include <stint/core/detail/random.hpp>
#include <stint/core/detail/text.hpp>
#include <stint/store/detail/bytes.hpp>
#include <stint/store/detail/openssl.hpp>
#include <stint/store/s3_credentials.hpp>

// Signs S3 requests (SigV4). libcurl's own signer makes no canonical path or query before 8.3.
namespace stint::detail {

/// Headers, by names in lower case, or the parameters of a query.
using named_values = std::map<std::string, std::string>;

inline std::string sha256_hex(std::string_view bytes) {
  const auto digest = digest_of(EVP_sha256(), bytes);
  return to_hex(std::as_bytes(std::span{digest}));
}

inline std::string percent_encoded(std::string_view text, std::string_view also_kept = {}) {
  std::string result;
  for (const char each : text) {
    const bool is_kept =
        is_alphanumeric(each) || contains("-._~", {&each, 1}) || contains(also_kept, {&each, 1});
    result +=
        is_kept ? std::string{each} : fmt::format("%{:02X}", static_cast<unsigned char>(each));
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

/// The words in which Google's signature differs. It takes its own headers only with its own.
struct signing_names {
  const char* algorithm = "AWS4";
  const char* service = "s3";
  const char* terminator = "aws4_request";
  const char* header_start = "x-amz-";

  std::string header(const char* name) const { return header_start + std::string{name}; }
};

inline constexpr signing_names googles_names{"GOOG4", "storage", "goog4_request", "x-goog-"};

struct signable_request {
  std::string_view method;
  std::string path;      ///< Encoded.
  std::string query;     ///< Canonical.
  named_values headers;  ///< With `host` and `x-amz-content-sha256`.
};

/// Adds the date, the session's token, and the signature of the request with all its headers.
inline void sign_for_s3(signable_request& request, const s3_credentials& key,
                        const std::string& region, std::time_t now,
                        const signing_names& words = {}) {
  const auto time = fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(now));
  const auto day = time.substr(0, 8);
  request.headers[words.header("date")] = time;
  if (!key.session_token.empty())
    request.headers[words.header("security-token")] = key.session_token;

  std::string lines;
  std::string names;
  for (const auto& [name, value] : request.headers) {
    lines += fmt::format("{}:{}\n", name, value);
    names += fmt::format("{}{}", names.empty() ? "" : ";", name);
  }
  const auto canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", request.method, request.path, request.query, lines,
                  names, request.headers.at(words.header("content-sha256")));
  const auto scope = fmt::format("{}/{}/{}/{}", day, region, words.service, words.terminator);
  const auto summary = fmt::format("{}-HMAC-SHA256\n{}\n{}\n{}", words.algorithm, time, scope,
                                   sha256_hex(canonical));
  std::array<std::byte, 32> code{};
  hmac_sha256(words.algorithm + key.secret, day, code);
  for (const auto text :
       std::array<std::string_view, 4>{region, words.service, words.terminator, summary}) {
    hmac_sha256(text_of(code), text, code);
  }
  request.headers["authorization"] =
      fmt::format("{}-HMAC-SHA256 Credential={}/{}, SignedHeaders={}, Signature={}",
                  words.algorithm, key.key_id, scope, names, to_hex(code));
}

}  // namespace stint::detail

#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include <stint/net/detail/http.hpp>
#include <stint/store/detail/backoff.hpp>
#include <stint/store/detail/in_parallel.hpp>
#include <stint/store/detail/s3/credentials.hpp>
#include <stint/store/detail/s3/location.hpp>
#include <stint/store/detail/s3/xml.hpp>

namespace stint::detail {

struct s3_request {
  const char* method = "GET";
  std::string object{};  ///< Empty for the bucket.
  named_values query{};
  named_values headers{};
  std::string_view body{};
  std::span<std::byte> into{};
  /// The root element of a successful reply. With any other, the reply was cut short.
  const char* result = nullptr;
  /// Cleanup gets one attempt, so that it does not double the wait for a server that is down.
  bool once = false;

  bool is_write() const { return method[0] != 'G' && method[0] != 'H'; }
  bool needs_md5() const { return method == std::string_view{"PUT"} || query.contains("delete"); }
  bool completes_upload() const {
    return method == std::string_view{"POST"} && query.contains("uploadId");
  }
};

struct s3_reply : http_reply {
  pugi::xml_document xml;
  std::string code;     ///< S3's name for the error. A reply with the status 200 can have one.
  std::string problem;  ///< For people. Empty if the request succeeded.

  bool ok() const { return problem.empty(); }
  bool is(std::initializer_list<std::string_view> codes) const {
    return std::ranges::find(codes, code) != codes.end();
  }
};

/// Signs and sends the S3 store's requests, and retries transient failures. Any thread may call.
class s3_client {
 public:
  s3_client(const std::string& url, s3_options options)
      : options_{std::move(options)},
        location_{url, options_},
        credentials_{options_.credentials},
        http_{{options_.ca_file, {}, {}}} {
    require_setting(
        !location_.is_google() || (options_.encryption.empty() && options_.kms_key.empty()),
        "on Google Cloud Storage, set the bucket's key in place of STINT_S3_ENCRYPTION and "
        "STINT_S3_KMS_KEY");
  }

  const s3_options& options() const { return options_; }
  const s3_location& location() const { return location_; }

  /// The part size for a transfer: one part for each connection, but no smaller than `least`. Only
  /// S3's limit of 10,000 parts makes a part larger than `most`.
  std::size_t part_size(std::size_t bytes, std::size_t least, std::size_t most = SIZE_MAX) const {
    const auto share = [&](std::size_t parts) {
      return round_up((bytes + parts - 1) / parts, 1U << 20U);
    };
    const auto even = std::max(share(static_cast<std::size_t>(options_.connections)), least);
    return std::max(std::min({even, most, options_.part_bytes}), share(10'000));
  }

  void for_each_part(std::size_t count, const numbered_task& task,
                     const numbered_task& await = {}) const {
    in_parallel(count, static_cast<std::size_t>(options_.connections), task, await);
  }

  /// Returns the first reply that a retry would not change. Any attempt may have taken effect.
  s3_reply send(s3_request request) const {
    // Every server checks this digest. Some store a body that does not match its signed SHA-256.
    if (request.needs_md5())
      request.headers["content-md5"] = to_base64(digest_of(EVP_md5(), request.body));
    const bool is_hashed = options_.sign_payloads || request.body.size() <= 1U << 20U;
    const auto hash = is_hashed ? sha256_hex(request.body) : "UNSIGNED-PAYLOAD";
    const auto retry_timeout = request.once ? seconds{0} : options_.timeout;
    std::string last_failure;
    int attempts = 0;
    for (backoff retries{retry_timeout}; attempts == 0 || retries.pause(); ++attempts) {
      try {
        const auto key = credentials_.current();
        auto reply = interpret(request, http_.send(prepare(request, hash, key)), key);
        if (reply.ok() || reply.is({"NoSuchKey"})) has_succeeded(request) = true;
        if (!is_transient(request, reply) &&
            !(is_rejected(reply) && credentials_.replace_rejected(key))) {
          return reply;
        }
        last_failure = reply.problem;
      } catch (const http_error& problem) {
        if (problem.kind == http_error::cause::certificate) fail(request, problem.what());
        last_failure = problem.what();
      } catch (const storage_error& from_issuer) {
        last_failure = from_issuer.what();
      } catch (const config_error& from_issuer) {
        fail(request, from_issuer.what());
      }
    }
    throw storage_error{fmt::format("{} still fails after {} attempts in {:g} s: {}",
                                    describe(request), attempts, retry_timeout.count(),
                                    last_failure)};
  }

  s3_reply require(const s3_request& request) const {
    auto reply = send(request);
    if (!reply.ok()) fail(request, reply.problem);
    return reply;
  }

  /// Throws `config_error`, or `storage_error` once a read or write like this has succeeded.
  [[noreturn]] void fail(const s3_request& request, const std::string& why) const {
    const auto what = fmt::format("{} failed: {}", describe(request), why);
    if (has_succeeded(request)) throw storage_error{what};
    throw config_error{what};
  }

 private:
  static constexpr double slowest_bytes_per_second = 100e3;

  http_request prepare(const s3_request& request, const std::string& hash,
                       const credential_cache::key& key) const {
    signable_request plain{request.method, location_.path_of(request.object),
                           canonical_query(request.query), request.headers};
    plain.headers["host"] = location_.authority();
    plain.headers[location_.names().header("content-sha256")] = hash;
    if (request.method[0] == 'P') plain.headers.emplace("content-type", "application/octet-stream");
    if (key) sign_for_s3(plain, *key, options_.region, std::time(nullptr), location_.names());

    const auto bytes = static_cast<double>(request.body.size() + request.into.size());
    const auto limit = std::max(options_.timeout, seconds{1});
    http_request result{request.method,
                        fmt::format("{}://{}{}{}{}", location_.scheme(), location_.authority(),
                                    plain.path, plain.query.empty() ? "" : "?", plain.query),
                        {},
                        request.body,
                        limit + seconds{bytes / slowest_bytes_per_second},
                        request.completes_upload() ? limit : limit / 4,
                        request.into};
    for (const auto& [name, value] : plain.headers) {
      result.headers.push_back(fmt::format("{}: {}", name, value));
    }
    return result;
  }

  static s3_reply interpret(const s3_request& request, http_reply raw,
                            const credential_cache::key& key) {
    auto xml = parse_reply(raw.body);
    s3_reply reply{std::move(raw), std::move(xml), {}, {}};
    const auto error = error_in(reply.xml);
    reply.code = error.child_value("Code");
    if (reply.status / 100 == 2 && error.empty()) {
      if (request.result == nullptr || !reply.xml.child(request.result).empty()) return reply;
      reply.code = "IncompleteReply";
    }
    std::string said = fmt::format("{} {}", reply.code, error.child_value("Message"));
    // Some servers quote the request.
    const auto quotes = [&](const std::string& secret) {
      return !secret.empty() && said.find(secret.substr(0, 16)) != std::string::npos;
    };
    if (key && (quotes(key->secret) || quotes(key->session_token))) said = reply.code;
    reply.problem = trimmed(fmt::format("HTTP {} {:.300}", reply.status, said));
    if (const auto region = reply.header("x-amz-bucket-region");
        !region.empty() && (reply.status / 100 == 3 || reply.status == 400)) {
      reply.problem += fmt::format(" (the bucket's AWS_REGION is {})", region);
    }
    return reply;
  }

  static bool is_transient(const s3_request& request, const s3_reply& reply) {
    // After a conflict, a multipart upload has to begin again.
    if (reply.status == 409) return !request.completes_upload();
    // 501 is "not implemented", and 507 "full".
    return (reply.status >= 500 && reply.status != 501 && reply.status != 507) ||
           reply.status == 408 || reply.status == 429 ||
           reply.is({"InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout",
                     "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch",
                     "KMS.ThrottlingException", "IncompleteReply"});
  }

  static bool is_rejected(const s3_reply& reply) {
    // The reply to a HEAD has no code.
    return reply.status == 401 || reply.status == 403 ||
           (reply.status == 400 && reply.code.empty()) ||
           reply.is({"ExpiredToken", "InvalidToken", "TokenRefreshRequired"});
  }

  std::string describe(const s3_request& request) const {
    const auto prefix = request.query.find("prefix");
    return fmt::format(
        "{} {} at {}", request.method,
        location_.url_of(prefix == request.query.end() ? request.object : prefix->second),
        location_.authority());
  }

  std::atomic<bool>& has_succeeded(const s3_request& request) const {
    return request.is_write() ? has_written_ : has_read_;
  }

  s3_options options_;
  s3_location location_;
  mutable credential_cache credentials_;
  http_client http_;
  mutable std::atomic<bool> has_read_ = false;
  mutable std::atomic<bool> has_written_ = false;
};

}  // namespace stint::detail

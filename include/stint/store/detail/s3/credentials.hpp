#pragma once

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <fstream>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include <stint/core/detail/posix.hpp>
#include <stint/core/detail/subprocess.hpp>
#include <stint/core/error.hpp>
#include <stint/net/detail/http.hpp>
#include <stint/store/detail/backoff.hpp>
#include <stint/store/detail/s3/aws_signature.hpp>
#include <stint/store/detail/s3/web_address.hpp>
#include <stint/store/detail/s3/xml.hpp>
#include <stint/store/s3_credentials.hpp>

// Holds the S3 client's credentials, and gets temporary ones from STS, a command, a container's
// agent or the instance metadata service. No error quotes an issuer's reply, or a URL's path.
namespace stint::detail {

/// Holds the S3 client's credentials, and renews them ahead of their expiry. One thread renews
/// while the others use the old credentials, which also serve while the issuer is down.
class credential_cache {
 public:
  using key = std::shared_ptr<const s3_credentials>;

  explicit credential_cache(s3_credential_source source) : source_{std::move(source)} {}

  /// The credentials to sign with, or null if there is no source. Throws what the source throws.
  key current() {
    if (!source_) return nullptr;
    auto seen = held();
    if (seen.is_fresh()) return seen.credentials;
    std::unique_lock renewing{renewal_, std::try_to_lock};
    if (!renewing && seen.is_valid()) return seen.credentials;
    if (!renewing) renewing.lock();
    if (seen = held(); seen.is_fresh()) return seen.credentials;
    try {
      return hold(source_());
    } catch (const error&) {
      if (!seen.is_valid()) throw;
      return hold(*seen.credentials);
    }
  }

  /// Asks the source again after the server has rejected a key. True if there is another key.
  bool replace_rejected(const key& rejected) {
    if (!rejected) return false;
    const auto is_other = [&](const key& candidate) {
      return candidate->key_id != rejected->key_id || candidate->secret != rejected->secret ||
             candidate->session_token != rejected->session_token;
    };
    const std::scoped_lock renewing{renewal_};
    return is_other(held().credentials) || is_other(hold(source_()));
  }

 private:
  using wall_clock = std::chrono::system_clock;

  struct lease {
    key credentials;
    wall_clock::time_point renew_at = wall_clock::time_point::max();

    bool is_fresh() const { return credentials && wall_clock::now() < renew_at; }
    bool is_valid() const { return credentials && wall_clock::now() < credentials->expiry; }
  };

  lease held() {
    const std::scoped_lock lock{mutex_};
    return held_;
  }

  key hold(const s3_credentials& issued) {
    if (!is_one_word(issued.key_id) || !is_one_word(issued.session_token)) {
      throw config_error{"the S3 key id or session token has a space or an unprintable character"};
    }
    lease next{std::make_shared<const s3_credentials>(issued)};
    if (issued.expiry) {
      using span = wall_clock::duration;
      const auto now = wall_clock::now();
      const auto left = *issued.expiry - now;
      const auto margin = std::min<span>(left / 2, std::chrono::minutes{10});
      next.renew_at = now + std::max<span>(left - margin, std::chrono::milliseconds{100});
    }
    const std::scoped_lock lock{mutex_};
    held_ = next;
    return next.credentials;
  }

  s3_credential_source source_;
  std::mutex renewal_;
  std::mutex mutex_;
  lease held_;
};

/// RFC 3339, as in 2030-01-02T03:04:05.678Z or with an offset.
inline std::optional<std::chrono::system_clock::time_point> parse_timestamp(
    const std::string& text) {
  std::tm time{};
  const char* zone = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
  if (zone == nullptr) return std::nullopt;
  zone += std::strspn(zone, ".0123456789");
  const char* end = ::strptime(zone, "%z", &time);
  if (end == nullptr || *end != '\0') return std::nullopt;
  const auto offset = time.tm_gmtoff;
  time.tm_year = std::clamp(time.tm_year, 70, 300);  // The clock counts nanoseconds in 64 bits.
  return std::chrono::system_clock::from_time_t(::timegm(&time) - offset);
}

/// Reads a token's file. Callers do so for each request, since the token rotates.
inline std::string read_token(const std::string& path, const char* variable) {
  std::ifstream in{path};
  // The path is left out, as it may be a token that was given in place of its file's name.
  if (!in)
    throw config_error{fmt::format("cannot read the file of {}: {}", variable, errno_text())};
  std::string text;
  std::getline(in, text, '\0');
  return std::string{trimmed(text)};
}

inline s3_credentials checked_credentials(s3_credentials issued, const std::string& expiry,
                                          const std::string& issuer) {
  issued.expiry = parse_timestamp(expiry);
  if (issued.key_id.empty() || issued.secret.empty() || (!expiry.empty() && !issued.expiry)) {
    throw config_error{issuer + " gave a reply that is not credentials"};
  }
  return issued;
}

inline s3_credentials credentials_in_json(const std::string& text, const char* token_field,
                                          const std::string& issuer) {
  const auto reply = nlohmann::json::parse(text, nullptr, false);
  const auto field = [&](const char* name) {
    const auto found = reply.find(name);
    return found != reply.end() && found->is_string() ? found->get<std::string>() : "";
  };
  return checked_credentials({field("AccessKeyId"), field("SecretAccessKey"), field(token_field)},
                             field("Expiration"), issuer);
}

/// The HTTP client for one of the issuers. It tells transient failures from permanent ones.
class credential_issuer {
 public:
  credential_issuer(const std::string& what, std::string url, const std::string& ca_file)
      : url_{std::move(url)},
        name_{fmt::format("{} at {}", what,
                          web_address::parse(url_, "the URL of " + what).authority)},
        client_{std::make_shared<http_client>(http_credentials{ca_file, {}, {}})} {}

  /// Sends one request, and returns the body of a successful reply.
  std::string ask(const char* method, const std::string& path, std::vector<std::string> headers,
                  std::string_view body = {}) const try {
    auto reply = client_->send({method, url_ + path, std::move(headers), body, seconds{10}});
    if (reply.status == 200) return std::move(reply.body);
    std::string code = error_in(parse_reply(reply.body)).child_value("Code");
    if (code.size() > 64 || !is_one_word(code)) code.clear();
    const auto what = fmt::format("{} gave no credentials: HTTP {} {}", name_, reply.status, code);
    // STS gives some passing troubles the status 400.
    if (reply.status >= 500 || reply.status == 429 || code == "Throttling" ||
        code == "IDPCommunicationError") {
      throw storage_error{what};
    }
    throw config_error{what};
  } catch (const http_error& problem) {
    throw storage_error{fmt::format("{} gave no credentials: {}", name_, problem.what())};
  }

  s3_credentials from_json(const std::string& text) const {
    return credentials_in_json(text, "Token", name_);
  }

  const std::string& name() const { return name_; }

 private:
  std::string url_;
  std::string name_;
  std::shared_ptr<const http_client> client_;
};

struct web_identity_source {
  credential_issuer sts;
  std::string token_file;
  std::string role;
  std::string session;

  /// STS also calls a token invalid when it cannot fetch the provider's keys, so that is tried
  /// again, for less time than an outage is.
  s3_credentials operator()() const {
    for (backoff retries{seconds{2}};;) try {
        return assume_role();
      } catch (const config_error& refusal) {
        if (!contains(refusal.what(), "InvalidIdentityToken") || !retries.pause()) throw;
      }
  }

  s3_credentials assume_role() const {
    const auto form = canonical_query(
        {{"Action", "AssumeRoleWithWebIdentity"},
         {"Version", "2011-06-15"},
         {"RoleArn", role},
         {"RoleSessionName", session},
         {"WebIdentityToken", read_token(token_file, "AWS_WEB_IDENTITY_TOKEN_FILE")}});
    const auto reply = parse_reply(sts.ask("POST", "", {}, form));
    const auto issued =
        reply.document_element().child("AssumeRoleWithWebIdentityResult").child("Credentials");
    return checked_credentials(
        {issued.child_value("AccessKeyId"), issued.child_value("SecretAccessKey"),
         issued.child_value("SessionToken")},
        issued.child_value("Expiration"), sts.name());
  }
};

/// A profile's `credential_process`: a shell command that prints credentials.
struct process_source {
  std::string command;
  environment variables;

  s3_credentials operator()() const {
    const std::string name = "the profile's credential_process";
    subprocess program{{"/bin/sh", "-c", command}, variables, {}, false};
    std::string output;
    const auto status = program.await(seconds{60}, [&](int from) {
      std::array<char, 4096> some{};
      const auto got = ::read(from, some.data(), some.size());
      if (got > 0 && output.size() < 1U << 20U) output.append(some.data(), std::size_t(got));
      return got;
    });
    if (!status) throw storage_error{name + " did not end in 60 s"};
    if (*status != 0) throw config_error{name + " has failed; run it by hand to see why"};
    return credentials_in_json(output, "SessionToken", name);
  }
};

struct container_source {
  credential_issuer agent;
  std::string token_file;
  std::string token;

  /// Plain text may go only to this host, or to the agents of ECS and EKS.
  static bool may_ask(const web_address& url) {
    in_addr address{};
    const bool is_loopback =
        ::inet_pton(AF_INET, url.host.c_str(), &address) == 1 && url.host.starts_with("127.");
    return url.scheme == "https" || is_loopback || url.host == "localhost" || url.host == "[::1]" ||
           url.host == "169.254.170.2" || url.host == "169.254.170.23" ||
           url.host == "[fd00:ec2::23]";
  }

  s3_credentials operator()() const {
    const auto authorization =
        token_file.empty() ? token
                           : read_token(token_file, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    if (authorization.find_first_of("\r\n") != std::string::npos) {
      throw config_error{"the container's authorization token has more than one line"};
    }
    return agent.from_json(agent.ask("GET", "", {"Authorization: " + authorization}));
  }
};

/// Version 2 of the instance metadata service.
struct instance_source {
  credential_issuer service;

  s3_credentials operator()() const {
    const auto word = [](const std::string& reply) {
      return std::string{trimmed(reply.substr(0, reply.find('\n')))};
    };
    const auto token =
        word(service.ask("PUT", "/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds: 60"}));
    const std::vector authorization{"X-aws-ec2-metadata-token: " + token};
    const std::string roles = "/latest/meta-data/iam/security-credentials/";
    const auto role = word(service.ask("GET", roles, authorization));
    return service.from_json(
        service.ask("GET", roles + percent_encoded(role, "+=,@"), authorization));
  }
};

}  // namespace stint::detail

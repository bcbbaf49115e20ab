#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <stint/net/detail/http.hpp>
#include <stint/store/detail/etcd/messages.hpp>
#include <stint/store/detail/input_checks.hpp>

// An etcd cluster: the URL that names it, and the client that talks to it.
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
    result.endpoints = separated_by(',', url.substr(hosts, path - hosts));
    for (const auto& each : result.endpoints) {
      require(is_endpoint(each), "has the bad endpoint '" + each + "'");
    }
    return result;
  }

 private:
  static bool is_endpoint(std::string_view endpoint) {
    const auto colon = endpoint.rfind(':');
    if (colon == npos || integer_in<std::uint16_t>(endpoint.substr(colon + 1)) < 1) return false;
    const auto host = endpoint.substr(0, colon);
    if (host.size() > 2 && host.starts_with('[') && host.ends_with(']')) {
      return host.find_first_not_of("0123456789abcdefABCDEF:.", 1) == colon - 1;
    }
    const auto is_allowed = [](char c) { return is_alphanumeric(c) || contains(".-_", {&c, 1}); };
    return !host.empty() && std::ranges::all_of(host, is_allowed);
  }
};

/// The etcd store's client. It sends a request to one endpoint after another until one answers. A
/// transaction may thus be applied twice, even after the call returns, and must then be harmless.
class etcd_cluster {
 public:
  etcd_cluster(etcd_url url, http_credentials credentials, seconds timeout)
      : url_{std::move(url)}, timeout_{timeout}, http_{std::move(credentials)} {}

  etcd::reply get(const etcd::range_request& request) const {
    return send("range", request.text());
  }
  etcd::reply commit(const etcd::transaction& change) const { return send("txn", change.text()); }

 private:
  /// Why one endpoint has not answered.
  struct endpoint_failure {
    std::string why;
    bool is_permanent = false;  ///< Waiting will not cure it.
  };

  etcd::reply send(const char* method, const std::string& body) const {
    const auto count = url_.endpoints.size();
    const auto deadline = deadline_after(timeout_);
    const auto time_left = [&] { return seconds{deadline - clock::now()}; };
    // Short at first, to get past a frozen endpoint, and then longer, for a cluster that is slow.
    auto attempt_timeout = std::min(seconds{2}, timeout_ / static_cast<double>(count + 1));
    seconds pause{0.02};
    std::vector<endpoint_failure> failures(count);
    for (std::size_t at = preferred_, tries = 1; time_left() > seconds{}; ++tries) {
      if (auto reply = try_endpoint(at, method, body, std::min(attempt_timeout, time_left()),
                                    failures[at])) {
        preferred_ = at;
        return std::move(*reply);
      }
      if (std::ranges::all_of(failures, &endpoint_failure::is_permanent)) {
        const auto why = "etcd cannot be used" + describe(failures);
        const std::scoped_lock lock{mutex_};
        if (!cluster_.empty()) throw storage_error{why};
        throw config_error{why};
      }
      at = (at + 1) % count;
      if (tries % count != 0) continue;
      std::this_thread::sleep_for(std::min(pause, time_left()));
      pause = std::min(2 * pause, seconds{0.5});
      attempt_timeout = std::min(2 * attempt_timeout, timeout_ / static_cast<double>(count));
    }
    throw storage_error{fmt::format("no etcd endpoint answered within {:g} s{}", timeout_.count(),
                                    describe(failures))};
  }

  std::optional<etcd::reply> try_endpoint(std::size_t at, const char* method,
                                          const std::string& body, seconds attempt_timeout,
                                          endpoint_failure& last) const try {
    const auto url =
        fmt::format("{}://{}/v3/kv/{}", url_.tls ? "https" : "http", url_.endpoints[at], method);
    // The second header makes a member that has no leader say so, instead of waiting for one.
    const auto reply =
        http_.send({"POST",
                    url,
                    {"Content-Type: application/json", "Grpc-Metadata-Hasleader: true"},
                    body,
                    attempt_timeout});
    if (reply.status == 200) return accept(reply.body, last);
    last = failure_of(reply);
    return std::nullopt;
  } catch (const http_error& problem) {
    // A try that the deadline cut short says less than the one before it.
    const bool says_less = problem.kind == http_error::cause::timeout && !last.why.empty();
    if (!says_less && !last.is_permanent) {
      last = {problem.what(), problem.kind == http_error::cause::certificate};
    }
    return std::nullopt;
  }

  std::optional<etcd::reply> accept(const std::string& body, endpoint_failure& last) const try {
    auto reply = etcd::reply::parse(body);
    const std::scoped_lock lock{mutex_};
    if (cluster_.empty()) cluster_ = reply.cluster;
    if (cluster_ == reply.cluster) return reply;
    last = {"it belongs to another cluster than the one that answered first", true};
    return std::nullopt;
  } catch (const std::exception&) {
    last = {"its reply is not etcd's", true};
    return std::nullopt;
  }

  static endpoint_failure failure_of(const http_reply& reply) {
    const auto said = etcd::error_message_in(reply.body);
    if (said.ends_with("database space exceeded")) {
      throw storage_error{
          "etcd's database is full: compact and defragment it, disarm its alarm, and run it with "
          "--auto-compaction-retention"};
    }
    if (said.ends_with("no leader")) return {"it has no leader, so it is in no quorum"};
    if (reply.status == 404) return {"it has no v3 JSON gateway (--enable-grpc-gateway)", true};
    return {fmt::format("HTTP {}, {}", reply.status, said),
            reply.status == 400 || reply.status == 401 || reply.status == 403};
  }

  std::string describe(const std::vector<endpoint_failure>& failures) const {
    std::string text;
    for (std::size_t at = 0; at < failures.size(); ++at) {
      if (failures[at].why.empty()) continue;
      text += fmt::format("; {}: {}", url_.endpoints[at], failures[at].why);
    }
    return text;
  }

  etcd_url url_;
  seconds timeout_;
  http_client http_;
  mutable std::atomic<std::size_t> preferred_ = 0;
  mutable std::mutex mutex_;
  mutable std::string cluster_;  ///< The id in the first reply. Empty until there has been one.
};

}  // namespace stint::detail

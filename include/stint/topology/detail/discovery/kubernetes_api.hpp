#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <string_view>
#include <thread>

#include <stint/core/detail/system.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/half.hpp>
#include <stint/net/detail/http.hpp>

namespace stint::detail {

/// The API server, as a pod reaches it.
class kubernetes_api {
 public:
  kubernetes_api(const std::string& host, const environment& variables)
      : server_{fmt::format("https://{}:{}",
                            host.find(':') == std::string::npos ? host : '[' + host + ']',
                            variables.number<int>("KUBERNETES_SERVICE_PORT").value_or(443))},
        account_{variables.text("STINT_SERVICE_ACCOUNT")
                     .value_or("/var/run/secrets/kubernetes.io/serviceaccount")},
        timeout_{variables.number<double>("STINT_KUBERNETES_TIMEOUT").value_or(15)} {
    if (!is_finite(static_cast<float>(timeout_.count())) || timeout_ < seconds{0.1} ||
        timeout_ > seconds{1e6}) {
      throw config_error{"STINT_KUBERNETES_TIMEOUT is not within 0.1 s to 1e6 s"};
    }
  }

  /// Throws unless `name` can be a Node's. `source` says where it comes from.
  static std::string path_of_node(const std::string& name, const std::string& source) {
    const auto odd = name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-");
    if (odd == std::string::npos && !name.empty() && name[0] != '.') return "/api/v1/nodes/" + name;
    throw config_error{fmt::format(
        "{} is '{}', which cannot name a Node: set it from the field spec.nodeName", source, name)};
  }

  http_reply get(const std::string& path) const {
    return send("GET", path, "Accept: application/json");
  }

  http_reply get_metadata(const std::string& path) const {
    return send("GET", path,
                "Accept: application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
  }

  http_reply patch(const std::string& path, const std::string& changes) const {
    return send("PATCH", path, "Content-Type: application/merge-patch+json", changes);
  }

 private:
  /// Asks again while the server is away or busy, as it is when a large job starts.
  http_reply send(const char* method, const std::string& path, const char* header,
                  std::string_view body = {}) const {
    const http_client client{{.ca_file = account_ + "/ca.crt", .certificate_file{}, .key_file{}}};
    http_request request{
        method, server_ + path, {"Authorization: Bearer " + token(), header}, body};
    const auto end = std::chrono::steady_clock::now() + timeout_;
    for (seconds pause{0.05};; pause = std::min(2 * pause, seconds{2})) {
      request.timeout = end - std::chrono::steady_clock::now();
      std::string problem;
      try {
        auto reply = client.send(request);
        if (reply.status != 429 && reply.status < 500) return reply;
        problem = fmt::format("status {}", reply.status);
      } catch (const http_error& failure) {
        problem = failure.what();
        if (failure.kind == http_error::cause::certificate) {
          throw config_error{fmt::format("cannot verify Kubernetes at {} with {}/ca.crt: {}",
                                         server_, account_, problem)};
        }
      }
      if (std::chrono::steady_clock::now() + pause >= end) {
        throw error{fmt::format("Kubernetes at {} did not answer within {:g} s: {}", server_,
                                timeout_.count(), problem)};
      }
      std::this_thread::sleep_for(pause);
    }
  }

  std::string token() const {
    auto text = first_line_of(account_ + "/token");
    if (!text.empty()) return text;
    throw config_error{
        fmt::format("there is no token in {}: give the pod a service account with "
                    "automountServiceAccountToken, or name its folder in STINT_SERVICE_ACCOUNT",
                    account_)};
  }

  std::string server_;
  std::string account_;
  seconds timeout_;
};

}  // namespace stint::detail

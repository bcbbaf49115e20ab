#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include <stint/core/detail/system.hpp>
#include <stint/core/half.hpp>
#include <stint/net/detail/http.hpp>
#include <stint/topology/detail/node_labels.hpp>
#include <stint/topology/detail/node_object.hpp>
#include <stint/topology/kubernetes.hpp>

namespace stint {
namespace detail {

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

  /// The metadata of an object. Asks again while the server is away or busy, as it is when a large
  /// job starts.
  http_reply get(const std::string& path) const {
    const http_client client{{.ca_file = account_ + "/ca.crt", .certificate_file{}, .key_file{}}};
    http_request request{
        .url = server_ + path,
        .headers = {"Authorization: Bearer " + token(),
                    "Accept: application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"},
        .body{}};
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

 private:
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

inline std::string refusal_of_node(const std::string& node, long status) {
  switch (status) {
    case 401:
      return "Kubernetes does not accept the token of the pod's service account";
    case 403:
      return fmt::format(
          "the pod's service account may not read the Node {}: bind it to a ClusterRole with the "
          "rule {{apiGroups: [\"\"], resources: [nodes], verbs: [get]}}",
          node);
    case 404:
      return fmt::format("Kubernetes has no Node {}: set NODE_NAME from the field spec.nodeName",
                         node);
    default:
      return fmt::format("Kubernetes answered with status {} and no Node {}", status, node);
  }
}

}  // namespace detail

std::optional<topology::location> topology::locate_in_kubernetes(const environment& variables) {
  const auto server = variables.text("KUBERNETES_SERVICE_HOST");
  const auto node = variables.text("NODE_NAME");
  if (!server || !node) return std::nullopt;
  if (node->find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-") != std::string::npos ||
      node->starts_with('.')) {
    throw config_error{fmt::format(
        "NODE_NAME is '{}', which cannot name a Node: set it from the field spec.nodeName", *node)};
  }
  const auto reply = detail::kubernetes_api{*server, variables}.get("/api/v1/nodes/" + *node);
  const auto labels = detail::labels_of_node_object(reply.body);
  if (reply.status != 200 || !labels)
    throw config_error{detail::refusal_of_node(*node, reply.status)};
  return detail::location_of_labels(*labels);
}

}  // namespace stint

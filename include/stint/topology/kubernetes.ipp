#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include <stint/core/detail/system.hpp>
#include <stint/core/half.hpp>
#include <stint/net/detail/http.hpp>
#include <stint/topology/detail/discovery/scheduler_probe.hpp>
#include <stint/topology/kubernetes.hpp>

namespace stint {
namespace detail {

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

topology::kubernetes_api::kubernetes_api(const environment& variables) {
  const auto host = variables.text("KUBERNETES_SERVICE_HOST");
  if (!host) throw config_error{"this is no pod: KUBERNETES_SERVICE_HOST is not set"};
  server_ =
      fmt::format("https://{}:{}", host->find(':') == std::string::npos ? *host : '[' + *host + ']',
                  variables.number<int>("KUBERNETES_SERVICE_PORT").value_or(443));
  account_ = variables.text("STINT_SERVICE_ACCOUNT")
                 .value_or("/var/run/secrets/kubernetes.io/serviceaccount");
  timeout_ = seconds{variables.number<double>("STINT_KUBERNETES_TIMEOUT").value_or(15)};
  if (!is_finite(static_cast<float>(timeout_.count())) || timeout_ < seconds{0.1} ||
      timeout_ > seconds{1e6}) {
    throw config_error{"STINT_KUBERNETES_TIMEOUT is not within 0.1 s to 1e6 s"};
  }
}

std::string topology::kubernetes_api::path_of_node(const std::string& name,
                                                   const std::string& source) {
  const auto odd = name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789.-");
  if (odd == std::string::npos && !name.empty() && name[0] != '.') return "/api/v1/nodes/" + name;
  throw config_error{fmt::format(
      "{} is '{}', which cannot name a Node: set it from the field spec.nodeName", source, name)};
}

topology::kubernetes_api::reply topology::kubernetes_api::send(const char* method,
                                                               const std::string& path,
                                                               const std::string& header,
                                                               const std::string& body) const {
  const detail::http_client client{
      {.ca_file = account_ + "/ca.crt", .certificate_file{}, .key_file{}}};
  const auto token = detail::first_line_of(account_ + "/token");
  if (token.empty()) {
    throw config_error{
        fmt::format("there is no token in {}: give the pod a service account with "
                    "automountServiceAccountToken, or name its folder in STINT_SERVICE_ACCOUNT",
                    account_)};
  }
  detail::http_request request{
      method, server_ + path, {"Authorization: Bearer " + token, header}, body};
  const auto end = std::chrono::steady_clock::now() + timeout_;
  for (seconds pause{0.05};; pause = std::min(2 * pause, seconds{2})) {
    request.timeout = end - std::chrono::steady_clock::now();
    std::string problem;
    try {
      auto answer = client.send(request);
      if (answer.status != 429 && answer.status < 500)
        return {answer.status, std::move(answer.body)};
      problem = fmt::format("status {}", answer.status);
    } catch (const detail::http_error& failure) {
      problem = failure.what();
      if (failure.kind == detail::http_error::cause::certificate) {
        throw config_error{fmt::format("cannot verify Kubernetes at {} with {}/ca.crt: {}", server_,
                                       account_, problem)};
      }
    }
    if (std::chrono::steady_clock::now() + pause >= end) {
      throw error{fmt::format("Kubernetes at {} did not answer within {:g} s: {}", server_,
                              timeout_.count(), problem)};
    }
    std::this_thread::sleep_for(pause);
  }
}

std::optional<topology::location> topology::locate_in_kubernetes(const environment& variables) {
  const auto node = variables.text("NODE_NAME");
  if (!variables.text("KUBERNETES_SERVICE_HOST") || !node) return std::nullopt;
  const auto path = kubernetes_api::path_of_node(*node, "NODE_NAME");
  const auto reply = kubernetes_api{variables}.get(
      path, "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
  const auto labels = detail::labels_of_node_object(reply.body);
  if (reply.status != 200 || !labels)
    throw config_error{detail::refusal_of_node(*node, reply.status)};
  return detail::location_of_labels(*labels);
}

}  // namespace stint

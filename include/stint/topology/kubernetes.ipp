#include <fmt/core.h>

#include <stint/topology/detail/discovery/kubernetes_api.hpp>
#include <stint/topology/detail/discovery/node_labels.hpp>
#include <stint/topology/detail/node_object.hpp>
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

std::optional<topology::location> topology::locate_in_kubernetes(const environment& variables) {
  const auto server = variables.text("KUBERNETES_SERVICE_HOST");
  const auto node = variables.text("NODE_NAME");
  if (!server || !node) return std::nullopt;
  const auto path = detail::kubernetes_api::path_of_node(*node, "NODE_NAME");
  const auto reply = detail::kubernetes_api{*server, variables}.get_metadata(path);
  const auto labels = detail::labels_of_node_object(reply.body);
  if (reply.status != 200 || !labels)
    throw config_error{detail::refusal_of_node(*node, reply.status)};
  return detail::location_of_labels(*labels);
}

}  // namespace stint

#pragma once

#include <optional>
#include <string>

#include <stint/core/config.hpp>
#include <stint/core/environment.hpp>
#include <stint/core/time.hpp>
#include <stint/topology/cluster.hpp>

// These need the component `stint::kubernetes`.
namespace stint::topology {

/// A client of the Kubernetes API server, for code that runs in a pod. It uses the pod's service
/// account, or the one in the folder `STINT_SERVICE_ACCOUNT`.
///
/// A request is repeated while the server is away or busy, as it is when a large job starts. After
/// `STINT_KUBERNETES_TIMEOUT` seconds, 15 by default, the request throws `error`.
class kubernetes_api {
 public:
  struct reply {
    long status = 0;  ///< The HTTP status.
    std::string body{};
  };

  /// Throws `config_error` outside a pod.
  STINT_INLINE explicit kubernetes_api(const environment& variables = environment::of_process());

  /// The path of a Node. Throws `config_error` unless `name` can be a Node's; `source` tells the
  /// user where the name came from.
  STINT_INLINE static std::string path_of_node(const std::string& name, const std::string& source);

  reply get(const std::string& path, const std::string& media_type = "application/json") const {
    return send("GET", path, "Accept: " + media_type, "");
  }

  /// Applies `changes`, which is a JSON merge patch.
  reply patch(const std::string& path, const std::string& changes) const {
    return send("PATCH", path, "Content-Type: application/merge-patch+json", changes);
  }

 private:
  STINT_INLINE reply send(const char* method, const std::string& path, const std::string& header,
                          const std::string& body) const;

  std::string server_;
  std::string account_;
  seconds timeout_{};
};

/// This host's location, from the labels of the Node `NODE_NAME`. No value outside Kubernetes or
/// without `NODE_NAME`. Throws `config_error` if the API server refuses, and `error` if it does not
/// answer.
STINT_INLINE std::optional<location> locate_in_kubernetes(
    const environment& variables = environment::of_process());

}  // namespace stint::topology

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/topology/kubernetes.ipp>
#endif

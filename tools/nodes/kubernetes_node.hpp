#pragma once

#include <fmt/core.h>

#include <string>

#include <stint/topology/kubernetes.hpp>

#include "json_output.hpp"

/// Cordons a Node of the cluster that this pod runs in.
class kubernetes_node {
  using api = stint::topology::kubernetes_api;

 public:
  static constexpr const char* state = "cordoned";

  explicit kubernetes_node(const std::string& name) : path_{api::path_of_node(name, "the node")} {}

  int cluster_size() const {
    const auto first = accepted(api_.get("/api/v1/nodes?limit=1"));
    return 1 + first.value("/metadata/remainingItemCount"_json_pointer, 0);
  }

  bool is_withdrawn() const {
    return accepted(api_.get(path_)).value("/spec/unschedulable"_json_pointer, false);
  }

  /// Counts the Nodes that have stint's label and are cordoned: `kubectl uncordon` leaves the
  /// label.
  int withdrawn_by_stint() const {
    const auto* query = "?labelSelector=stint%2Fcordoned&fieldSelector=spec.unschedulable%3Dtrue";
    return static_cast<int>(
        accepted(api_.get(std::string{"/api/v1/nodes"} + query))["items"].size());
  }

  void withdraw(const std::string& reason) const { change(true, "true", reason); }
  void restore() const { change(nullptr, nullptr, nullptr); }

 private:
  static json accepted(const api::reply& reply) {
    auto body = json::parse(reply.body, nullptr, false);
    if (reply.status == 200 && body.is_object()) return body;
    throw stint::error{fmt::format("Kubernetes answered with status {}: {}", reply.status,
                                   body.is_object() ? body.value("message", "") : "")};
  }

  void change(const json& is_cordoned, const json& label, const json& reason) const {
    json changes;
    changes["spec"]["unschedulable"] = is_cordoned;
    changes["metadata"]["labels"]["stint/cordoned"] = label;
    changes["metadata"]["annotations"]["stint/reason"] = reason;
    accepted(api_.patch(path_, json_text(changes)));
  }

  std::string path_;
  api api_;
};

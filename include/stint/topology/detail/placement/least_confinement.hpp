#pragma once

#include <numeric>
#include <string>

#include <stint/topology/detail/placement/mesh_fit.hpp>

namespace stint::detail {

/// The run of ranks that must share an NVLink domain for the groups of axis `name` to do so. An
/// empty name stands for the innermost axis of each mesh, and "none" for no axis.
inline int least_confinement(const topology::request& wanted, const std::string& name) {
  if (name == "none") return 1;
  int confined = 1;
  bool is_known = name.empty();
  std::string choices;
  for (const auto& axes : meshes_of(wanted)) {
    auto inner = axes.rbegin();
    for (const int span : inner_spans(axes)) {
      if (inner == axes.rbegin() || inner->name == name) confined = std::lcm(confined, span);
      is_known = is_known || inner->name == name;
      choices += (inner++)->name + ", ";
    }
  }
  if (is_known) return confined;
  throw config_error{"'" + name + "' is no inner axis to confine; choose from: " + choices +
                     "none"};
}

}  // namespace stint::detail

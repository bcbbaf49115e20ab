#pragma once

#include <array>
#include <cstddef>
#include <string>

#include <stint/core/error.hpp>
#include <stint/topology/cluster.hpp>

namespace stint::detail::files {

inline constexpr std::array link_layer_names{"unknown", "infiniband", "roce", "efa", "ethernet"};

inline const char* link_layer_name(topology::link_layer layer) {
  return link_layer_names.at(static_cast<std::size_t>(layer));
}

inline topology::link_layer link_layer_named(const std::string& name) {
  for (std::size_t i = 0; i < link_layer_names.size(); ++i) {
    if (name == link_layer_names[i]) return static_cast<topology::link_layer>(i);
  }
  throw config_error{"a link layer is infiniband, roce, efa, ethernet or unknown, not " + name};
}

}  // namespace stint::detail::files

#pragma once

#include <fmt/core.h>

#include <set>
#include <string>
#include <string_view>

#include <stint/topology/describe.hpp>
#include <stint/topology/detail/files/cluster_drawing.hpp>
#include <stint/topology/detail/files/cluster_json.hpp>

namespace stint::detail::files {

struct totals {
  std::size_t gpus = 0;
  std::size_t nics = 0;
  std::set<std::string_view> domains;

  explicit totals(const topology::cluster& whole) {
    for (const auto& host : whole.hosts) {
      gpus += host.gpus.size();
      nics += host.nics.size();
      if (!host.where.nvlink_domain.empty()) domains.insert(host.where.nvlink_domain);
    }
  }
};

}  // namespace stint::detail::files

namespace stint::topology {

STINT_INLINE std::string as_tree(const cluster& whole) {
  using detail::files::counted;
  const detail::files::totals all{whole};
  auto text = fmt::format("{}, {}, {}, {}, {}\n", counted(whole.hosts.size(), "host"),
                          counted(all.gpus, "GPU"), counted(all.nics, "NIC"),
                          counted(whole.switches.size(), "switch", "es"),
                          counted(all.domains.size(), "NVLink domain"));
  text += detail::files::drawing_of(whole.hosts);
  if (!whole.stray_nics.empty()) {
    text += fmt::format("\nalso on the fabric: {} whose host is unknown\n",
                        counted(whole.stray_nics.size(), "NIC"));
  }
  return text;
}

STINT_INLINE std::string as_json(const cluster& whole) {
  const detail::files::totals all{whole};
  auto text = fmt::format(
      R"({{"summary":{{"hosts":{},"gpus":{},"nics":{},"switches":{},"nvlink_domains":{}}})",
      whole.hosts.size(), all.gpus, all.nics, whole.switches.size(), all.domains.size());
  fields(detail::files::cluster_writer{text},
         const_cast<cluster&>(whole));  // A writer changes nothing.
  text += '}';
  return text;
}

}  // namespace stint::topology

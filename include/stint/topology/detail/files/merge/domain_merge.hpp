#pragma once

#include <fmt/core.h>

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/files/merge/disjoint_sets.hpp>
#include <stint/topology/detail/files/merge/machine.hpp>
#include <stint/topology/detail/files/merge/switch_levels.hpp>

namespace stint::detail::files {

/// Slurm, Kubernetes and the GPUs each have a name for an NVLink domain. Names that meet on a host
/// mean one domain, so it is a contradiction if two of them have the same origin.
class domain_merge {
 public:
  static void apply(std::vector<machine>& hosts) {
    domain_merge merge;
    indices domains;
    for (const auto& host : hosts) domains.push_back(merge.join_names_of(host));
    for (std::size_t i = 0; i < hosts.size(); ++i) {
      hosts[i].whole.where.nvlink_domain =
          domains[i] == nowhere ? lent_name_of(hosts[i]) : merge.name_of(domains[i]);
    }
  }

 private:
  struct claim {
    const machine* host = nullptr;
    const sighting* seen = nullptr;

    const std::string& name() const { return seen->host().where.nvlink_domain; }
  };

  /// `HOSTLIST=FILE` puts hosts in the file's domain, if nothing else gives them one.
  static std::string lent_name_of(const machine& host) {
    for (const auto& each : host.sightings) {
      const auto& name = each.host().where.nvlink_domain;
      if (!each.file->owners.empty() && !name.empty()) return name;
    }
    return "";
  }

  std::size_t join_names_of(const machine& host) {
    auto domain = nowhere;
    for (const auto& seen : host.sightings) {
      const claim next{&host, &seen};
      if (seen.is_of_its_make || next.name().empty()) continue;
      const auto [entry, is_new] = by_name_.try_emplace(next.name(), claims_.size());
      if (is_new) {
        claims_.emplace_back();
        same_.add();
      }
      const auto other = same_.find(entry->second);
      if (domain == nowhere) domain = other;
      add(domain, next, host);
      if (other == domain) continue;
      for (const auto& each : claims_[other]) {
        if (each.seen) add(domain, each, host);
      }
      same_.unite(domain, other);
    }
    return domain;
  }

  void add(std::size_t domain, const claim& next, const machine& meeting_on) {
    auto& known = claims_[domain][static_cast<std::size_t>(next.seen->file->from)];
    if (!known.seen) known = next;
    if (known.name() == next.name()) return;
    const auto& first = known.seen->file->file;
    const auto& second = next.seen->file->file;
    const auto& name = meeting_on.whole.name;
    for (const auto& each : meeting_on.sightings) {
      const auto& joint = each.host().where.nvlink_domain;
      if (each.file->from == next.seen->file->from || joint.empty() || known.host == next.host) {
        continue;
      }
      throw config_error{fmt::format(
          "{} has {} in NVLink domain {} and {} has {} in {}, but by {}, which has {} in {}, these "
          "are one domain",
          first, known.host->whole.name, known.name(), second, next.host->whole.name, next.name(),
          each.file->file, name, joint)};
    }
    refuse(first, second, {"the NVLink domain of " + name, known.name(), next.name()});
  }

  std::string name_of(std::size_t domain) {
    for (const auto& each : claims_[same_.find(domain)]) {
      if (each.seen) return each.name();
    }
    return "";
  }

  std::unordered_map<std::string, std::size_t> by_name_;
  std::vector<std::array<claim, origin_count>> claims_;
  disjoint_sets same_;
};

}  // namespace stint::detail::files

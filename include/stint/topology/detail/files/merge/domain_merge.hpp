#pragma once

#include <fmt/core.h>

#include <array>
#include <boost/pending/disjoint_sets.hpp>
#include <string>
#include <unordered_map>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/files/merge/host_merge.hpp>

namespace stint::detail::files {

/// Gives each host its NVLink domain. Slurm, Kubernetes and the GPUs each have a name for a domain.
/// Names that meet on a host are one domain, so two of the same origin are a contradiction.
class domain_merge {
 public:
  static void apply(std::vector<merged_host>& hosts) {
    std::size_t most_names = 0;
    for (const auto& host : hosts) most_names += host.records.size();
    domain_merge merge{most_names};
    indices domains;
    for (const auto& host : hosts) domains.push_back(merge.join_names_of(host));
    for (std::size_t i = 0; i < hosts.size(); ++i) {
      hosts[i].whole.where.nvlink_domain =
          domains[i] == no_index ? domain_of_template(hosts[i]) : merge.name_of(domains[i]);
    }
  }

 private:
  explicit domain_merge(std::size_t most_names) : same_{most_names} {}

  struct naming {
    const merged_host* host = nullptr;
    const host_record* record = nullptr;

    const std::string& name() const { return record->host().where.nvlink_domain; }
  };

  /// `HOSTLIST=FILE` puts hosts in the file's domain, if nothing else gives them one.
  static std::string domain_of_template(const merged_host& host) {
    for (const auto& each : host.records) {
      const auto& name = each.host().where.nvlink_domain;
      if (!each.file->owners.empty() && !name.empty()) return name;
    }
    return "";
  }

  std::size_t join_names_of(const merged_host& host) {
    auto domain = no_index;
    for (const auto& record : host.records) {
      const naming next{&host, &record};
      if (record.is_template || next.name().empty()) continue;
      const auto [entry, is_new] = by_name_.try_emplace(next.name(), namings_.size());
      if (is_new) namings_.emplace_back();
      const auto other = same_.find_set(entry->second);
      if (domain == no_index) domain = other;
      add(domain, next, host);
      if (other == domain) continue;
      for (const auto& each : namings_[other]) {
        if (each.record) add(domain, each, host);
      }
      same_.link(domain, other);
      const auto joined = same_.find_set(domain);
      namings_[joined] = namings_[domain];
      domain = joined;
    }
    return domain;
  }

  void add(std::size_t domain, const naming& next, const merged_host& meeting_on) {
    auto& known = namings_[domain][static_cast<std::size_t>(next.record->file->from)];
    if (!known.record) known = next;
    if (known.name() == next.name()) return;
    const auto& first = known.record->file->file;
    const auto& second = next.record->file->file;
    const auto& name = meeting_on.whole.name;
    for (const auto& each : meeting_on.records) {
      const auto& joint = each.host().where.nvlink_domain;
      if (each.file->from == next.record->file->from || joint.empty() || known.host == next.host) {
        continue;
      }
      throw config_error{fmt::format(
          "{} has {} in NVLink domain {} and {} has {} in {}, but by {}, which has {} in {}, these "
          "are one domain",
          first, known.host->whole.name, known.name(), second, next.host->whole.name, next.name(),
          each.file->file, name, joint)};
    }
    throw_contradiction(first, second, {"the NVLink domain of " + name, known.name(), next.name()});
  }

  std::string name_of(std::size_t domain) {
    for (const auto& each : namings_[same_.find_set(domain)]) {
      if (each.record) return each.name();
    }
    return "";
  }

  std::unordered_map<std::string, std::size_t> by_name_;
  std::vector<std::array<naming, origin_count>> namings_;
  boost::disjoint_sets_with_storage<> same_;
};

}  // namespace stint::detail::files

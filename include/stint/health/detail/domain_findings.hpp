#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/core/time.hpp>
#include <stint/elastic/detail/run_markers.hpp>
#include <stint/health/detail/monitor/fabric_status.hpp>
#include <stint/health/finding.hpp>

namespace stint::detail {

/// Lets the hosts of an NVLink domain compare their findings, so that one fault of the domain is
/// not taken for a fault of each host. A finding is an empty object in the rendezvous whose name
/// says all, so one listing reads them. Every call may block, and throw `storage_error`.
class domain_findings {
 public:
  /// Who makes the findings. A GPU does not know its domain while it probes the fabric, so an empty
  /// `domain` matches any other.
  struct origin {
    std::string domain{};
    std::string node{};
    std::string host{};
  };

  /// Findings of a kind that are this close in time are of one event.
  static constexpr seconds same_event{60};

  domain_findings(any_store rendezvous, const origin& self, seconds fabric_timeout)
      : store_{std::move(rendezvous)},
        self_{run_markers::escaped(self.domain), run_markers::escaped(self.node),
              run_markers::escaped(self.host)},
        longest_outage_{fabric_timeout + same_event} {}

  /// What that finding is compared by: its check, or its Xid. Empty if it is about this host
  /// whatever the others find.
  std::string kind_of(const finding& sign) const {
    constexpr std::array<std::string_view, 6> of_one_gpu{"ecc",       "gpu_lost",  "gpu_recovery",
                                                         "gpu_state", "row_remap", "straggler"};
    if (sign.check == fabric_check) return sign.check;
    if (self_.domain.empty() || std::ranges::count(of_one_gpu, sign.check) > 0) return {};
    const auto words = separated_by(' ', sign.evidence);
    if (sign.check != "xid" || words.size() < 2) return run_markers::escaped(sign.check);
    return words[1] == "154" ? "" : run_markers::escaped("xid" + words[1]);
  }

  void note(const std::string& kind, std::int64_t generation = 0) const {
    const auto name = fmt::format("{:.0f}@{}@{}@{}@{}@{}", unix_time(), generation, kind,
                                  self_.domain, self_.node, self_.host);
    store_.create(key_below(folder, name), {});
  }

  /// Whether another node of the domain has just made a finding of that kind.
  bool is_shared(const std::string& kind) const {
    return is_shared({unix_time(), "", kind, self_}, entries());
  }

  /// The generations in which this node made a finding that no other did. The states of its fabric
  /// are left out.
  std::set<std::string> generations_alone() const {
    const auto all = entries();
    std::set<std::string> generations;
    for (const auto& each : all) {
      if (each.by.node != self_.node || each.kind == fabric_check || is_shared(each, all)) continue;
      generations.insert(each.generation != "0" ? each.generation : std::to_string(each.time));
    }
    return generations;
  }

  /// How much longer a host that is not `present` may be waiting for its fabric.
  seconds longest_wait_except(const std::set<std::string>& present) const {
    std::set<std::string> hosts;
    for (const auto& each : present) hosts.insert(run_markers::escaped(each));
    seconds longest{};
    for (const auto& each : entries()) {
      if (each.kind != fabric_check || hosts.contains(each.by.host)) continue;
      longest = std::max(longest, longest_outage_ - seconds{unix_time() - each.time});
    }
    return std::min(longest, longest_outage_);
  }

 private:
  static constexpr const char* folder = "findings";

  struct entry {
    double time = 0;
    std::string generation{};
    std::string kind{};
    origin by{};
  };

  std::vector<entry> entries() const {
    std::vector<entry> all;
    for (const auto& name : store_.list(folder)) {
      const auto parts = separated_by('@', name);
      if (parts.size() != 6) continue;
      all.push_back({std::strtod(parts[0].c_str(), nullptr),
                     parts[1],
                     parts[2],
                     {parts[3], parts[4], parts[5]}});
    }
    return all;
  }

  bool is_shared(const entry& one, const std::vector<entry>& all) const {
    const auto span = one.kind == fabric_check ? longest_outage_ : same_event;
    return std::ranges::any_of(all, [&](const entry& other) {
      const bool is_near =
          one.by.domain == other.by.domain || one.by.domain.empty() || other.by.domain.empty();
      return is_near && other.kind == one.kind && other.by.node != one.by.node &&
             std::abs(other.time - one.time) <= span.count();
    });
  }

  any_store store_;
  origin self_;
  seconds longest_outage_;
};

}  // namespace stint::detail

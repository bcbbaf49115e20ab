#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <stint/topology/placement.hpp>

#include "../../../bench/placement/clusters.hpp"
#include "support.hpp"

// Small clusters and requests for the tests of placement, and ways to read their results.

namespace test::placing {

using namespace stint::topology;
using clusters::dice;
using clusters::numbered;
using stint::config_error;

using slots_t = std::vector<slot>;
using counts = std::map<std::string, int>;

inline void add_host(slots_t& slots, const std::string& name, const location& where, int gpus = 4) {
  for (int index = 0; index < gpus; ++index) slots.push_back({name, where, index});
}

/// Racks r0, r1 and so on with so many trays. The names of their hosts are interleaved.
inline slots_t racks(const std::vector<int>& trays, int gpus = 4) {
  slots_t slots;
  for (int tray = 0; tray < std::ranges::max(trays); ++tray) {
    for (int rack = 0; rack < std::ssize(trays); ++rack) {
      if (tray >= trays[rack]) continue;
      add_host(slots, numbered("n", static_cast<int>(slots.size()) / gpus), {numbered("r", rack)},
               gpus);
    }
  }
  return slots;
}

inline request tensor(int size, int ranks = 0) {
  return {.axes = {{"data"}, {"tensor", size}}, .ranks = ranks, .confined = size};
}

inline counts by_domain(const slots_t& slots, const std::vector<int>& chosen) {
  counts found;
  for (const int each : chosen) ++found[slots[each].where.nvlink_domain];
  return found;
}

inline std::string hosts_of(const slots_t& slots, const std::vector<int>& chosen) {
  std::string names;
  for (const int each : chosen) (names += names.empty() ? "" : " ") += slots[each].host;
  return names;
}

inline std::string domain_of(const slot& each) {
  return each.where.nvlink_domain.empty() ? each.host : each.where.nvlink_domain;
}

/// Notes the placement in the slots and the request, and loses the slots of some ranks.
inline void lose(slots_t& slots, request& wanted, const std::set<int>& ranks) {
  const auto before = place(slots, wanted).ranks;
  for (int rank = 0; const int each : before) slots[each].previous_rank = rank++;
  wanted.previous_size = static_cast<int>(before.size());
  std::erase_if(slots,
                [&](const slot& each) { return ranks.contains(each.previous_rank.value_or(-1)); });
}

}  // namespace test::placing

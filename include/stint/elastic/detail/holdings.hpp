#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/detail/tally.hpp>

namespace stint::detail {

/// What a rank tells the others about its state before a restore.
struct holding {
  struct entry : piece {
    bool held = false;
    bool replicated = false;
  };

  std::optional<version> at{};  ///< Of the held entries, if there are any.
  std::vector<entry> entries{};
  std::vector<int> ranks{};  ///< Who said this.

  bool is_whole_at(version wanted) const {
    return at == wanted && std::ranges::all_of(entries, &entry::held);
  }

  std::set<std::string> names(bool only_replicated) const {
    std::set<std::string> all;
    for (const auto& each : entries) {
      if (each.replicated || !only_replicated) all.insert(each.name);
    }
    return all;
  }

  static std::string describe(const state_contents& whole) {
    json out;
    auto& blocks = out["blocks"] = json::array();
    for (const auto& each : whole.blocks) {
      auto& listed = blocks.emplace_back(static_cast<const piece&>(each));
      listed["held"] = each.held;
      listed["replicated"] = each.split_over.empty();
    }
    if (std::ranges::any_of(whole.blocks, &block::held) ||
        (whole.blocks.empty() && whole.confirmed_in > 0)) {
      out["generation"] = whole.at.generation;
      out["step"] = whole.at.step;
    }
    return to_line(out);
  }

  /// In the order of their lowest ranks.
  static std::vector<holding> of_all(const tally& answers) {
    std::map<int, holding> by_rank;
    for (const auto& text : answers.distinct()) {
      const auto in = json::parse(text);
      holding next{.ranks = answers.ranks_saying(text)};
      if (in.contains("step")) next.at = version{in.at("generation"), in.at("step")};
      for (const auto& each : in.at("blocks")) {
        next.entries.push_back({each.get<piece>(), each.at("held"), each.at("replicated")});
      }
      const int lowest = next.ranks.front();
      by_rank.emplace(lowest, std::move(next));
    }
    std::vector<holding> all;
    all.reserve(by_rank.size());
    for (auto& each : by_rank) all.push_back(std::move(each.second));
    return all;
  }
};

}  // namespace stint::detail

#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <string_view>

#include <stint/core/error.hpp>

#include "reference_job.hpp"

namespace scale {

/// The benchmark's command line.
struct settings {
  static constexpr int ranks_per_host = 4;
  static constexpr const char* usage = R"(usage: scale_bench [OPTION]...
  --ranks N         4,608
  --rack N          the ranks of an NVLink domain: 72
  --lost N          the ranks that are killed, from the start of the second rack: all of it
  --resume-ranks N  eight ninths of the ranks
  --tensors N       the first so many of 2,169
  --layout NAME     fsdp, hsdp, tp-fsdp, flat or replicated
  --fan-out N       of the control tree: 64
  --regroup-ms N    from a kill to the next generation: 650, membership_bench's for 4,096
  --json            one object, in place of the table)";

  int ranks = 4608;
  int rack = 72;
  int lost = 0;
  int resume_ranks = 0;
  int tensors = 2169;
  std::string layout = "fsdp";
  int fan_out = 64;
  int regroup_ms = 650;
  bool is_json = false;

  explicit settings(std::span<char*> words) {
    for (auto next = words.begin(); next != words.end();) {
      const std::string_view name = *next++;
      if (name == "--json") {
        is_json = true;
      } else {
        set(name, next != words.end() ? *next++ : "");
      }
    }
    if (lost == 0) lost = std::min(rack, ranks - rack);
    if (resume_ranks == 0) resume_ranks = ranks / ranks_per_host * 8 / 9 * ranks_per_host;
    for (const int count : {ranks, rack, lost, resume_ranks})
      require(count % ranks_per_host == 0, "ranks come in hosts of 4");
    require(ranks > rack, "there must be more ranks than a rack has");
    require(lost <= std::min(rack, ranks - rack), "no more can be lost than the second rack has");
    require(fan_out >= 2, "the fan-out is at least 2");
  }

  reference_job job() const {
    constexpr std::array<std::string_view, 5> names{"fsdp", "hsdp", "tp-fsdp", "flat",
                                                    "replicated"};
    const auto* found = std::ranges::find(names, layout);
    require(found != names.end(), "there is no layout '" + layout + "'");
    // As large as both worlds allow, while a whole replica outlives the loss.
    int shard_ranks = std::gcd(std::gcd(ranks, resume_ranks), 512);
    while (shard_ranks > ranks - lost) shard_ranks /= 2;
    return {llama_tensors(static_cast<std::size_t>(tensors)),
            static_cast<parallelism>(found - names.begin()), shard_ranks};
  }

 private:
  static void require(bool condition, const std::string& problem) {
    if (!condition) throw stint::config_error{problem + "\n" + usage};
  }

  void set(std::string_view name, std::string_view value) {
    if (name == "--layout") {
      layout = value;
      return;
    }
    const std::map<std::string_view, int*> numbers{
        {"--ranks", &ranks},          {"--rack", &rack},       {"--lost", &lost},
        {"--tensors", &tensors},      {"--fan-out", &fan_out}, {"--resume-ranks", &resume_ranks},
        {"--regroup-ms", &regroup_ms}};
    require(numbers.contains(name), fmt::format("there is no option '{}'", name));
    int number = 0;
    const auto parsed = std::from_chars(value.begin(), value.end(), number);
    require(parsed.ptr == value.end() && number > 0 && number <= 1'000'000,
            fmt::format("{} needs a number from 1 to a million", name));
    *numbers.at(name) = number;
  }
};

}  // namespace scale

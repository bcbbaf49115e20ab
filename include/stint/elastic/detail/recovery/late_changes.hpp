#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <set>
#include <span>
#include <sstream>
#include <string>
#include <utility>

#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/core/detail/hash.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/control_group.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// What a program has changed in small values between a commit and its loop's condition, such as a
/// rate that decays every thousand steps. That commit's snapshot and checkpoint have the earlier
/// values, and a restore skips the code that changed them. So the job makes the changes again.
class late_changes {
 public:
  /// Keeps the present values of `names` as the changes after the state's commit.
  void note(const state_contents& whole, const std::set<std::string>& names) {
    std::string lines;
    for (const auto& name : names)
      lines += fmt::format("{} {}\n", to_hex(live_bytes(whole.small_values.at(name))), name);
    keep(whole.at, checksum_line(lines) + lines);
  }

  /// Leaves alone a value that the program has itself changed since the restore.
  void repeat_in(const state_contents& whole) const {
    std::istringstream lines{text_for(whole.at)};
    std::string digits;
    std::getline(lines, digits);
    for (std::string name; std::getline(lines, digits, ' ') && std::getline(lines, name);) {
      const auto found = whole.small_values.find(name);
      if (found == whole.small_values.end() || found->second.has_changed()) continue;
      const auto bytes = live_bytes(found->second);
      if (digits.size() == 2 * bytes.size()) from_hex(digits, bytes);
    }
  }

  /// Puts the changes after the commit `at`, if there are any, into a checkpoint of that step.
  void add_to_checkpoint(const any_store& run, version checkpoint, version at) const {
    const auto text = text_for(at);
    if (!text.empty()) run.create(late_changes_key(checkpoint_key(checkpoint)), bytes_of(text));
  }

  /// Collective, in a restore of `at`. `run` is null unless that came from a checkpoint in it.
  void restore(control_group& ranks, version at, const any_store* run) {
    const auto key = late_changes_key(checkpoint_key(at));
    auto text = text_for(at);
    try {
      if (run != nullptr && ranks.is_coordinator()) text = read_text(*run, key).value_or(text);
    } catch (const storage_error& problem) {
      throw regroup{problem.what()};
    }
    text = ranks.max("the changes after a commit", text);
    if (text.empty()) return;
    if (!text.starts_with(checksum_line(text.substr(text.find('\n') + 1)))) {
      throw config_error{(run != nullptr ? run->locate(key) : key) +
                         " is damaged; roll back to another checkpoint, or delete the file to go "
                         "on without the changes of small values that followed that step"};
    }
    keep(at, std::move(text));
  }

 private:
  static constexpr std::size_t most_commits = 256;

  static std::span<std::byte> live_bytes(const state_contents::small_value& value) {
    return {static_cast<std::byte*>(value.live), value.committed.size()};
  }

  static std::string checksum_line(const std::string& lines) {
    return fmt::format("{:016x}\n", hash_of(bytes_of(lines)));
  }

  std::string text_for(version at) const {
    const auto found = by_commit_.find(at);
    return found != by_commit_.end() ? found->second : "";
  }

  void keep(version at, std::string text) {
    if (by_commit_.size() == most_commits) by_commit_.erase(by_commit_.begin());
    by_commit_[at] = std::move(text);
  }

  std::map<version, std::string> by_commit_;  ///< As in a checkpoint's file.
};

}  // namespace stint::detail

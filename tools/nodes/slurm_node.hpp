#pragma once

#include <algorithm>
#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/run_program.hpp>

/// Drains a node of the Slurm cluster that `sinfo` and `scontrol` reach.
class slurm_node {
 public:
  static constexpr const char* state = "drained";

  /// Only a name that Slurm lists gets further, since `scontrol` would take "ALL" or a range.
  explicit slurm_node(std::string name) : name_{std::move(name)}, at_start_{list_nodes()} {
    if (!at_start_.contains(name_)) throw stint::config_error{"Slurm has no node '" + name_ + "'"};
  }

  int cluster_size() const { return static_cast<int>(at_start_.size()); }
  bool is_withdrawn() const { return at_start_.at(name_).starts_with("drain"); }

  static int withdrawn_by_stint() {
    return static_cast<int>(std::ranges::count_if(list_nodes(), [](const auto& each) {
      return each.second.find(std::string{"|"} + mark) != std::string::npos;
    }));
  }

  void withdraw(const std::string& reason) const {
    run_client(
        {"scontrol", "update", "NodeName=" + name_, "State=DRAIN", "Reason=" + (mark + reason)});
  }

  void restore() const { run_client({"scontrol", "update", "NodeName=" + name_, "State=RESUME"}); }

 private:
  static constexpr const char* mark = "stint: ";

  static std::string run_client(const std::vector<std::string>& words) {
    const auto run = stint::run_program(words, stint::seconds{20});
    if (!run.was_found) throw stint::config_error{words[0] + " is not on the PATH"};
    if (!run.failure.empty()) throw stint::error{run.failure + ": " + run.output};
    return run.output;
  }

  /// Each node, with `STATE|REASON`.
  static std::map<std::string, std::string> list_nodes() {
    std::map<std::string, std::string> nodes;
    std::istringstream table{
        run_client({"sinfo", "--all", "--Node", "--noheader", "--format=%N|%T|%E"})};
    for (std::string line; std::getline(table, line);) {
      const auto bar = line.find('|');
      if (bar != std::string::npos) nodes[line.substr(0, bar)] = line.substr(bar + 1);
    }
    return nodes;
  }

  std::string name_;
  std::map<std::string, std::string> at_start_;
};

#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <unordered_map>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/files/merge/machine.hpp>
#include <stint/topology/detail/files/merge/switch_levels.hpp>
#include <stint/topology/hostlist.hpp>

namespace stint::detail::files {

/// The hosts that have names. Between files, case does not count, and `n1` is `n1.example.com`.
class roster {
 public:
  std::vector<machine> machines;

  void add(const fragment& file) {
    index_short_names();
    if (machines.empty()) machines.reserve(file.content.hosts.size());
    for (const auto& owner : file.owners) add(owner, {&file, 0, file.owners.size() > 1});
    for (std::size_t i = 0; file.owners.empty() && i < file.content.hosts.size(); ++i) {
      add(file.content.hosts[i].name, {&file, i});
    }
  }

  /// A host's index, or `nowhere`.
  std::size_t find(const std::string& name, const std::string& file) {
    index_short_names();
    return find_among_earlier(name, file);
  }

 private:
  /// An address such as 10.0.0.1 has no shorter form.
  static std::string short_form(const std::string& name) {
    const auto label = std::string_view{name}.substr(0, name.find('.'));
    return lowered(std::ranges::all_of(label, is_digit) ? name : label);
  }

  void index_short_names() {
    for (; indexed_ < machines.size(); ++indexed_) {
      by_short_name_.emplace(short_form(machines[indexed_].whole.name), indexed_);
    }
  }

  std::size_t find_among_earlier(const std::string& name, const std::string& file) const {
    if (const auto exact = by_name_.find(name); exact != by_name_.end()) return exact->second;
    auto found = nowhere;
    for (auto [each, end] = by_short_name_.equal_range(short_form(name)); each != end; ++each) {
      const auto& other = machines[each->second];
      const auto& full = full_name_of(other);
      if (contains(name, ".") && contains(full, ".") && lowered(name) != lowered(full)) continue;
      if (found != nowhere) {
        throw config_error{fmt::format(
            "{} in {} may be {} or {} in {}; name it in full, or give the file as HOST=FILE", name,
            file, machines[found].whole.name, other.whole.name, other.sightings[0].file->file)};
      }
      found = each->second;
    }
    return found;
  }

  static const std::string& full_name_of(const machine& host) {
    for (const auto& each : host.sightings) {
      if (each.file->owners.empty() && contains(each.host().name, ".")) return each.host().name;
    }
    return host.whole.name;
  }

  void add(const std::string& name, const sighting& seen) {
    auto at = find_among_earlier(name, seen.file->file);
    if (at == nowhere) {
      at = machines.size();
      if (at == max_hosts) {
        throw config_error{fmt::format("{}: there are more than the limit of {} hosts",
                                       seen.file->file, max_hosts)};
      }
      machines.emplace_back().whole.name = name;
    }
    by_name_.emplace(name, at);
    machines[at].add(seen);
  }

  std::unordered_map<std::string, std::size_t> by_name_;
  std::unordered_multimap<std::string, std::size_t> by_short_name_;
  std::size_t indexed_ = 0;
};

}  // namespace stint::detail::files

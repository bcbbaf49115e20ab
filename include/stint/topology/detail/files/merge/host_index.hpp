#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <unordered_map>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/files/merge/merged_host.hpp>
#include <stint/topology/detail/files/merge/switch_levels.hpp>
#include <stint/topology/hostlist.hpp>

namespace stint::detail::files {

/// Matches the hosts of different files by name. Case does not count, and `n1` is `n1.example.com`.
class host_index {
 public:
  std::vector<merged_host> hosts;

  void add(const fragment& file) {
    index_short_names();
    if (hosts.empty()) hosts.reserve(file.content.hosts.size());
    for (const auto& owner : file.owners) add(owner, {&file, 0, file.owners.size() > 1});
    for (std::size_t i = 0; file.owners.empty() && i < file.content.hosts.size(); ++i) {
      add(file.content.hosts[i].name, {&file, i});
    }
  }

  /// The index of a host, or `no_index`.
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
    for (; indexed_ < hosts.size(); ++indexed_) {
      by_short_name_.emplace(short_form(hosts[indexed_].whole.name), indexed_);
    }
  }

  std::size_t find_among_earlier(const std::string& name, const std::string& file) const {
    if (const auto exact = by_name_.find(name); exact != by_name_.end()) return exact->second;
    auto found = no_index;
    for (auto [each, end] = by_short_name_.equal_range(short_form(name)); each != end; ++each) {
      const auto& other = hosts[each->second];
      const auto& full = full_name_of(other);
      if (contains(name, ".") && contains(full, ".") && lowered(name) != lowered(full)) continue;
      if (found != no_index) {
        throw config_error{fmt::format(
            "{} in {} may be {} or {} in {}; name it in full, or give the file as HOST=FILE", name,
            file, hosts[found].whole.name, other.whole.name, other.records[0].file->file)};
      }
      found = each->second;
    }
    return found;
  }

  static const std::string& full_name_of(const merged_host& host) {
    for (const auto& each : host.records) {
      if (each.file->owners.empty() && contains(each.host().name, ".")) return each.host().name;
    }
    return host.whole.name;
  }

  void add(const std::string& name, const host_record& record) {
    auto at = find_among_earlier(name, record.file->file);
    if (at == no_index) {
      at = hosts.size();
      if (at == max_hosts) {
        throw config_error{fmt::format("{}: there are more than the limit of {} hosts",
                                       record.file->file, max_hosts)};
      }
      hosts.emplace_back().whole.name = name;
    }
    by_name_.emplace(name, at);
    hosts[at].add(record);
  }

  std::unordered_map<std::string, std::size_t> by_name_;
  std::unordered_multimap<std::string, std::size_t> by_short_name_;
  std::size_t indexed_ = 0;
};

}  // namespace stint::detail::files

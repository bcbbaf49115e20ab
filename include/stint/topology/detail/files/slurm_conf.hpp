#pragma once

#include <fmt/core.h>

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/topology/detail/files/fragment.hpp>
#include <stint/topology/detail/files/source.hpp>
#include <stint/topology/hostlist.hpp>

namespace stint::detail::files {

inline constexpr std::size_t max_names_in_a_file = 4'000'000;

/// Builds a fragment from Slurm's switches and blocks, for the readers of both of its syntaxes.
class slurm_topology {
 public:
  explicit slurm_topology(const source& in) : in_{&in}, result_{in.name(), origin::slurm} {}

  std::vector<std::string> expand(std::size_t line, std::string_view list) {
    std::vector<std::string> names;
    try {
      if (list != "(null)") names = topology::expand_hostlist(list);
    } catch (const config_error& problem) {
      in_->fail(line, problem.what());
    }
    expanded_ += names.size();
    if (expanded_ > max_names_in_a_file) {
      in_->fail(line, fmt::format("the hostlists so far have more than the limit of {} names",
                                  max_names_in_a_file));
    }
    return names;
  }

  void add_switch(std::size_t line, const std::string& name, std::vector<std::string> children,
                  const std::vector<std::string>& hosts) {
    define(line, "switch", name, switch_lines_);
    sort_unique(children);
    result_.content.switches.push_back({name, std::move(children)});
    for (const auto& host : hosts) result_.leaves[add_host(line, host)].push_back(name);
  }

  void add_block(std::size_t line, const std::string& name, const std::vector<std::string>& hosts) {
    define(line, "block", name, block_lines_);
    for (const auto& host : hosts) {
      auto& domain = result_.content.hosts[add_host(line, host)].where.nvlink_domain;
      if (!domain.empty() && domain != name) {
        in_->fail(line, fmt::format("{} is in block {}, and in block {} on line {}", host, name,
                                    domain, block_lines_.at(domain)));
      }
      domain = name;
    }
  }

  void add_block_size(std::size_t line, std::string_view text) {
    const auto size = integer_in<int>(trimmed(text));
    if (size.value_or(0) < 1) in_->fail(line, quote(text) + " is not a size of a block");
    result_.content.block_sizes.push_back(*size);
  }

  std::size_t add_host(std::size_t line, const std::string& name) {
    const auto [entry, is_new] = host_index_.try_emplace(name, host_index_.size());
    if (!is_new) return entry->second;
    if (host_index_.size() > max_hosts) {
      in_->fail(line, fmt::format("there are more than the limit of {} hosts", max_hosts));
    }
    result_.content.hosts.push_back({name});
    result_.leaves.emplace_back();
    return entry->second;
  }

  fragment finish() && {
    for (const auto& each : result_.content.switches) {
      for (const auto& child : each.neighbours) {
        if (switch_lines_.contains(child)) continue;
        in_->fail(switch_lines_.at(each.name),
                  fmt::format("switch {} lists switch {}, which is not defined", each.name, child));
      }
    }
    for (auto& each : result_.leaves) sort_unique(each);
    return std::move(result_);
  }

 private:
  using numbers_by_name = std::unordered_map<std::string, std::size_t>;

  void define(std::size_t line, const char* what, const std::string& name, numbers_by_name& lines) {
    if (name.empty() || name.size() > max_name_length) {
      in_->fail(line, fmt::format("a {} needs a name, of at most 255 bytes", what));
    }
    if (name.find_first_of(" \t=") != npos) {
      in_->fail(line, fmt::format("{} is not a name for a {}; quote each value on its own",
                                  quote(name), what));
    }
    if (const auto [first, is_new] = lines.try_emplace(name, line); !is_new) {
      in_->fail(line,
                fmt::format("{} {} is already defined on line {}", what, name, first->second));
    }
  }

  const source* in_;
  fragment result_;
  numbers_by_name host_index_, switch_lines_, block_lines_;
  std::size_t expanded_ = 0;
};

/// Takes `Key=value`. The value may be quoted, and may have blanks after a comma or in a bracket.
inline std::pair<std::string, std::string_view> take_setting(const source& in, std::size_t line,
                                                             std::string_view& text) {
  const auto whole = text;
  const auto key = trimmed(take_until(text, '='));
  if (!contains(whole, "=") || key.empty() || !std::ranges::all_of(key, is_alphanumeric)) {
    in.fail(line,
            fmt::format("expected Key=value, such as Nodes=n[1-4], but found {}", quote(whole)));
  }
  auto ahead = text;
  if (contains(take_word(ahead), "=") && is_blank(text.front())) return {lowered(key), {}};
  text = trimmed(text);
  if (text.starts_with('"')) {
    text.remove_prefix(1);
    if (!contains(text, "\"")) in.fail(line, "a quotation mark is not closed");
    return {lowered(key), take_until(text, '"')};
  }
  std::size_t end = 0;
  bool in_bracket = false;
  for (char last = 0; end < text.size(); ++end) {
    const char c = text[end];
    if (is_blank(c) && !in_bracket && last != ',') break;
    if (c == '=') in.fail(line, fmt::format("the value of {} runs into the next key", key));
    in_bracket = c == '[' || (in_bracket && c != ']');
    if (!is_blank(c)) last = c;
  }
  const auto value = text.substr(0, end);
  text.remove_prefix(end);
  return {lowered(key), value};
}

inline void read_slurm_record(const source& in, std::size_t line, std::string_view text,
                              slurm_topology& into) {
  static constexpr std::array<std::string_view, 10> keys{
      "switchname", "switches",   "nodes",     "linkspeed",  "level",
      "blockname",  "blocksizes", "blocksize", "blockindex", "aggregatedblock"};
  // Rings and tori say nothing of switches or NVLink, so only their hosts count.
  const auto start = lowered(trimmed(text).substr(0, 9));
  const bool is_modelled = !start.starts_with("ringname") && start != "torusname";
  std::map<std::string, std::string_view> settings;
  while (!(text = trimmed(text)).empty()) {
    auto [key, value] = take_setting(in, line, text);
    if (is_modelled && std::ranges::find(keys, key) == keys.end()) {
      in.fail(line, quote(key) + " is not a key of topology.conf or of scontrol show topology");
    }
    if (!settings.emplace(key, value).second) in.fail(line, quote(key) + " is given twice");
  }
  const bool is_switch = settings.contains("switchname");
  const bool is_block = settings.contains("blockname");
  if (is_switch && is_block) in.fail(line, "a line defines a switch or a block, not both");
  if (!is_modelled) {
    if (settings["nodes"].empty()) in.fail(line, "a ring or a torus needs Nodes");
    for (const auto& host : into.expand(line, settings["nodes"])) into.add_host(line, host);
  } else if (is_switch) {
    // scontrol repeats the hosts at every level.
    const bool repeats_hosts =
        settings.contains("level") && settings["level"] != "0" && !settings["switches"].empty();
    into.add_switch(line, std::string{settings["switchname"]},
                    into.expand(line, settings["switches"]),
                    into.expand(line, repeats_hosts ? "" : settings["nodes"]));
  } else if (is_block) {
    into.add_block(line, std::string{settings["blockname"]}, into.expand(line, settings["nodes"]));
  } else if (!settings.contains("aggregatedblock") &&
             settings.size() > settings.count("blocksizes")) {
    in.fail(line, "the line has no SwitchName or BlockName; to continue a line, end it with \\");
  }
  for (auto sizes = settings["blocksizes"]; !sizes.empty();) {
    into.add_block_size(line, take_until(sizes, ','));
  }
}

/// Reads `topology.conf`, or what `scontrol show topology` prints.
inline fragment read_slurm_conf(const source& in) {
  slurm_topology topology{in};
  std::string record;
  std::size_t first_line = 1;
  std::size_t line = 0;
  for (auto rest = in.text(); !rest.empty();) {
    auto text = take_until(rest, '\n');
    ++line;
    text = is_prompt(text) ? "" : text.substr(0, text.find('#'));
    text = text.substr(0, text.find_last_not_of(" \t") + 1);
    const bool continues = text.ends_with('\\');
    record += text.substr(0, text.size() - (continues ? 1 : 0));
    if (continues && !rest.empty()) continue;
    read_slurm_record(in, first_line, record, topology);
    record.clear();
    first_line = line + 1;
  }
  return std::move(topology).finish();
}

}  // namespace stint::detail::files

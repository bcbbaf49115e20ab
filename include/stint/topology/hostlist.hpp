#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>

namespace stint::detail {

inline constexpr std::size_t max_hosts = 250'000;
inline constexpr std::size_t max_name_length = 255;

}  // namespace stint::detail

namespace stint::detail::hostlist {

inline constexpr std::string_view digits = "0123456789";
inline constexpr std::string_view separators = ", \t\r\n";
inline constexpr std::size_t max_digits = 18;

inline std::string padded(std::uint64_t number, std::size_t width) {
  auto text = std::to_string(number);
  if (text.size() < width) text.insert(0, width - text.size(), '0');
  return text;
}

inline std::uint64_t value_of(std::string_view number) {
  std::uint64_t value = 0;
  std::from_chars(number.data(), number.data() + number.size(), value);
  return value;
}

class expansion {
 public:
  explicit expansion(std::string_view list) : list_{list} {}

  std::vector<std::string> names() && {
    for (auto rest = list_; !rest.empty();) {
      if (separators.find(rest.front()) == std::string_view::npos) {
        take_pattern(rest);
      } else {
        rest.remove_prefix(1);
      }
    }
    return std::move(names_);
  }

 private:
  struct range {
    std::uint64_t first, last;
    std::size_t width;
  };
  /// Text, and then the bracket that follows it, if any.
  struct part {
    std::string_view text;
    std::vector<range> ranges;
  };

  [[noreturn]] void refuse(const std::string& cause) const {
    std::string message = "the hostlist '";
    message.append(list_.substr(0, 60)).append(list_.size() > 60 ? "...' " : "' ");
    throw config_error{message + cause};
  }

  void limit(std::uint64_t count) const {
    if (count <= max_hosts - names_.size()) return;
    refuse(std::to_string(max_hosts).insert(0, "has more than the limit of ") + " names");
  }

  std::string_view number_in(std::string_view text) const {
    text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
    text = text.substr(0, text.find_last_not_of(' ') + 1);
    if (text.empty() || text.size() > max_digits ||
        text.find_first_not_of(digits) != std::string_view::npos) {
      refuse(std::string{"has '"}.append(text.substr(0, 30)) +
             "' where a number of at most 18 digits belongs; a bracket reads like [1,3-5]");
    }
    return text;
  }

  std::vector<range> ranges_in(std::string_view bracket) const {
    std::vector<range> ranges;
    for (std::size_t at = 0; at <= bracket.size();) {
      const auto item = bracket.substr(at, bracket.find(',', at) - at);
      const auto dash = item.find('-');
      const auto first = number_in(item.substr(0, dash));
      const auto last = dash == std::string_view::npos ? first : number_in(item.substr(dash + 1));
      if (value_of(last) < value_of(first)) {
        refuse(std::string{"has the range "}.append(item) + ", which runs backwards");
      }
      ranges.push_back({value_of(first), value_of(last), first.size()});
      at += item.size() + 1;
    }
    return ranges;
  }

  /// Counts before it expands, so that a list over the limit costs nothing.
  void take_pattern(std::string_view& rest) {
    std::vector<part> parts;
    std::uint64_t count = 1;
    std::size_t longest = 0;
    for (bool more = true; more;) {
      const auto text = rest.substr(0, rest.find_first_of("[], \t\r\n"));
      rest.remove_prefix(text.size());
      auto& next = parts.emplace_back(part{text, {}});
      if (rest.starts_with(']')) refuse("has a ] without a [");
      more = rest.starts_with('[');
      std::uint64_t numbers = more ? 0 : 1;
      std::size_t widest = 0;
      if (more) {
        const auto close = rest.find(']');
        if (close == std::string_view::npos) refuse("has a [ without a ]");
        next.ranges = ranges_in(rest.substr(1, close - 1));
        rest.remove_prefix(close + 1);
      }
      for (const auto& each : next.ranges) {
        limit(numbers += each.last - each.first + 1);
        widest = std::max(widest, padded(each.last, each.width).size());
      }
      limit(count *= numbers);
      longest += text.size() + widest;
      if (longest > max_name_length) refuse("has a name over the limit of 255 bytes");
    }
    spell(parts, 0, "");
  }

  void spell(const std::vector<part>& parts, std::size_t at, std::string name) {
    name += parts[at].text;
    for (const auto& [first, last, width] : parts[at].ranges) {
      for (auto n = first; n <= last; ++n) spell(parts, at + 1, name + padded(n, width));
    }
    if (parts[at].ranges.empty()) names_.push_back(std::move(name));
  }

  std::string_view list_;
  std::vector<std::string> names_;
};

/// Such as `[1-3,07]`, or a single number as it is.
inline std::string bracket_of(std::vector<std::string> numbers) {
  std::ranges::sort(numbers, [](const std::string& a, const std::string& b) {
    return a.size() != b.size() ? a.size() < b.size() : a < b;
  });
  numbers.erase(std::ranges::unique(numbers).begin(), numbers.end());
  if (numbers.size() == 1) return numbers.front();
  std::string text;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() &&
           numbers[last + 1] == padded(value_of(numbers[last]) + 1, numbers[first].size())) {
      ++last;
    }
    text.append(first == 0 ? "[" : ",").append(numbers[first]);
    if (last > first) text.append("-").append(numbers[last]);
  }
  return text + "]";
}

}  // namespace stint::detail::hostlist

namespace stint::topology {

/// The names of a Slurm hostlist such as `login,rack[1-4]-n[01-09,18]-ib`, in its order. Throws
/// `config_error` for bad syntax, or for more than 250,000 names.
inline std::vector<std::string> expand_hostlist(std::string_view list) {
  return detail::hostlist::expansion{list}.names();
}

/// A short hostlist of the same set of names. Their order is not kept.
inline std::string compress_hostlist(const std::vector<std::string>& names) {
  using namespace detail::hostlist;
  // Each round folds the last number of a pattern's start into its finished end.
  using pattern = std::pair<std::string, std::string>;
  std::vector<pattern> open;
  open.reserve(names.size());
  for (const auto& name : names) open.emplace_back(name, "");
  std::vector<std::string> finished;
  while (!open.empty()) {
    std::map<pattern, std::vector<std::string>> alike;
    for (const auto& [start, end] : open) {
      const auto after = start.find_last_of(digits) + 1;
      if (after == 0) {
        finished.push_back(start + end);
        continue;
      }
      const auto length =
          std::min(after - (start.find_last_not_of(digits, after - 1) + 1), max_digits);
      alike[{start.substr(0, after - length), start.substr(after) + end}].push_back(
          start.substr(after - length, length));
    }
    open.clear();
    for (auto& [around, numbers] : alike) {
      open.emplace_back(around.first, bracket_of(std::move(numbers)) + around.second);
    }
  }
  std::ranges::sort(finished);
  finished.erase(std::ranges::unique(finished).begin(), finished.end());
  std::string list;
  for (const auto& each : finished) list.append(list.empty() ? "" : ",").append(each);
  return list;
}

}  // namespace stint::topology

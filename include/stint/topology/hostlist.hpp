#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/core/detail/text.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

inline constexpr std::size_t max_hosts = 250'000;
inline constexpr std::size_t max_name_length = 255;

}  // namespace stint::detail

namespace stint::detail::hostlist {

inline constexpr std::string_view digits = "0123456789";
inline constexpr std::size_t max_digits = 18;

inline std::string padded(std::uint64_t number, std::size_t width) {
  auto text = std::to_string(number);
  if (text.size() < width) text.insert(0, width - text.size(), '0');
  return text;
}

struct range {
  std::uint64_t first, last;
  std::size_t width;
};

/// Text, and then the bracket that follows it, if any.
struct part {
  std::string_view text;
  std::vector<range> ranges{};
};

inline std::string_view number_in(std::string_view text) {
  text = trimmed(text);
  if (!text.empty() && text.size() <= max_digits && std::ranges::all_of(text, is_digit))
    return text;
  throw config_error{std::string{"has '"}.append(text.substr(0, 30)) +
                     "' where a number of at most 18 digits belongs; a bracket reads like [1,3-5]"};
}

/// Takes a bracket, such as `[1,3-5]`.
inline std::vector<range> take_ranges(std::string_view& rest) {
  if (!contains(rest, "]")) throw config_error{"has a [ without a ]"};
  std::vector<range> ranges;
  for (const auto& item : separated_by(',', take_until(rest, ']').substr(1))) {
    std::string_view ends = item;
    const auto first = number_in(take_until(ends, '-'));
    const auto last = contains(item, "-") ? number_in(ends) : first;
    ranges.push_back({leading_integer<std::uint64_t>(first), leading_integer<std::uint64_t>(last),
                      first.size()});
    if (ranges.back().last >= ranges.back().first) continue;
    throw config_error{"has the range " + item + ", which runs backwards"};
  }
  return ranges;
}

/// Takes the parts of one pattern. It counts their names, so that a list over the limit costs
/// nothing to refuse.
inline std::vector<part> take_pattern(std::string_view& rest, std::size_t most_names) {
  const auto limit = [&](std::uint64_t count) {
    if (count <= most_names) return;
    throw config_error{std::to_string(max_hosts).insert(0, "has more than the limit of ") +
                       " names"};
  };
  std::vector<part> parts;
  std::uint64_t count = 1;
  for (std::size_t longest = 0; parts.empty() || !parts.back().ranges.empty();) {
    auto& [text, ranges] =
        parts.emplace_back(part{rest.substr(0, rest.find_first_of("[], \t\r\n"))});
    rest.remove_prefix(text.size());
    if (rest.starts_with(']')) throw config_error{"has a ] without a ["};
    if (rest.starts_with('[')) ranges = take_ranges(rest);
    std::uint64_t numbers = ranges.empty() ? 1 : 0;
    std::size_t widest = 0;
    for (const auto& each : ranges) {
      limit(numbers += each.last - each.first + 1);
      widest = std::max(widest, padded(each.last, each.width).size());
    }
    limit(count *= numbers);
    longest += text.size() + widest;
    if (longest > max_name_length) throw config_error{"has a name over the limit of 255 bytes"};
  }
  return parts;
}

inline void spell(std::span<const part> parts, std::string name, std::vector<std::string>& names) {
  name += parts[0].text;
  for (const auto& [first, last, width] : parts[0].ranges) {
    for (auto n = first; n <= last; ++n) spell(parts.subspan(1), name + padded(n, width), names);
  }
  if (parts[0].ranges.empty()) names.push_back(std::move(name));
}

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
           numbers[last + 1] ==
               padded(leading_integer<std::uint64_t>(numbers[last]) + 1, numbers[first].size())) {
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
inline std::vector<std::string> expand_hostlist(std::string_view list) try {
  using namespace detail::hostlist;
  std::vector<std::string> names;
  for (auto rest = list; !rest.empty();) {
    if (rest.front() == ',' || detail::is_blank(rest.front())) {
      rest.remove_prefix(1);
    } else {
      spell(take_pattern(rest, detail::max_hosts - names.size()), "", names);
    }
  }
  return names;
} catch (const config_error& problem) {
  throw config_error{"the hostlist " + detail::quote(list) + " " + problem.what()};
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
  detail::sort_unique(finished);
  return detail::joined_by(",", finished);
}

}  // namespace stint::topology

#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Small operations on ASCII text, free of the locale.
namespace stint::detail {

inline constexpr auto npos = std::string_view::npos;

constexpr bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; }
constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr char lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c + 32) : c; }
constexpr bool is_alphanumeric(char c) {
  return is_digit(c) || (lower(c) >= 'a' && lower(c) <= 'z');
}

inline std::string lowered(std::string_view text) {
  std::string result{text};
  for (auto& c : result) c = lower(c);
  return result;
}

/// The letters and digits alone, in lower case, so that `cliqueId` equals `clique_id`.
inline std::string normalised(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (is_alphanumeric(c)) result += lower(c);
  }
  return result;
}

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != npos;
}

/// Whether the text is printable and has no spaces, and so is safe in an HTTP header.
inline bool is_one_word(std::string_view text) {
  return std::ranges::all_of(text, [](char each) { return each > ' ' && each <= '~'; });
}

inline std::string_view trimmed(std::string_view text) {
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

/// Removes all up to and including the first `end`, and gives what came before it.
inline std::string_view take_until(std::string_view& text, char end) {
  const auto taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

inline std::string_view take_word(std::string_view& text) {
  text = trimmed(text);
  const auto length = std::ranges::find_if(text, is_blank) - text.begin();
  const auto word = text.substr(0, static_cast<std::size_t>(length));
  text = trimmed(text.substr(word.size()));
  return word;
}

/// Splits text at a separator, and trims the blanks around each item. Empty items are kept.
inline std::vector<std::string> separated_by(char separator, std::string_view text) {
  std::vector<std::string> items;
  for (auto left = std::ranges::count(text, separator); left >= 0; --left) {
    items.emplace_back(trimmed(take_until(text, separator)));
  }
  return items;
}

inline std::string joined_by(std::string_view separator, const std::vector<std::string>& items) {
  std::string text;
  for (const auto& each : items) text.append(&each == items.data() ? "" : separator).append(each);
  return text;
}

/// The number that `text` starts with, or 0.
template <class Integer>
Integer leading_integer(std::string_view text, int base = 10) {
  Integer value{};
  std::from_chars(text.data(), text.data() + text.size(), value, base);
  return value;
}

/// Nothing unless the whole of `text` is a number that fits.
template <class Integer>
std::optional<Integer> integer_in(std::string_view text, int base = 10) {
  if (base == 16 && (text.starts_with("0x") || text.starts_with("0X"))) text.remove_prefix(2);
  Integer value{};
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (problem != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

/// Quoted for a message: short, and without control characters.
inline std::string quote(std::string_view text) {
  std::string result = "'";
  for (const char c : text.substr(0, 60)) result += c >= ' ' && c <= '~' ? c : '?';
  return result + (text.size() > 60 ? "...'" : "'");
}

template <class T>
void sort_unique(std::vector<T>& values) {
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

}  // namespace stint::detail

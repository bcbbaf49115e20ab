#pragma once

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>
#include <vector>

#include <stint/checkpoint/detail/format/names.hpp>

// Pins keep a checkpoint from retention while another program reads it. The reader and retention
// each create a marker file and then look for the other's, so at least one of them gives way.
// Markers are empty and only listed, so they need no encryption key.
namespace stint::detail {

inline constexpr std::string_view pin_prefix = "pin.";
inline constexpr const char* deletion_marker = "leaving";

inline std::string pin_key(const std::string& folder, const std::string& label) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_';
  };
  if (label.empty() || label.size() > 64 || !std::ranges::all_of(label, is_plain)) {
    throw config_error{"the label '" + label + "' is not 1 to 64 letters, digits, - and _"};
  }
  return key_below(folder, std::string{pin_prefix} + label);
}

inline std::vector<std::string> pins_on(const any_store& run, const std::string& folder) {
  std::vector<std::string> labels;
  for (const auto& name : run.list(folder)) {
    if (name.starts_with(pin_prefix)) labels.push_back(name.substr(pin_prefix.size()));
  }
  return labels;
}

/// Pins a checkpoint. False if it has been deleted, or is being deleted.
inline bool try_to_pin(const any_store& run, const std::string& folder, const std::string& label) {
  const auto key = pin_key(folder, label);
  const auto is_pinnable = [&] {
    const auto names = run.list(folder);
    return std::ranges::count(names, deletion_marker) == 0 &&
           std::ranges::count(names, manifest_key("")) > 0;
  };
  if (!is_pinnable()) return false;
  const bool is_new = run.create(key, {});
  if (is_pinnable()) return true;
  if (is_new) run.remove(key);
  return false;
}

/// Marks a complete checkpoint for deletion, so that it cannot be pinned. False if it is pinned.
inline bool try_mark_for_deletion(const any_store& run, const std::string& folder) {
  if (!pins_on(run, folder).empty()) return false;
  try {
    run.create(key_below(folder, deletion_marker), {});
  } catch (const error&) {  // NOLINT(bugprone-empty-catch): a full disk must still be emptied.
  }
  if (pins_on(run, folder).empty()) return true;
  run.remove(key_below(folder, deletion_marker));
  return false;
}

}  // namespace stint::detail

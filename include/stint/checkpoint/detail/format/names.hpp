#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/checkpoint/info.hpp>
#include <stint/core/error.hpp>
#include <stint/core/version.hpp>
#include <stint/store/store.hpp>

// The keys of checkpoints in a run's store, and how to list them.
namespace stint::detail {

inline constexpr const char* checkpoints_folder = "checkpoints";

/// The name of a checkpoint's folder. Names sort as versions do.
inline std::string checkpoint_name(version at) {
  return fmt::format("gen-{:08}-step-{:012}", at.generation, at.step);
}

inline std::string checkpoint_key(version at) {
  return fmt::format("{}/{}", checkpoints_folder, checkpoint_name(at));
}

inline checkpoint_info info_of(const any_store& run, version at) {
  return {at, run.locate(checkpoint_key(at)), checkpoint_key(at)};
}

inline std::string key_below(const std::string& folder, const std::string& name) {
  return folder.empty() ? name : folder + "/" + name;
}

/// Refuses a file name from a manifest or an index unless it names a file in the same folder.
inline void require_plain_name(const std::string& name) {
  const auto is_special = [](unsigned char c) { return c < ' ' || c == '/' || c == '\\'; };
  if (name.empty() || name.starts_with('.') || std::ranges::any_of(name, is_special)) {
    throw damage_error{"it names a file outside its folder"};
  }
}

inline void refuse_ciphertext(const std::string& text, const std::string& path) {
  if (!text.starts_with("stintenc")) return;
  throw config_error{path + " is encrypted; give its key with --key-file or --key-command"};
}

inline std::string manifest_key(const std::string& folder) {
  return key_below(folder, "manifest.json");
}

inline std::string late_changes_key(const std::string& folder) {
  return key_below(folder, "late-changes.txt");
}

inline void create_new(const any_store& run, const std::string& key,
                       std::span<const std::byte> bytes, const arrival& await = {}) {
  if (await ? run.create_streaming(key, bytes, await) : run.create(key, bytes)) return;
  throw storage_error{run.locate(key) + " exists already, and is never overwritten"};
}

inline std::optional<version> version_named(const std::string& name) {
  if (name.size() != checkpoint_name({}).size()) return std::nullopt;
  version at;
  const char* end = name.data() + name.size();
  std::from_chars(&name[name.find('-') + 1], end, at.generation);
  std::from_chars(&name[name.rfind('-') + 1], end, at.step);
  return checkpoint_name(at) == name ? std::optional{at} : std::nullopt;
}

/// Every checkpoint that was begun, oldest first. Folders with other names are not ours.
inline std::vector<version> begun_checkpoints(const any_store& run) {
  std::vector<version> all;
  for (const auto& name : run.list(checkpoints_folder)) {
    if (const auto at = version_named(name)) all.push_back(*at);
  }
  return all;
}

/// How many small requests to have under way, of that many. A few are not worth a thread.
inline std::size_t requests_for(std::size_t total) {
  return std::clamp<std::size_t>(total / 4, 1, 128);
}

inline bool is_complete(const any_store& run, version at) {
  return run.size(manifest_key(checkpoint_key(at))).has_value();
}

}  // namespace stint::detail

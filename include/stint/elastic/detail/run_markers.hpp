#pragma once

#include <fmt/core.h>

#include <cctype>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/names.hpp>
#include <stint/store/store.hpp>

namespace stint::detail {

/// Facts that outlast a job's processes, such as a quarantine or a rollback, as small objects in
/// the rendezvous. A marker's name says most of it, so one listing tells a generation all of them.
/// A kind that piles up and is only looked up by name has a folder, `KIND/NAME`, of which the
/// listing shows just `KIND`. Every call may block, and throw `storage_error`.
class run_markers {
 public:
  explicit run_markers(any_store rendezvous) : store_{std::move(rendezvous)} {}

  std::vector<std::string> all() const { return store_.list(folder); }

  /// What follows `prefix` in each name that has it.
  static std::vector<std::string> with_prefix(const std::vector<std::string>& names,
                                              const std::string& prefix) {
    std::vector<std::string> rests;
    for (const auto& each : names) {
      if (each.starts_with(prefix)) rests.push_back(each.substr(prefix.size()));
    }
    return rests;
  }

  /// False if it was there already.
  bool add(const std::string& name, const std::string& text = {}) const {
    return store_.create(key_of(name), bytes_of(text));
  }

  bool has(const std::string& name) const { return store_.size(key_of(name)).has_value(); }
  auto read(const std::string& name) const { return read_text(store_, key_of(name)); }
  void remove(const std::string& name) const { store_.remove(key_of(name)); }
  std::string locate(const std::string& name) const { return store_.locate(key_of(name)); }

  /// Any text, as part of an object's name.
  static std::string escaped(const std::string& text) {
    std::string name;
    for (const char c : text) {
      const auto code = static_cast<unsigned char>(c);
      const bool is_plain = std::isalnum(code) != 0 || c == '-' || c == '.' || c == '_';
      name += is_plain ? std::string{c} : fmt::format("={:02x}", code);
    }
    return name;
  }

 private:
  static constexpr const char* folder = "orders";

  static std::string key_of(const std::string& name) { return key_below(folder, name); }

  any_store store_;
};

}  // namespace stint::detail

#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/sharding/shard_map.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

/// Joins the first few items for a message, and counts the rest.
inline std::string list_some(const std::vector<std::string>& items, std::size_t shown,
                             const char* quote = "") {
  std::string text;
  for (std::size_t i = 0; i < std::min(shown, items.size()); ++i) {
    text.append(i > 0 ? ", " : "").append(quote).append(items[i]).append(quote);
  }
  if (items.size() > shown) text += " and " + std::to_string(items.size() - shown) + " more";
  return text;
}

inline std::string name_some(const std::vector<std::string>& names, std::size_t shown = 4) {
  return list_some(names, shown, "'");
}

/// A tensor's dtype and global shape as safetensors gives them, since files may have types that
/// `dtype` lacks.
struct tensor_form {
  std::string type{};
  dims shape{};

  /// Of a piece or a group.
  static tensor_form of(const auto& part) {
    return {std::string{name_of(part.type)}, in_values(part.shape, part.type)};
  }
  std::string text() const { return fmt::format("{} {}", type, to_text(shape)); }
  bool operator==(const tensor_form&) const = default;
};

using tensor_forms = std::map<std::string, tensor_form>;

inline tensor_forms forms_of(const std::vector<block>& blocks) {
  tensor_forms forms;
  for (const auto& each : blocks) forms.emplace(each.name, tensor_form::of(each));
  return forms;
}

inline tensor_forms forms_of(const shard_map& stored) {
  tensor_forms forms;
  for (const auto& [id, group] : stored.groups) {
    for (const auto& name : group.names()) forms.emplace(name, tensor_form::of(group));
  }
  return forms;
}

/// How stored tensors differ from those that a state wants. A loader takes the differences that it
/// allows off the lists, and then calls `refuse`.
struct mismatch {
  mismatch(const tensor_forms& wanted, const tensor_forms& stored) {
    for (const auto& [name, form] : wanted) {
      const auto found = stored.find(name);
      if (found == stored.end()) {
        missing.push_back(name);
      } else if (found->second != form) {
        misshapen.push_back(name);
        details_[name] =
            fmt::format("'{}' is {} here but {}", name, form.text(), found->second.text());
      }
    }
    for (const auto& [name, form] : stored) {
      if (!wanted.contains(name)) extra.push_back(name);
    }
  }

  /// Throws `config_error` for whatever has not been taken off the lists.
  void refuse(const std::string& origin) const {
    std::string text;
    const auto add = [&](const std::string& part) {
      text.append(text.empty() ? "" : "; ").append(part);
    };
    auto details = misshapen;
    for (auto& name : details) name = details_.at(name);
    if (!details.empty()) add(fmt::format("{} in {}", list_some(details, shown), origin));
    if (!missing.empty()) add(fmt::format("{} lacks {}", origin, name_some(missing, shown)));
    if (!extra.empty()) {
      add(fmt::format("{} has {}, which this state lacks", origin, name_some(extra, shown)));
    }
    if (!text.empty()) throw config_error{text};
  }

  std::vector<std::string> missing;
  std::vector<std::string> extra;
  std::vector<std::string> misshapen;

 private:
  static constexpr std::size_t shown = 20;

  std::map<std::string, std::string> details_;  ///< For each tensor that was misshapen.
};

}  // namespace stint::detail

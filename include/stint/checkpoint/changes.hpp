#pragma once

#include <map>
#include <string>
#include <vector>

namespace stint {

/// How a job may differ, on purpose, from the checkpoint that it resumes. What does differ is
/// logged as an `upgrade` event. Patterns may have `*` and `?`.
struct allowed_changes {
  /// Patterns for entries of the fingerprint and of the data's order, such as `data.cursor.seed`.
  std::vector<std::string> fingerprint{};
  /// Patterns for tensors that the checkpoint lacks. They get their initial values.
  std::vector<std::string> new_tensors{};
  /// Patterns for stored tensors that the state lacks. One that is in both lists may change shape.
  std::vector<std::string> dropped_tensors{};
  /// Parts of stored names, and what they have become.
  std::map<std::string, std::string> renamed{};
};

}  // namespace stint

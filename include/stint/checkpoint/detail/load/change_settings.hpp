#pragma once

#include <string>
#include <vector>

#include <stint/checkpoint/changes.hpp>
#include <stint/core/detail/option_reader.hpp>

namespace stint::detail {

/// How the variables let a job differ from the checkpoint that it resumes.
inline allowed_changes read_allowed_changes(const environment& variables) {
  const option_reader read{variables};
  allowed_changes allowed;
  read("ALLOW_CHANGE", allowed.fingerprint);
  read("ALLOW_NEW", allowed.new_tensors);
  read("ALLOW_DROPPED", allowed.dropped_tensors);
  std::vector<std::string> renames;
  read("RENAME", renames);
  for (const auto& each : renames) {
    const auto equals = each.find('=');
    require_option(equals != 0 && equals != std::string::npos,
                   "the rename '" + each + "' does not read OLD=NEW");
    allowed.renamed[each.substr(0, equals)] = each.substr(equals + 1);
  }
  return allowed;
}

}  // namespace stint::detail

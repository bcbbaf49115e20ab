#pragma once

#include <initializer_list>
#include <string>

#include <stint/checkpoint/detail/stored_checkpoint.hpp>
#include <stint/core/fingerprint.hpp>
#include <stint/store/directory.hpp>

// Checks that refuse a run directory before the job has put anything in it.
namespace stint::detail {

inline any_store open_writable(const std::string& path,
                               std::initializer_list<const char*> folders) {
  const auto root = directory_store::writable(path);
  for (const char* folder : folders) directory_store::writable(root.locate(folder));
  return root;
}

/// Asks the newest manifest that can be read.
inline void require_own_checkpoints(const any_store& run, const fingerprint& mine) {
  for (auto begun = begun_checkpoints(run); !begun.empty(); begun.pop_back()) {
    try {
      const auto folder = checkpoint_key(begun.back());
      const auto theirs = read_manifest(run, folder).identity;
      if (theirs.empty() || theirs == mine) return;
      throw config_error{"checkpoint " + run.locate(folder) +
                         " belongs to another job: " + differences(theirs, mine)};
    } catch (const damage_error&) {  // NOLINT(bugprone-empty-catch): the restore reports it.
    }
  }
}

}  // namespace stint::detail

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <stint/checkpoint/info.hpp>
#include <stint/core/box.hpp>
#include <stint/core/config.hpp>
#include <stint/core/time.hpp>
#include <stint/store/store.hpp>

// Lists, pins, forks, verifies and exports a run's checkpoints. Other programs, such as an
// evaluation job, may call these: none joins a job or needs its secret. A `key` is that of a
// `checkpoint_info`. To verify or export, it may be empty for the store's root.
namespace stint {

/// A run's complete checkpoints, oldest first, without those that were rolled back.
STINT_INLINE std::vector<checkpoint_info> list_checkpoints(const any_store& run);

/// Blocks until a checkpoint is newer than `after`, and returns the newest; nothing at the timeout.
STINT_INLINE std::optional<checkpoint_info> await_checkpoint(const any_store& run, version after,
                                                             seconds timeout);

/// Keeps a checkpoint from retention until each of its labels is unpinned. False if it has gone or
/// is going.
[[nodiscard]] STINT_INLINE bool pin_checkpoint(const any_store& run, const std::string& key,
                                               const std::string& label = "default");

/// Removes a pin. False if the checkpoint had none with that label.
STINT_INLINE bool unpin_checkpoint(const any_store& run, const std::string& key,
                                   const std::string& label = "default");

STINT_INLINE std::vector<std::string> list_pins(const any_store& run, const std::string& key);

/// Copies a checkpoint into `out`, which must be empty, and checks the copy. A job there goes on
/// from it, and leaves out the samples that its run had, and `skip`.
STINT_INLINE checkpoint_info fork_checkpoint(const any_store& run, const std::string& key,
                                             const any_store& out, flat_range skip = {});

/// A generation number that no checkpoint of the run has, finished or not.
STINT_INLINE std::int64_t next_generation(const any_store& run);

/// Reads every byte of a checkpoint, and gives one message for each damaged file.
STINT_INLINE std::vector<std::string> verify_checkpoint(const any_store& run,
                                                        const std::string& key);

/// Writes whole tensors and an index in Hugging Face's layout into `out`, which must be empty. It
/// holds one file in memory at a time: `file_bytes`, or one tensor if that is larger.
STINT_INLINE void export_checkpoint(const any_store& run, const std::string& key,
                                    const any_store& out,
                                    std::size_t file_bytes = std::size_t{2} << 30U);

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/checkpoint/catalog.ipp>
#endif

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <stint/core/config.hpp>
#include <stint/core/version.hpp>
#include <stint/store/store.hpp>

namespace stint {

struct checkpoint_info {
  version at;
  std::string path;
};

/// A run's complete checkpoints, oldest first.
STINT_INLINE std::vector<checkpoint_info> list_checkpoints(const any_store& run);

/// A generation number that no checkpoint of the run has, finished or not.
STINT_INLINE std::int64_t next_generation(const any_store& run);

/// Reads every byte of the checkpoint at the root of `checkpoint`, and gives one message for each
/// damaged file.
STINT_INLINE std::vector<std::string> verify_checkpoint(const any_store& checkpoint);

/// Writes whole tensors and an index in Hugging Face's layout into `out`, which must be empty. It
/// holds one file in memory at a time: `file_bytes`, or one tensor if that is larger.
STINT_INLINE void export_checkpoint(const any_store& checkpoint, const any_store& out,
                                    std::size_t file_bytes = std::size_t{2} << 30U);

}  // namespace stint

#ifndef STINT_SEPARATE_COMPILATION
#include <stint/checkpoint/catalog.ipp>
#endif

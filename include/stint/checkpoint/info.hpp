#pragma once

#include <string>

#include <stint/core/version.hpp>

namespace stint {

/// Identifies a complete checkpoint, in the catalog and in `on_durable`.
struct checkpoint_info {
  version at;
  std::string path;  ///< A path or URL, for messages.
  std::string key;   ///< In the run's store, as `load_pretrained` and the catalog take it.
};

}  // namespace stint

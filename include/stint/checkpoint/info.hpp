#pragma once

#include <string>

#include <stint/core/version.hpp>

namespace stint {

struct checkpoint_info {
  version at;
  std::string path;  ///< For people.
  std::string key;   ///< In the run's store, as `load_pretrained` and the catalog take it.
};

}  // namespace stint

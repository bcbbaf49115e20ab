#include "nccl_parameters.hpp"

#include <nccl.h>

#include <cstdlib>
#include <fstream>
#include <mutex>

#include "script.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): NCCL does the same.
namespace doubles {

int nccl_version() { return number("NCCL_VERSION", NCCL_VERSION(2, 30, 7)); }

std::int64_t parameter(const std::string& name, std::int64_t otherwise) {
  static std::once_flag has_read_file;
  std::call_once(has_read_file, [] {
    const char* path = std::getenv("NCCL_CONF_FILE");
    std::ifstream file{path != nullptr ? path : ""};
    for (std::string key, value; std::getline(file, key, '=') && std::getline(file, value);) {
      ::setenv(key.c_str(), value.c_str(), 0);
    }
  });
  const char* value = std::getenv(("NCCL_" + name).c_str());
  return value != nullptr && *value != 0 ? std::strtoll(value, nullptr, 0) : otherwise;
}

}  // namespace doubles
// NOLINTEND(concurrency-mt-unsafe)

#pragma once

#include <cstdint>
#include <string>

// What configures NCCL: its version, and the variables that it reads.
namespace doubles {

int nccl_version();

/// The variable `NCCL_<name>`. As in NCCL, the first look copies the file `NCCL_CONF_FILE` into the
/// environment, and whatever follows a number is ignored.
std::int64_t parameter(const std::string& name, std::int64_t otherwise);

}  // namespace doubles

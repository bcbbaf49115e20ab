#pragma once

#include <dlfcn.h>
#include <nccl.h>

#include <string>

#include <stint/core/error.hpp>

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0), "stint needs NCCL 2.27 or later");

// Helpers for calling NCCL in its non-blocking mode, and for turning its errors into exceptions.
namespace stint::detail {

/// The calls that grow a communicator, or null before NCCL 2.29.2. The library that is loaded
/// decides, not the header: containers and Python wheels often bring another.
struct nccl_growth {
  explicit nccl_growth(int version) {
    if (version < NCCL_VERSION(2, 29, 2)) return;
    make_id = reinterpret_cast<decltype(make_id)>(::dlsym(RTLD_DEFAULT, "ncclCommGetUniqueId"));
    grow = reinterpret_cast<decltype(grow)>(::dlsym(RTLD_DEFAULT, "ncclCommGrow"));
  }

  ncclResult_t (*make_id)(ncclComm_t, ncclUniqueId*) = nullptr;
  ncclResult_t (*grow)(ncclComm_t, int size, const ncclUniqueId*, int rank, ncclComm_t*,
                       ncclConfig_t*) = nullptr;
};

inline ncclConfig_t non_blocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

inline bool is_underway(ncclResult_t status) {
  return status == ncclSuccess || status == ncclInProgress;
}

inline ncclResult_t state_of(ncclComm_t comm) {
  auto state = ncclSuccess;
  const auto status = comm != nullptr ? ncclCommGetAsyncError(comm, &state) : ncclSuccess;
  return status == ncclSuccess ? state : status;
}

inline void check_nccl(ncclResult_t status, const std::string& call) {
  if (is_underway(status)) return;
  auto problem = call + ": " + ncclGetErrorString(status);
  if (const std::string more = ncclGetLastError(nullptr); !more.empty()) problem += ": " + more;
  if (status == ncclInvalidArgument || status == ncclInvalidUsage) throw config_error{problem};
  throw regroup{problem};
}

}  // namespace stint::detail

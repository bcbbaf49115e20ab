#pragma once

#include <dlfcn.h>
#include <nccl.h>

#include <string>

#include <stint/core/environment.hpp>

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0), "stint needs NCCL 2.27 or later");

namespace stint::detail {

/// The calls that came after NCCL 2.27, or null. The library that is loaded decides, not the
/// header: containers and Python wheels often bring another.
struct nccl_library {
  ncclResult_t (*revoke)(ncclComm_t, int flags) = nullptr;
  ncclResult_t (*id_to_grow)(ncclComm_t, ncclUniqueId*) = nullptr;
  ncclResult_t (*grow)(ncclComm_t, int size, const ncclUniqueId*, int rank, ncclComm_t*,
                       ncclConfig_t*) = nullptr;
  /// Then aborting a split aborts its parent too.
  bool splits_share = false;

  static nccl_library loaded() {
    int version = 0;
    ncclGetVersion(&version);
    if (version < NCCL_VERSION(2, 27, 0)) {
      throw config_error{"stint needs NCCL 2.27 or later, but this process has loaded " +
                         std::to_string(version / 10000) + "." +
                         std::to_string(version / 100 % 100)};
    }
    const auto variables = environment::of_process();
    if (variables.text("NCCL_COMM_BLOCKING") == "1") {
      throw config_error{"unset NCCL_COMM_BLOCKING: a call that blocks cannot be aborted"};
    }
    nccl_library calls{.splits_share = variables.text("NCCL_COMM_SPLIT_SHARE_RESOURCES") == "1"};
    const auto find = [&]<class Call>(Call& call, const char* name, int since) {
      if (version >= since) call = reinterpret_cast<Call>(::dlsym(RTLD_DEFAULT, name));
    };
    // It exists from 2.28.7, but NVIDIA warns against restarting in process on 2.28.3 to 2.28.8.
    find(calls.revoke, "ncclCommRevoke", NCCL_VERSION(2, 28, 9));
    find(calls.id_to_grow, "ncclCommGetUniqueId", NCCL_VERSION(2, 29, 2));
    find(calls.grow, "ncclCommGrow", NCCL_VERSION(2, 29, 2));
    return calls;
  }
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

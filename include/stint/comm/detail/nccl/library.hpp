#pragma once

#include <dlfcn.h>
#include <nccl.h>
#include <string.h>  // NOLINT(modernize-deprecated-headers): for strcasestr.

#include <cstdint>
#include <string>
#include <utility>

#include <stint/core/error.hpp>
#include <stint/core/fingerprint.hpp>
#include <stint/topology/detail/binding/nccl_variables.hpp>

static_assert(NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0), "stint needs NCCL 2.27 or later");

// The NCCL library that the process has loaded: its version and variables, and its errors as
// exceptions.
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

/// The loaded NCCL's version and variables, read once, and what they mean for recovering from a
/// fault. The constructor refuses a configuration that stint cannot work with.
class nccl_settings {
 public:
  nccl_settings() {
    ncclGetVersion(&version_);
    if (version_ < NCCL_VERSION(2, 27, 0)) {
      throw config_error{"stint needs NCCL 2.27 or later, but this process has loaded " +
                         version_text()};
    }
    if (number("NCCL_COMM_BLOCKING") == 1) {
      throw config_error{
          "unset NCCL_COMM_BLOCKING, in the environment or in nccl.conf: a call that blocks cannot "
          "be aborted"};
    }
  }

  int version() const { return version_; }

  /// Whether splits share their parent's resources, so that aborting one aborts the parent too.
  bool splits_share() const { return number("NCCL_COMM_SPLIT_SHARE_RESOURCES") == 1; }

  /// NVIDIA's resiliency extension reports segmentation faults with these versions.
  bool crashes_at_abort() const {
    return version_ >= NCCL_VERSION(2, 28, 3) && version_ <= NCCL_VERSION(2, 28, 8);
  }

  /// Why an abort cannot be relied on to end a collective, or empty if it can.
  std::string abort_hazard() const {
    const auto library = "NCCL " + version_text();
    if (crashes_at_abort()) return library + " can crash when a communicator is aborted";
    if (number("NCCL_WIN_ENABLE") == 0) return {};
    if (symmetric_kernels_ignore_aborts() && number("NCCL_WIN_ENABLE")) {
      return "NCCL_WIN_ENABLE asks for symmetric kernels, which " + library + " cannot abort";
    }
    const auto policy = variables_.text("NCCL_CTA_POLICY").value_or("");
    const char* copy_engines = " asks for copy-engine collectives, which cannot be aborted";
    if (policy.starts_with('2') || ::strcasestr(policy.c_str(), "zero") != nullptr) {
      return std::string{"NCCL_CTA_POLICY"} + copy_engines;
    }
    if (number("NCCL_SYM_CE_THRESHOLD").value_or(INT64_MAX) < INT64_MAX) {
      return std::string{"NCCL_SYM_CE_THRESHOLD"} + copy_engines;
    }
    return {};
  }

  /// Sets the variables that stint relies on, unless the user has. `docs/gpu.md` has the reasons.
  void export_defaults(bool needs_aborts) {
    environment wanted{{"NCCL_RUNTIME_CONNECT", "0"}, {"NCCL_LAUNCH_RACE_FATAL", "0"}};
    // With an older driver a kernel would wait for the end of the one before, not for its start.
    if (int driver = 0; cudaDriverGetVersion(&driver) == cudaSuccess && driver >= 12030) {
      wanted.set("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
    }
    if (needs_aborts && abort_hazard().empty()) {
      symmetric_kernels_ignore_aborts()
          ? wanted.set("NCCL_WIN_ENABLE", "0")
          : wanted.set("NCCL_SYM_CE_THRESHOLD", std::to_string(INT64_MAX));
    }
    for (const auto& [name, value] : wanted.variables()) {
      if (variables_.variables().contains(name)) continue;
      variables_.set(name, value);
      export_variables({{name, value}});
    }
  }

  /// The settings that all ranks must share. Ranks that differ take different steps inside NCCL,
  /// and wait for each other with no rank to blame.
  fingerprint shared_by_ranks() const {
    fingerprint values{{"NCCL version", version_text()}};
    for (const auto& [name, nccls_default] : {std::pair{"NCCL_MNNVL_ENABLE", 2},
                                              {"NCCL_NVLS_ENABLE", 2},
                                              {"NCCL_RUNTIME_CONNECT", 1},
                                              {"NCCL_WIN_ENABLE", 1}}) {
      const auto value = number(name).value_or(nccls_default);
      if (value != nccls_default) values[name] = std::to_string(value);
    }
    return values;
  }

 private:
  std::optional<std::int64_t> number(const std::string& name) const {
    return nccl_number(variables_, name);
  }

  bool symmetric_kernels_ignore_aborts() const { return version_ < NCCL_VERSION(2, 29, 7); }

  std::string version_text() const {
    using std::to_string;
    return to_string(version_ / 10000) + "." + to_string(version_ / 100 % 100) + "." +
           to_string(version_ % 100);
  }

  int version_ = 0;
  environment variables_ = with_nccl_files(environment::of_process());
};

}  // namespace stint::detail

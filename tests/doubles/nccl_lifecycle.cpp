// Making, polling and ending NCCL communicators.
#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <mutex>
#include <span>

#include <stint/core/detail/random.hpp>

#include "communicator.hpp"
#include "memory.hpp"
#include "nccl_launch.hpp"
#include "nccl_parameters.hpp"
#include "script.hpp"

namespace doubles {
namespace {

std::atomic<bool> aborts_hang = false;

void require_version(int since, const char* call) {
  require(nccl_version() >= since, call, "this version of NCCL does not have it");
}

/// Like NCCL, it compares the two limits before it fills in their defaults.
void note_config(const ncclConfig_t& config) {
  constexpr int unset = NCCL_CONFIG_UNDEF_INT;
  constexpr int most_ctas = 64;
  require(config.minCTAs <= config.maxCTAs && (config.minCTAs == unset || config.minCTAs > 0) &&
              (config.maxCTAs == unset || config.maxCTAs > 0),
          "creating a communicator", "minCTAs or maxCTAs is invalid");
  const int most = config.maxCTAs == unset ? most_ctas : std::min(config.maxCTAs, most_ctas);
  note("config " + std::to_string(std::clamp(config.minCTAs, 1, most)) + " to " +
       std::to_string(most) + " CTAs" +
       (config.trafficClass == unset ? "" : ", class " + std::to_string(config.trafficClass)));
}

ncclComm_t new_comm(std::string name, int rank, int size, const ncclConfig_t* config) {
  require(rank >= 0 && rank < size, "creating a communicator", "the rank is out of range");
  if (config != nullptr) note_config(*config);
  static auto& all = *new std::list<ncclComm>;
  static std::mutex mutex;
  const std::scoped_lock lock{mutex};
  auto& made = all.emplace_back();
  made.name = std::move(name);
  made.rank = rank;
  made.size = size;
  made.blocking = parameter("COMM_BLOCKING", config == nullptr ? 1 : config->blocking) != 0;
  return &made;
}

void join_job(ncclComm& comm) {
  if (comm.job.joinable()) comm.job.join();
}

/// Runs `job` in the background if the communicator does not block.
ncclResult_t run_job(ncclComm& comm, const std::function<ncclResult_t()>& job) {
  if (comm.blocking) return job();
  comm.call_state = ncclInProgress;
  start_job(comm, [&comm, job] { comm.call_state = job(); });
  return ncclInProgress;
}

/// Like NCCL 2.28, a split, shrink or grow claims success while it is in progress.
ncclResult_t claim_success(ncclResult_t status) {
  return status == ncclInProgress ? ncclSuccess : status;
}

ncclResult_t result_of(outcome result) {
  if (result == outcome::done) return ncclSuccess;
  return result == outcome::shared_gpu ? ncclInvalidUsage : ncclRemoteError;
}

/// Ranks that differ in these take different steps while they connect, and wait for each other.
outcome compare_parameters(ncclComm& comm, const links::stop_check& stopped) {
  std::array mine{parameter("MNNVL_ENABLE", 2) != 0, parameter("NVLS_ENABLE", 2) != 0,
                  parameter("RUNTIME_CONNECT", 1) != 0};
  std::vector<std::byte> all;
  const auto result =
      comm.bootstrap->gather("parameters", std::as_writable_bytes(std::span{mine}), all, stopped);
  if (result != outcome::done || std::equal(all.begin() + sizeof mine, all.end(), all.begin())) {
    return result;
  }
  while (!stopped()) std::this_thread::sleep_for(std::chrono::milliseconds{1});
  return outcome::stopped;
}

ncclResult_t connect(ncclComm& comm, const ncclComm& owner) {
  if (!join_fabric()) return ncclUnhandledCudaError;
  const char* host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  const auto gpu = std::to_string(comm.device) + " on " + (host != nullptr ? host : "");
  const auto stopped = [&] { return owner.is_stopped(); };
  auto result = comm.links->connect(comm.name, comm.rank, comm.size, gpu, stopped);
  if (result == outcome::done) {
    result = comm.bootstrap->connect(comm.name + "/bootstrap", comm.rank, comm.size, gpu, stopped);
  }
  if (result == outcome::done) result = compare_parameters(comm, stopped);
  if (result != outcome::done) return result_of(result);
  static std::once_flag kernels;
  std::call_once(kernels, [&] { spend("KERNELS_MS", stopped); });
  spend("CREATE_MS", stopped);
  comm.has_connected_collectives = parameter("RUNTIME_CONNECT", 1) == 0;
  if (comm.has_connected_collectives && comm.size > 1) spend("CONNECT_MS", stopped);
  return ncclSuccess;
}

void disconnect(ncclComm& comm) {
  comm.links.reset();
  comm.bootstrap.reset();
}

/// The caller learns of a child only once it is ready.
ncclResult_t connect_child(ncclComm_t child, const ncclComm& parent, ncclComm_t* made) {
  const auto status = connect(*child, parent);
  status == ncclSuccess ? std::atomic_ref{*made}.store(child) : disconnect(*child);
  return status;
}

void require_idle(const ncclComm& comm, const char* call) {
  require(is_ready(comm.last_kernel), call, "operations on the communicator are outstanding");
}

bool refuses_to_resize() { return number("REFUSE_RESIZE", 0) != 0; }

void stop_kernels(ncclComm& comm) {
  while (aborts_hang) std::this_thread::sleep_for(std::chrono::hours{1});
  comm.stopping = true;
  if (comm.launch) std::exchange(comm.launch, nullptr)->abort(comm);
  join_job(comm);
}

/// Like NCCL, it waits until no graph refers to the communicator, and then for the whole device.
ncclResult_t reclaim(ncclComm& comm, const char* call) {
  comm.freed = true;
  while (comm.graph_reference.use_count() > 1) {
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
  spend("ABORT_MS");
  // NCCL restores the calling thread's device, which makes a context there.
  synchronize_device(call);
  disconnect(comm);
  return ncclSuccess;
}

std::string name_in(const ncclUniqueId& id) { return id.internal; }

}  // namespace

visit::visit(ncclComm_t comm, const char* call, bool needs_ready) : comm_{comm} {
  require(comm != nullptr && !comm->freed, call, "the communicator is null or has been freed");
  require(!comm->occupied.exchange(true), call, "another thread is in this communicator");
  require(!needs_ready || comm->call_state != ncclInProgress, call,
          "the last call is still in progress");
}

void hang_aborts() { aborts_hang = true; }

void start_job(ncclComm& comm, const std::function<void()>& job) {
  join_job(comm);
  comm.job = stint::detail::start_thread("nccl-job", [&comm, job] {
    choose_device(comm.device);
    job();
  });
}

}  // namespace doubles

using namespace doubles;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,misc-misplaced-const)
extern "C" {

ncclResult_t ncclGetVersion(int* code) {
  *code = nccl_version();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t status) {
  if (status == ncclRemoteError) return "remote error";
  if (status == ncclUnhandledCudaError) return "unhandled cuda error";
  return status == ncclInvalidUsage ? "invalid usage" : "some error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  stint::detail::random_token().copy(id->internal, sizeof id->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int size, int rank, int roots,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  require(roots >= 1 && roots <= size, __func__, "there must be 1 id, or up to 1 for each rank");
  note("init " + std::to_string(size) + " ranks from " + std::to_string(roots));
  std::string name;  // Ranks whose ids differ, or are in another order, never meet.
  for (const auto& id : std::span{ids, static_cast<std::size_t>(roots)}) name += name_in(id);
  auto* comm = *made = new_comm(name, rank, size, config);
  return run_job(*comm, [comm] { return connect(*comm, *comm); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return ncclCommInitRankScalable(made, size, rank, 1, &id, config);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* made,
                           ncclConfig_t* config) {
  const visit inside{comm, __func__};
  require_idle(*comm, __func__);
  require(color >= 0, __func__, "the color is negative");
  note("split");
  *made = nullptr;
  const auto name =
      comm->name + "/" + std::to_string(++comm->children) + "c" + std::to_string(color);
  return claim_success(run_job(*comm, [=, settings = *config] {
    std::array mine{color, key, comm->rank};
    std::vector<std::byte> all;
    const auto result = comm->links->gather("split", std::as_writable_bytes(std::span{mine}), all,
                                            [&] { return comm->is_stopped(); });
    if (result != outcome::done) return result_of(result);
    std::vector<decltype(mine)> group(all.size() / sizeof mine);
    std::memcpy(group.data(), all.data(), all.size());
    std::erase_if(group, [&](const auto& each) { return each[0] != color; });
    const auto rank = std::ranges::count_if(group, [&](const auto& each) { return each < mine; });
    return connect_child(new_comm(name, int(rank), int(group.size()), &settings), *comm, made);
  }));
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* made,
                            ncclConfig_t* config, int flags) {
  const visit inside{comm, __func__};
  if (flags == NCCL_SHRINK_DEFAULT) require_idle(*comm, __func__);
  require(comm->state() == ncclSuccess, __func__, "after an error it can only be aborted");
  const std::set<int> gone(excluded, excluded + count);
  require(count > 0 && !gone.contains(comm->rank) && *gone.rbegin() < comm->size, __func__,
          "the list is empty, or has this rank or one that does not exist");
  if (refuses_to_resize()) return ncclInvalidArgument;
  note("shrink");
  auto name = comm->name + "/without";
  for (const int rank : gone) name += " " + std::to_string(rank);
  const auto below = static_cast<int>(std::distance(gone.begin(), gone.lower_bound(comm->rank)));
  auto* child = new_comm(name, comm->rank - below, comm->size - count, config);
  *made = nullptr;
  return claim_success(run_job(*comm, [=] { return connect_child(child, *comm, made); }));
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id) {
  require_version(NCCL_VERSION(2, 29, 2), __func__);
  const visit inside{comm, __func__};
  require_idle(*comm, __func__);
  *id = {};
  std::to_string(std::hash<std::string>{}(comm->name)).copy(id->internal, sizeof id->internal);
  return ncclSuccess;
}

ncclResult_t ncclCommGrow(ncclComm_t parent, int size, const ncclUniqueId* id, int rank,
                          ncclComm_t* made, ncclConfig_t* config) {
  require_version(NCCL_VERSION(2, 29, 2), __func__);
  require(parent != nullptr ? rank == -1 && size > parent->size && parent->state() == ncclSuccess
                            : id != nullptr,
          __func__, "members pass a healthy parent and rank -1, and newcomers the id");
  ncclUniqueId known{};
  if (parent != nullptr) ncclCommGetUniqueId(parent, &known);
  if (refuses_to_resize()) return ncclInvalidArgument;
  note("grow");
  auto* comm = *made = new_comm(name_in(parent != nullptr ? known : *id),
                                parent != nullptr ? parent->rank : rank, size, config);
  return claim_success(run_job(*comm, [=] {
    // As in NCCL, members wait on the parent's sockets, where the child's abort cannot reach.
    const auto status = connect(*comm, parent != nullptr ? *parent : *comm);
    require(parent == nullptr || !parent->freed, "ncclCommGrow", "the parent was freed meanwhile");
    std::atomic_ref{*made}.store(comm);
    return status;
  }));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const visit inside{comm, __func__};
  require(!std::exchange(comm->finalized, true), __func__, "it comes after a finalize");
  return run_job(*comm, [last = comm->last_kernel] {
    if (last.valid()) last.wait();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const visit inside{comm, __func__};
  join_job(*comm);
  return reclaim(*comm, __func__);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const visit inside{comm, __func__, false};
  require(nccl_version() < NCCL_VERSION(2, 28, 3) || nccl_version() > NCCL_VERSION(2, 28, 8),
          __func__, "this version of NCCL crashes");
  stop_kernels(*comm);
  return reclaim(*comm, __func__);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const visit inside{comm, __func__, false};
  if (comm->launch && comm->launch->poll()) comm->launch.reset();
  *state = comm->state();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  const visit inside{comm, __func__};
  *size = comm->size;
  return comm->state();
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  const visit inside{comm, __func__};
  *rank = comm->rank;
  return comm->state();
}

ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device) {
  const visit inside{comm, __func__};
  *device = comm->device;
  return comm->state();
}

ncclResult_t ncclMemAlloc(void** made, std::size_t bytes) {
  return cudaMalloc(made, bytes) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* start) {
  return cudaFree(start) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclCommRegister(const ncclComm_t comm, void* start, std::size_t bytes, void** key) {
  const visit inside{comm, __func__};
  contents_of(start, bytes, __func__);
  note("register");
  comm->registered.insert(*key = start);
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* key) {
  const visit inside{comm, __func__};
  require(comm->registered.erase(key) == 1, __func__, "this is not registered");
  require_idle(*comm, __func__);
  contents_of(key, 1, __func__);
  note("deregister");
  return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* start, std::size_t bytes,
                                    ncclWindow_t* made, int flags) {
  const visit inside{comm, __func__};
  contents_of(start, bytes, __func__);
  *made = nullptr;
  if (parameter("WIN_ENABLE", 1) == 0) return ncclSuccess;
  note("window of " + std::to_string(bytes) + " bytes" +
       (flags == NCCL_WIN_COLL_SYMMETRIC ? ", symmetric" : ""));
  return run_job(*comm, [=] {
    std::vector<std::byte> none;
    const auto result =
        comm->bootstrap->gather("a window", {}, none, [&] { return comm->is_stopped(); });
    contents_of(start, bytes, "ncclCommWindowRegister");
    comm->windows.insert(start);
    *made = static_cast<ncclWindow_t>(start);
    return result_of(result);
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  const visit inside{comm, __func__};
  if (window == nullptr) return ncclSuccess;
  require(comm->windows.erase(window) == 1, __func__, "this is not a window");
  require_idle(*comm, __func__);
  contents_of(window, 1, __func__);
  note("window deregistered");
  return ncclSuccess;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,misc-misplaced-const)

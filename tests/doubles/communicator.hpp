#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>

#include "device.hpp"
#include "links.hpp"
#include "streams.hpp"

namespace doubles {
class pending_launch;
}

/// Never freed, so that the use of an aborted one shows.
struct ncclComm {
  std::string name{};
  int rank = 0;
  int size = 1;
  int device = doubles::current_device();
  bool blocking = true;
  int children = 0;
  std::optional<doubles::links> links{std::in_place};
  std::optional<doubles::links> bootstrap{std::in_place};  ///< Over which connections are made.
  std::set<void*> registered{};
  std::set<const void*> windows{};

  bool has_connected_collectives = false;
  std::set<int> connected_to{};
  std::set<int> connected_from{};

  std::atomic<bool> occupied = false;  ///< By a thread of the user's.
  std::atomic<bool> freed = false;
  std::atomic<bool> stopping = false;  ///< What ends its kernels.
  bool finalized = false;

  /// A non-blocking call goes on in a thread, and its launch is put off until a later poll.
  std::atomic<ncclResult_t> call_state = ncclSuccess;
  std::thread job{};
  std::shared_ptr<doubles::pending_launch> launch{};

  std::atomic<ncclResult_t> network_error = ncclSuccess;
  doubles::ticket last_kernel{};
  std::shared_ptr<int> graph_reference = std::make_shared<int>();
  std::atomic<int> replays_after_abort = 0;  ///< Of collectives, which no proxy thread takes up.

  bool is_stopped() const { return stopping || doubles::sticky_error() != cudaSuccess; }
  ncclResult_t state() const { return call_state != ncclSuccess ? call_state : network_error; }
};

namespace doubles {

/// Holds a communicator for one call, and enforces the rules for entering it.
class visit {
 public:
  /// Only a poll or an abort may come while a call is in progress.
  visit(ncclComm_t comm, const char* call, bool needs_ready = true);
  visit(const visit&) = delete;
  visit& operator=(const visit&) = delete;
  ~visit() { comm_->occupied = false; }

 private:
  ncclComm_t comm_;
};

/// From now on, every abort in this process hangs.
void hang_aborts();

/// Runs `job` on the communicator's own thread, once its last job has ended.
void start_job(ncclComm& comm, const std::function<void()>& job);

}  // namespace doubles

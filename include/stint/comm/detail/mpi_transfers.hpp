#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>

#include <stint/comm/call.hpp>

namespace stint::detail {

inline void check_mpi(int status, const std::string& call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw regroup{call + ": " + text.data()};
}

enum class mpi_progress : std::uint8_t { none, some, finished };

/// Runs an operation's transfers with other ranks for `mpi_engine`, all at once.
///
/// A transfer is cut into messages that fit the peer's slot of the staging memory. The tag marks
/// its last message, so a receiver can tell when the sender's size is not its own.
class mpi_transfers {
 public:
  /// Each rank has `slot_bytes` for what goes to it, and as many for what comes from it.
  struct staging {
    std::byte* outbound;
    std::byte* inbound;
    std::size_t slot_bytes;
  };

  mpi_transfers(const operation& request, MPI_Comm comm, int rank, staging memory)
      : name_{name_of(request)}, comm_{comm}, memory_{memory} {
    for (const auto& [data, to] : request.sends) {
      if (to != rank) sends_[to].left.emplace_back(data.data(), data.bytes());
    }
    for (const auto& [data, from] : request.receives) {
      if (from != rank) receives_[from].left.emplace_back(data.data(), data.bytes());
    }
  }

  mpi_progress advance() {
    bool has_moved = false;
    for (auto& [from, queue] : receives_) has_moved |= receive(from, queue);
    for (auto& [to, queue] : sends_) has_moved |= send(to, queue);
    const auto is_done = [](const auto& each) { return each.second.left.empty(); };
    std::erase_if(sends_, is_done);
    std::erase_if(receives_, is_done);
    if (sends_.empty() && receives_.empty()) return mpi_progress::finished;
    return has_moved ? mpi_progress::some : mpi_progress::none;
  }

 private:
  /// The transfers with one peer in one direction, and the message that is under way.
  template <class Byte>
  struct peer_queue {
    std::deque<std::span<Byte>> left{};
    MPI_Request pending = MPI_REQUEST_NULL;
  };

  struct message {
    std::size_t bytes;
    int is_last;
  };

  message next_of(const auto& queue) const {
    const auto left = queue.left.front().size();
    return {std::min(left, memory_.slot_bytes), left <= memory_.slot_bytes ? 1 : 0};
  }

  void pop_message(auto& queue) const {
    const auto [bytes, is_last] = next_of(queue);
    queue.left.front() = queue.left.front().subspan(bytes);
    if (is_last != 0) queue.left.pop_front();
  }

  bool has_completed(MPI_Request& pending, MPI_Status* status) const {
    int is_done = 0;
    check_mpi(MPI_Test(&pending, &is_done, status), name_);
    return is_done != 0;
  }

  bool send(int to, peer_queue<const std::byte>& queue) const {
    if (queue.pending == MPI_REQUEST_NULL) {
      const auto [bytes, is_last] = next_of(queue);
      auto* slot = memory_.outbound + memory_.slot_bytes * static_cast<std::size_t>(to);
      std::copy_n(queue.left.front().data(), bytes, slot);
      check_mpi(MPI_Isend(slot, int(bytes), MPI_BYTE, to, is_last, comm_, &queue.pending), name_);
    }
    if (!has_completed(queue.pending, MPI_STATUS_IGNORE)) return false;
    pop_message(queue);
    return true;
  }

  bool receive(int from, peer_queue<std::byte>& queue) const {
    auto* slot = memory_.inbound + memory_.slot_bytes * static_cast<std::size_t>(from);
    if (queue.pending == MPI_REQUEST_NULL) {
      check_mpi(MPI_Irecv(slot, int(memory_.slot_bytes), MPI_BYTE, from, MPI_ANY_TAG, comm_,
                          &queue.pending),
                name_);
    }
    MPI_Status status{};
    if (!has_completed(queue.pending, &status)) return false;
    int arrived = 0;
    MPI_Get_count(&status, MPI_BYTE, &arrived);
    const auto [bytes, is_last] = next_of(queue);
    if (arrived != int(bytes) || status.MPI_TAG != is_last) {
      const bool is_more = arrived > int(bytes) || status.MPI_TAG < is_last;
      throw config_error{name_ + ": rank " + std::to_string(from) + " sent " +
                         (is_more ? "more" : "less") +
                         " than this rank expected; both ends of a transfer must give one count"};
    }
    std::copy_n(slot, bytes, queue.left.front().data());
    pop_message(queue);
    return true;
  }

  std::string name_;
  MPI_Comm comm_;
  staging memory_;
  std::map<int, peer_queue<const std::byte>> sends_;
  std::map<int, peer_queue<std::byte>> receives_;
};

}  // namespace stint::detail

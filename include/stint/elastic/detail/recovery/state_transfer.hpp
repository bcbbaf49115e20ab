#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/elastic/rules.hpp>
#include <stint/net/detail/rpc_channel.hpp>

namespace stint::detail {

/// Bytes of one process that another on its machine can copy in one pass, where the kernel lets it.
struct memory_window {
  std::int64_t pid = 0;
  const std::byte* start = nullptr;
  std::uint64_t bytes = 0;
  /// A random number and its address. Its owner changes it before the bytes. So finding it after
  /// them shows that they were still on offer, that the pid means the same process to both, and
  /// that no emulator has moved its memory.
  const void* token_address = nullptr;
  std::uint64_t token = 0;

  static memory_window onto(std::span<const std::byte> shown,
                            const std::atomic<std::uint64_t>& token) {
    return {::getpid(), shown.data(), shown.size(), &token, token};
  }

  bool copy_to(std::span<std::byte> into) const {
    std::uint64_t found = 0;
    const std::array here{iovec{into.data(), into.size()}, iovec{&found, sizeof found}};
    const std::array there{iovec{const_cast<std::byte*>(start), bytes},
                           iovec{const_cast<void*>(token_address), sizeof found}};
    return bytes == into.size() &&
           ::process_vm_readv(static_cast<pid_t>(pid), here.data(), 2, there.data(), 2, 0) ==
               static_cast<ssize_t>(bytes + sizeof found) &&
           found == token;
  }
};

/// Copies blocks of live state from one process, the *donor*, to another. A process serves its own
/// with or without a rank. Calls throw `regroup` if the donor is lost or `stop` is requested.
class state_transfer {
 public:
  /// One chunk of one of the blocks that a donor offers.
  struct chunk_address {
    std::int64_t generation = 0;
    std::uint64_t block = 0;
    std::uint64_t chunk = 0;
  };

  state_transfer(rpc_channel& rpc, std::shared_ptr<copier> device, const membership_rules& rules)
      : rpc_{&rpc},
        device_{std::move(device)},
        block_timeout_{rules.hang_timeout},
        spare_timeout_{2 * rules.heartbeat_timeout},
        service_{rpc.serve(rpc_service::state, std::bind_front(&state_transfer::serve, this))} {}

  /// Lets that generation's ranks read the blocks, until another offer or the registration's end.
  [[nodiscard]] registration offer(std::int64_t generation, const std::vector<block>& blocks) {
    const std::scoped_lock lock{offer_mutex_};
    generation_ = generation;
    blocks_ = &blocks;
    return registration{[this] { withdraw(); }};
  }

  /// The same for any generation, while this process waits for one. `blocks` may be null.
  [[nodiscard]] registration offer_as_spare(const std::vector<block>* blocks,
                                            std::string metadata) {
    const std::scoped_lock lock{offer_mutex_};
    blocks_ = blocks;
    spare_metadata_ = std::move(metadata);
    return registration{[this] { withdraw(); }};
  }

  /// From now on this process has state that is worth waiting for, should it lose its rank.
  void note_restored() { has_restored_ = true; }

  /// What a spare offers, once its training thread has come to wait. Empty if it offers nothing.
  std::string metadata_of_spare(const endpoint& spare, const std::stop_token& stop) {
    for (const auto deadline = deadline_after(spare_timeout_); clock::now() < deadline;) {
      auto reply = ask(spare, {request_kind::metadata}, spare_timeout_, stop);
      if (reply != not_yet) return reply;
      std::this_thread::sleep_for(seconds{0.01});
    }
    return {};
  }

  /// From a donor that `is_on_this_machine`, it tries to copy straight out of its memory first.
  void fetch(const endpoint& donor, bool is_on_this_machine, const chunk_address& wanted,
             std::span<std::byte> into, const std::stop_token& stop) {
    if (is_on_this_machine && !is_copying_forbidden_) {
      const auto reply = ask(donor, {request_kind::window, wanted}, block_timeout_, stop);
      errno = 0;
      if (!reply.empty() && rpc_channel::header_of<memory_window>(reply).copy_to(into)) return;
      is_copying_forbidden_ = errno == EPERM || errno == ENOSYS;
    }
    // TLS protects the bytes, so they need no checksum.
    rpc_channel::copy_reply(ask(donor, {request_kind::bytes, wanted}, block_timeout_, stop), into);
  }

 private:
  // NOLINTNEXTLINE(performance-enum-size): a request is sent as it is, so it has no padding.
  enum class request_kind : std::uint64_t { bytes, window, metadata };

  struct request {
    request_kind kind{};
    chunk_address wanted{};
  };

  static constexpr const char* not_yet = "not yet";

  std::string ask(const endpoint& peer, const request& header, seconds timeout,
                  const std::stop_token& stop) {
    return rpc_->ask(peer, rpc_service::state,
                     rpc_channel::frame_of(std::as_bytes(std::span{&header, 1})), timeout, stop);
  }

  void withdraw() {
    const std::scoped_lock lock{offer_mutex_};
    blocks_ = nullptr;
    spare_metadata_.reset();
    token_ += 2;  // Closes all windows.
  }

  std::string serve(std::string_view frame) {
    const auto [kind, wanted] = rpc_channel::header_of<request>(frame);
    const std::scoped_lock lock{offer_mutex_};
    if (kind == request_kind::metadata)
      return spare_metadata_.value_or(has_restored_ ? not_yet : "");
    if (blocks_ == nullptr || (!spare_metadata_ && wanted.generation != generation_)) return {};
    if (wanted.block >= blocks_->size()) return {};
    const auto& source = (*blocks_)[wanted.block];
    if (wanted.chunk >= chunks_in(source.bytes())) return {};
    std::span<const std::byte> bytes{source.data + wanted.chunk * chunk_bytes,
                                     size_of_chunk(wanted.chunk, source.bytes())};
    const bool is_on_host = source.on_host || device_->is_host();
    if (kind == request_kind::window) {
      const auto window = memory_window::onto(bytes, token_);
      return is_on_host ? rpc_channel::frame_of(std::as_bytes(std::span{&window, 1})) : "";
    }
    if (!is_on_host) try {
        if (!staging_) staging_ = device_->allocate_host(chunk_bytes);
        device_->enqueue(staging_.get(), bytes.data(), bytes.size());
        device_->synchronize();
        bytes = {staging_.get(), bytes.size()};
      } catch (const error&) {
        return {};  // The training thread meets the same failure.
      }
    return rpc_channel::frame_of(bytes);
  }

  rpc_channel* rpc_;
  std::shared_ptr<copier> device_;
  seconds block_timeout_;
  seconds spare_timeout_;

  std::mutex offer_mutex_;
  std::int64_t generation_ = 0;
  const std::vector<block>* blocks_ = nullptr;
  std::optional<std::string> spare_metadata_;
  std::atomic<bool> has_restored_ = false;
  std::shared_ptr<std::byte> staging_;
  std::atomic<std::uint64_t> token_ = random_bits() | 1U;
  std::atomic<bool> is_copying_forbidden_ = false;
  registration service_;
};

}  // namespace stint::detail

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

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
#include <stint/elastic/detail/recovery/memory_window.hpp>
#include <stint/elastic/detail/snapshot/replica_store.hpp>
#include <stint/elastic/rules.hpp>
#include <stint/net/detail/rpc_channel.hpp>

namespace stint::detail {

/// Moves state between processes: live blocks, and snapshots to and from their vaults. It has its
/// own links and thread, so that state never delays a heartbeat, and it serves with or without a
/// rank. Calls throw `regroup` if the peer is lost or `stop` is requested.
class state_transfer {
 public:
  state_transfer(process_id self, const std::string& address, std::string_view secret,
                 std::shared_ptr<copier> device, const shared_memory_pool& memory,
                 const membership_rules& rules, rpc_channel::stranger_report on_stranger,
                 rpc_channel::server desk)
      : desk_{std::move(desk)},
        device_{std::move(device)},
        memory_{&memory},
        shelf_{memory},
        block_timeout_{rules.hang_timeout},
        vault_timeout_{2 * rules.heartbeat_timeout},
        line_{self, address, secret, [this](std::string_view question) { return serve(question); },
              std::move(on_stranger)} {}

  const endpoint& self() const { return line_.self(); }

  /// A question for the `desk`, which answers operators.
  static std::string frame_for_desk(std::string_view question) {
    return frame_of({rpc_call::order}, std::as_bytes(std::span{question}));
  }

  /// The blocks are read only between this and `withdraw`. Older generations' replicas are refused.
  void offer(std::int64_t generation, const std::vector<block>& blocks) {
    const std::scoped_lock lock{offer_mutex_};
    generation_ = generation;
    blocks_ = &blocks;
  }

  void withdraw() {
    const std::scoped_lock lock{offer_mutex_};
    blocks_ = nullptr;
    holding_.reset();
    token_ += 2;  // Closes all windows.
  }

  /// From now on this process may have state that is worth waiting for, should it lose its rank.
  void promise_to_lend() { has_promised_ = true; }

  /// Offers the blocks to any generation, while the process waits for one. Null if it has none.
  void lend(const std::vector<block>* blocks, std::string shard_metadata) {
    const std::scoped_lock lock{offer_mutex_};
    blocks_ = blocks;
    holding_ = std::move(shard_metadata);
  }

  /// What a spare lends, once its training thread has come to wait. Empty if it lends nothing.
  std::string metadata_of(const endpoint& spare, const std::stop_token& stop) {
    for (const auto deadline = deadline_after(vault_timeout_); clock::now() < deadline;) {
      auto answer = line_.ask(spare, frame_of({rpc_call::shard_metadata}), vault_timeout_, stop);
      if (answer != not_yet) return answer;
      std::this_thread::sleep_for(seconds{0.01});
    }
    return {};
  }

  void refuse_replicas_before(std::int64_t generation) { oldest_replica_ = generation; }

  /// TLS vouches for the bytes.
  void fetch_block(const endpoint& donor, std::int64_t generation, std::size_t index,
                   std::size_t chunk, std::span<std::byte> into, const std::stop_token& stop) {
    const request wish{rpc_call::block, {.slot = std::int64_t(index), .at = {generation}}, chunk};
    fill(into, line_.ask(donor, frame_of(wish), block_timeout_, stop));
  }

  /// The same from a process on this machine, straight out of its memory. False if that cannot be
  /// done, or if the donor has withdrawn meanwhile.
  bool copy_block(const endpoint& donor, std::int64_t generation, std::size_t index,
                  std::size_t chunk, std::span<std::byte> into, const std::stop_token& stop) {
    if (is_copying_forbidden_) return false;
    const request wish{rpc_call::window, {.slot = std::int64_t(index), .at = {generation}}, chunk};
    const auto answer = line_.ask(donor, frame_of(wish), block_timeout_, stop);
    if (answer.empty()) return false;
    memory_window window;
    fill(std::as_writable_bytes(std::span{&window, 1}), answer);
    errno = 0;
    if (window.copy_to(into)) return true;
    is_copying_forbidden_ = errno == EPERM || errno == ENOSYS;
    return false;
  }

  std::vector<slot_label> inventory_of(const endpoint& keeper, const std::stop_token& stop) {
    const auto answer = line_.ask(keeper, frame_of({rpc_call::inventory}), vault_timeout_, stop);
    std::vector<slot_label> labels(answer.size() / sizeof(slot_label));
    fill(std::as_writable_bytes(std::span{labels}), answer);
    return labels;
  }

  void read_slot(const endpoint& keeper, std::int64_t slot, std::uint64_t offset,
                 std::span<std::byte> into, const std::stop_token& stop) {
    const request wish{rpc_call::read_slot, {slot}, offset, into.size()};
    fill(into, line_.ask(keeper, frame_of(wish), vault_timeout_, stop));
  }

  /// Throws `storage_error` if the keeper has no room.
  void put_replica(const endpoint& keeper, const slot_label& label, version secured,
                   std::uint64_t offset, std::span<const std::byte> part,
                   const std::stop_token& stop) {
    const request wish{rpc_call::put_replica, label, offset, part.size(), secured};
    const auto refusal = line_.ask(keeper, frame_of(wish, part), vault_timeout_, stop);
    if (refusal == outdated) throw regroup{"a snapshot came too late for its keeper"};
    if (!refusal.empty()) throw storage_error{"the keeper of its replica has " + refusal};
  }

 private:
  // NOLINTNEXTLINE(performance-enum-size): a request is sent as it is, so it has no padding.
  enum class rpc_call : std::uint64_t {
    block,
    inventory,
    read_slot,
    put_replica,
    shard_metadata,
    order,
    window
  };

  struct request {
    rpc_call kind{};
    slot_label label{};
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
    version secured{};
  };

  static constexpr const char* outdated = "outdated";
  static constexpr const char* not_yet = "not yet";

  static std::string frame_of(std::span<const std::byte> first,
                              std::span<const std::byte> second = {}) {
    auto frame = rpc_channel::frame_for(first.size() + second.size());
    for (const auto part : {first, second}) {
      frame.append(reinterpret_cast<const char*>(part.data()), part.size());
    }
    return frame;
  }

  static std::string frame_of(const request& wish, std::span<const std::byte> part = {}) {
    return frame_of(std::as_bytes(std::span{&wish, 1}), part);
  }

  static void fill(std::span<std::byte> into, const std::string& answer) {
    if (answer.size() != into.size()) throw regroup{"a peer no longer offers its state"};
    answer.copy(reinterpret_cast<char*>(into.data()), into.size());
  }

  std::string serve(std::string_view question) {
    request wish;
    if (question.size() < sizeof wish) throw regroup{"a frame is too short"};
    question.copy(reinterpret_cast<char*>(&wish), sizeof wish);
    switch (wish.kind) {
      case rpc_call::block:
      case rpc_call::window:
        return serve_block(wish);
      case rpc_call::inventory: {
        const auto labels = memory_->inventory();
        return frame_of(std::as_bytes(std::span{labels}));
      }
      case rpc_call::read_slot: {
        if (wish.bytes > channel::max_frame / 2) throw regroup{"a read is too long"};
        auto answer = rpc_channel::frame_for(wish.bytes);
        answer.resize(wish.bytes);
        memory_->read(wish.label.slot, wish.offset, std::as_writable_bytes(std::span{answer}));
        return answer;
      }
      case rpc_call::shard_metadata: {
        const std::scoped_lock lock{offer_mutex_};
        return holding_.value_or(has_promised_ ? not_yet : "");
      }
      case rpc_call::order:
        return desk_(question.substr(sizeof wish));
      case rpc_call::put_replica:
        return keep_replica(wish, std::as_bytes(std::span{question.substr(sizeof wish)}));
    }
    throw regroup{"a question of an unknown kind"};
  }

  std::string serve_block(const request& wish) {
    const std::scoped_lock lock{offer_mutex_};
    if (blocks_ == nullptr || (!holding_ && wish.label.at.generation != generation_)) return {};
    if (wish.label.slot < 0 || wish.label.slot >= std::ssize(*blocks_)) return {};
    const auto& wanted = blocks_->begin()[wish.label.slot];
    if (wish.offset >= chunks_in(wanted.bytes())) return {};
    const auto size = size_of_chunk(wish.offset, wanted.bytes());
    const auto* bytes = wanted.data + wish.offset * chunk_bytes;
    const bool is_on_host = wanted.on_host || device_->is_host();
    if (wish.kind == rpc_call::window) {
      const auto window = memory_window::onto({bytes, size}, token_);
      return is_on_host ? frame_of(std::as_bytes(std::span{&window, 1})) : "";
    }
    if (!is_on_host) try {
        if (!landing_) landing_ = device_->allocate_host(chunk_bytes);
        device_->enqueue(landing_.get(), bytes, size);
        device_->synchronize();
        bytes = landing_.get();
      } catch (const error&) {
        return {};  // The training thread meets the same failure.
      }
    return frame_of(std::span{bytes, size});
  }

  std::string keep_replica(const request& wish, std::span<const std::byte> part) try {
    if (wish.label.at.generation < oldest_replica_) return outdated;
    shelf_.put(wish.label, wish.secured, wish.offset, part);
    return {};
  } catch (const regroup&) {
    return outdated;
  } catch (const error& problem) {
    return problem.what();
  }

  rpc_channel::server desk_;
  std::shared_ptr<copier> device_;
  const shared_memory_pool* memory_;
  replica_store shelf_;
  std::atomic<std::int64_t> oldest_replica_ = 0;
  seconds block_timeout_;
  seconds vault_timeout_;

  std::mutex offer_mutex_;
  std::int64_t generation_ = 0;
  const std::vector<block>* blocks_ = nullptr;
  std::optional<std::string> holding_;  ///< While the blocks are lent.
  std::atomic<bool> has_promised_ = false;
  std::shared_ptr<std::byte> landing_;
  std::atomic<std::uint64_t> token_ = random_bits() | 1U;
  std::atomic<bool> is_copying_forbidden_ = false;

  rpc_channel line_;
};

}  // namespace stint::detail

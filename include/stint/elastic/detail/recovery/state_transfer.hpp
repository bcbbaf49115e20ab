#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/source.hpp>
#include <stint/checkpoint/detail/sharding/local_shards.hpp>
#include <stint/core/detail/packing.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/device/detail/copier.hpp>
#include <stint/elastic/detail/recovery/memory_window.hpp>
#include <stint/elastic/detail/recovery/state_summary.hpp>
#include <stint/elastic/rules.hpp>
#include <stint/net/detail/rpc_channel.hpp>

namespace stint::detail {

/// The same bytes of consecutive pieces of a set that a donor offers.
struct piece_range {
  std::uint64_t set = 0;
  std::size_t position = 0;
  std::size_t count = 0;
  std::size_t offset = 0;
  std::size_t bytes = 0;

  /// Appends bytes of one piece, to the last range if they continue it.
  static void append(std::vector<piece_range>& ranges, const source& from, std::size_t offset,
                     std::size_t bytes) {
    auto* last = ranges.empty() ? nullptr : &ranges.back();
    if (last != nullptr && last->set == from.set->id && last->offset == offset &&
        last->bytes == bytes && last->position + last->count == from.position) {
      ++last->count;
    } else {
      ranges.push_back({from.set->id, from.position, 1, offset, bytes});
    }
  }
};

template <class Io>
void fields(Io io, piece_range& range) {
  io("set", range.set);
  io("position", range.position);
  io("count", range.count);
  io("offset", range.offset);
  io("bytes", range.bytes);
}

/// Copies pieces of live state from one process, the *donor*, to another. A process serves its own
/// with or without a rank. Calls throw `regroup` if the donor is lost or `stop` is requested.
class state_transfer {
 public:
  struct wanted_pieces {
    std::int64_t generation = 0;
    int receiver = 0;
    std::vector<piece_range> ranges{};
  };

  /// What a process still has that has lost its rank. Its map calls it rank 0.
  using spare_state = std::pair<version, shard_map>;

  state_transfer(rpc_channel& rpc, std::shared_ptr<copier> device, const membership_rules& rules)
      : rpc_{&rpc},
        device_{std::move(device)},
        block_timeout_{rules.hang_timeout},
        spare_timeout_{2 * rules.heartbeat_timeout},
        service_{rpc.serve(rpc_service::state, std::bind_front(&state_transfer::serve, this))} {}

  /// Lets that generation's ranks read the sets, until the registration's end.
  [[nodiscard]] registration offer(std::int64_t generation, const std::vector<local_set>& sets) {
    const std::scoped_lock lock{offer_mutex_};
    generation_ = generation;
    add_offer(sets);
    return registration{[this, &sets] {
      const std::scoped_lock ended{offer_mutex_};
      withdraw(sets);
    }};
  }

  /// Lets any generation read what `kept` holds, while this process waits for one. It may be null.
  [[nodiscard]] registration offer_as_spare(const state_contents* kept) {
    const std::scoped_lock lock{offer_mutex_};
    spare_ = spare_offer{};
    if (kept != nullptr) *spare_ = {kept->at, kept->blocks.held()};
    return registration{[this] {
      const std::scoped_lock ended{offer_mutex_};
      withdraw(spare_->described.sets);
      spare_.reset();
    }};
  }

  /// From now on this process has state that is worth waiting for, should it lose its rank.
  void note_restored() { has_restored_ = true; }

  /// What a spare offers, once its training thread has come to wait.
  std::optional<spare_state> state_of_spare(const endpoint& spare, const std::stop_token& stop) {
    for (const auto deadline = deadline_after(spare_timeout_); clock::now() < deadline;) {
      const auto reply = ask(spare, request_kind::metadata, {}, spare_timeout_, stop);
      if (reply.empty()) break;
      if (reply != not_yet) return unpack<spare_state>(reply);
      std::this_thread::sleep_for(seconds{0.01});
    }
    return std::nullopt;
  }

  /// Up to `chunk_bytes`. From a donor that `is_on_this_machine`, it tries to copy straight out of
  /// its memory first. Any thread may call.
  void fetch(const endpoint& donor, bool is_on_this_machine, const wanted_pieces& wanted,
             std::span<std::byte> into, const std::stop_token& stop) {
    // Few bytes are not worth the risk of a second request.
    if (is_on_this_machine && into.size() >= 64 << 10 && !is_copying_forbidden_) {
      const auto reply = ask(donor, request_kind::window, wanted, block_timeout_, stop);
      errno = 0;
      if (!reply.empty() && unpack<memory_window>(reply).copy_to(into)) return;
      is_copying_forbidden_ = errno == EPERM || errno == ENOSYS;
    }
    // TLS protects the bytes, so they need no checksum.
    rpc_channel::copy_reply(ask(donor, request_kind::bytes, wanted, block_timeout_, stop), into);
  }

  /// Tells a donor what it is to send from its device, as a message for each piece.
  void order(const endpoint& donor, const wanted_pieces& wanted, const std::stop_token& stop) {
    if (ask(donor, request_kind::order, wanted, block_timeout_, stop).empty())
      throw regroup{"a peer no longer offers its state"};
  }

  /// What has been ordered from this process, by receiver.
  std::map<int, std::vector<std::span<std::byte>>> take_orders() {
    const std::scoped_lock lock{offer_mutex_};
    return std::exchange(orders_, {});
  }

 private:
  enum class request_kind : std::uint8_t { bytes, window, order, metadata };

  struct spare_offer {
    version at{};
    std::span<const block> held{};
    local_shards described{};  ///< Only once somebody has asked, since most never are.
  };

  struct offered_set {
    const local_set* set;
    const std::vector<local_set>* offer;
  };

  static constexpr const char* not_yet = "not yet";

  std::string ask(const endpoint& peer, request_kind kind, const wanted_pieces& wanted,
                  seconds timeout, const std::stop_token& stop) {
    const std::pair header{kind, std::pair{wanted.generation, wanted.receiver}};
    return rpc_->ask(peer, rpc_service::state, pack(header) + pack(wanted.ranges), timeout, stop);
  }

  void add_offer(const std::vector<local_set>& sets) {
    for (const auto& each : sets) offered_.emplace(each.id(), offered_set{&each, &sets});
  }

  void withdraw(const std::vector<local_set>& sets) {
    std::erase_if(offered_, [&](const auto& each) { return each.second.offer == &sets; });
    orders_.clear();
    token_ += 2;  // Closes all windows.
  }

  std::string describe_spare() {
    if (!spare_) return has_restored_ ? not_yet : "";
    if (spare_->held.empty()) return {};
    if (spare_->described.sets.empty()) {
      spare_->described = {addresses_of(spare_->held), mesh{}};
      add_offer(spare_->described.sets);
    }
    return pack(spare_->at) + pack(spare_->described.map);
  }

  /// Empty unless all are on offer. `is_on_host` is cleared if any is not.
  std::vector<std::span<std::byte>> find(const std::vector<piece_range>& ranges,
                                         bool& is_on_host) const {
    std::vector<std::span<std::byte>> parts;
    for (const auto& [id, position, count, offset, bytes] : ranges) {
      const auto found = offered_.find(id);
      if (found == offered_.end()) return {};
      const std::span blocks{found->second.set->blocks};
      const auto piece_bytes = blocks[0]->bytes();
      if (position > blocks.size() || count > blocks.size() - position || offset > piece_bytes ||
          bytes > piece_bytes - offset) {
        return {};
      }
      is_on_host = is_on_host && (blocks[0]->on_host || device_->is_host());
      for (const auto* each : blocks.subspan(position, count))
        parts.emplace_back(each->data + offset, bytes);
    }
    return parts;
  }

  std::string serve(std::string_view frame) {
    const unpacker request{&frame};
    const auto kind = request.next<request_kind>();
    const auto [generation, receiver] = request.next<std::pair<std::int64_t, int>>();
    const std::scoped_lock lock{offer_mutex_};
    if (kind == request_kind::metadata) return describe_spare();
    if (!spare_ && generation != generation_) return {};
    bool is_on_host = true;
    auto parts = find(request.next<std::vector<piece_range>>(), is_on_host);
    if (parts.empty()) return {};
    if (kind == request_kind::window)
      return is_on_host ? pack(memory_window::onto(parts, token_)) : "";
    if (kind == request_kind::bytes) return gather(parts, is_on_host);
    orders_[receiver] = std::move(parts);
    return "taken";
  }

  std::string gather(const std::vector<std::span<std::byte>>& parts, bool is_on_host) try {
    std::size_t bytes = 0;
    for (const auto each : parts) bytes += each.size();
    if (bytes > chunk_bytes) return {};
    if (is_on_host) {
      auto reply = rpc_channel::frame_for(bytes);
      for (const auto each : parts)
        reply.append(reinterpret_cast<const char*>(each.data()), each.size());
      return reply;
    }
    if (!staging_) staging_ = device_->allocate_host(chunk_bytes);
    for (auto* next = staging_.get(); const auto each : parts)
      device_->enqueue(std::exchange(next, next + each.size()), each.data(), each.size());
    device_->synchronize();
    return rpc_channel::frame_of({staging_.get(), bytes});
  } catch (const error&) {
    return {};  // The training thread meets the same failure.
  }

  rpc_channel* rpc_;
  std::shared_ptr<copier> device_;
  seconds block_timeout_;
  seconds spare_timeout_;

  std::mutex offer_mutex_;
  std::int64_t generation_ = 0;
  std::unordered_multimap<std::uint64_t, offered_set> offered_;  ///< By the sets' ids.
  std::optional<spare_offer> spare_;
  std::map<int, std::vector<std::span<std::byte>>> orders_;
  std::atomic<bool> has_restored_ = false;
  std::shared_ptr<std::byte> staging_;
  std::atomic<std::uint64_t> token_ = random_bits() | 1U;
  std::atomic<bool> is_copying_forbidden_ = false;
  registration service_;
};

}  // namespace stint::detail

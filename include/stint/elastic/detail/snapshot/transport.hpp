#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/elastic/detail/snapshot/shared_memory_pool.hpp>
#include <stint/net/detail/rpc_channel.hpp>

namespace stint::detail {

/// The first slots of an area hold a process's own snapshots, and the rest its peers'.
inline constexpr std::int64_t own_slots = 3;

/// Keeps replicas of peers' snapshots in this process's area of the pool. One thread uses it.
class replica_store {
 public:
  explicit replica_store(const shared_memory_pool& pool) : pool_{&pool} {}

  /// The first part comes first, and the last last. `secured` is the version that every rank has
  /// replicated.
  void put(slot_label label, version secured, std::uint64_t offset,
           std::span<const std::byte> part) {
    if (label.at < arriving_) throw regroup{"a newer snapshot has begun"};
    if (std::exchange(arriving_, label.at) != label.at) slots_.clear();
    if (offset == 0) slots_[label.rank] = free_slot(secured);
    label.slot = slots_.at(label.rank);
    if (offset == 0) pool_->keep_on_host(label.slot, label.image_bytes + label.index_bytes);
    pool_->write(label.slot, offset, part);
    if (offset + part.size() == label.image_bytes + label.index_bytes) pool_->complete(label);
  }

 private:
  std::int64_t free_slot(version secured) const {
    for (auto index = own_slots; index < shared_memory_pool::slots_per_area; ++index) {
      const auto slot = pool_->own_slot(index);
      const auto label = pool_->label_of(slot);
      const auto is_arriving = [&](const auto& each) { return each.second == slot; };
      if ((label && label->at == secured) || std::ranges::any_of(slots_, is_arriving)) continue;
      pool_->invalidate(slot);
      return slot;
    }
    throw error{"too many ranks keep their snapshots with one peer"};
  }

  const shared_memory_pool* pool_;
  version arriving_;
  std::map<int, std::int64_t> slots_;  ///< Of that version, by rank.
};

/// Moves snapshots between processes: a replica to its *keeper*, and back for a restore. A process
/// serves its pool with or without a rank. Calls throw `regroup` if the peer is lost or `stop` is
/// requested.
class snapshot_transport {
 public:
  snapshot_transport(rpc_channel& rpc, const shared_memory_pool& pool, seconds timeout)
      : rpc_{&rpc},
        pool_{&pool},
        replicas_{pool},
        timeout_{timeout},
        service_{
            rpc.serve(rpc_service::snapshots, std::bind_front(&snapshot_transport::serve, this))} {}

  /// Keeps a process that has been left behind from overwriting what a restore is reading.
  void refuse_replicas_before(std::int64_t generation) { oldest_replica_ = generation; }

  std::vector<slot_label> inventory_of(const endpoint& keeper, const std::stop_token& stop) {
    const auto reply = ask(keeper, {request_kind::inventory}, {}, stop);
    std::vector<slot_label> labels(reply.size() / sizeof(slot_label));
    rpc_channel::copy_reply(reply, std::as_writable_bytes(std::span{labels}));
    return labels;
  }

  void read(const endpoint& keeper, std::int64_t slot, std::uint64_t offset,
            std::span<std::byte> into, const std::stop_token& stop) {
    rpc_channel::copy_reply(
        ask(keeper, {request_kind::read, {slot}, offset, into.size()}, {}, stop), into);
  }

  /// Throws `storage_error` if the keeper has no room.
  void put_replica(const endpoint& keeper, const slot_label& label, version secured,
                   std::uint64_t offset, std::span<const std::byte> part,
                   const std::stop_token& stop) {
    const auto refusal =
        ask(keeper, {request_kind::put, label, offset, part.size(), secured}, part, stop);
    if (refusal == outdated) throw regroup{"a snapshot came too late for its keeper"};
    if (!refusal.empty()) throw storage_error{"the keeper of its replica has " + refusal};
  }

 private:
  // NOLINTNEXTLINE(performance-enum-size): a request is sent as it is, so it has no padding.
  enum class request_kind : std::uint64_t { inventory, read, put };

  struct request {
    request_kind kind{};
    slot_label label{};
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
    version secured{};
  };

  static constexpr const char* outdated = "outdated";

  std::string ask(const endpoint& peer, const request& header, std::span<const std::byte> part,
                  const std::stop_token& stop) {
    auto frame = rpc_channel::frame_of(std::as_bytes(std::span{&header, 1}), part);
    return rpc_->ask(peer, rpc_service::snapshots, std::move(frame), timeout_, stop);
  }

  std::string serve(std::string_view frame) {
    const auto header = rpc_channel::header_of<request>(frame);
    if (header.kind == request_kind::put) {
      return keep_replica(header, std::as_bytes(std::span{frame.substr(sizeof header)}));
    }
    if (header.kind == request_kind::inventory) {
      const auto labels = pool_->inventory();
      return rpc_channel::frame_of(std::as_bytes(std::span{labels}));
    }
    if (header.bytes > channel::max_frame / 2) throw regroup{"a read is too long"};
    auto reply = rpc_channel::frame_for(header.bytes);
    reply.resize(header.bytes);
    pool_->read(header.label.slot, header.offset, std::as_writable_bytes(std::span{reply}));
    return reply;
  }

  std::string keep_replica(const request& header, std::span<const std::byte> part) try {
    if (header.label.at.generation < oldest_replica_) return outdated;
    replicas_.put(header.label, header.secured, header.offset, part);
    return {};
  } catch (const regroup&) {
    return outdated;
  } catch (const error& problem) {
    return problem.what();
  }

  rpc_channel* rpc_;
  const shared_memory_pool* pool_;
  replica_store replicas_;
  seconds timeout_;
  std::atomic<std::int64_t> oldest_replica_ = 0;
  registration service_;
};

}  // namespace stint::detail

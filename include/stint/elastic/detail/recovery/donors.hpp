#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/recovery/relay.hpp>
#include <stint/elastic/detail/recovery/state_transfer.hpp>

namespace stint::detail {

/// The processes that one restore copies live state from. A plan is made with ranks alone, and only
/// those that it needs are then looked up.
class donors {
 public:
  donors(generation_state& gen, state_transfer& transfer, direct_fetch between_devices)
      : gen_{&gen}, transfer_{&transfer}, between_devices_{std::move(between_devices)} {}

  /// Makes that rank the set's holder.
  void take_from(int rank, source_set& set) {
    set.holder = rank;
    set.reader = rank == gen_->view.rank() ? nullptr : &reader_of(rank);
  }

  /// The same for a spare, which counts as a rank beyond the last.
  void take_from_spare(int number, const endpoint& spare, source_set& set) {
    take_from(gen_->view.size + number, set);
    reader_of(set.holder).where = spare;
    reader_of(set.holder).has_rank = false;
  }

  /// Collective. Finds out where the ranks are that sets have been taken from.
  void look_up() {
    std::vector<int> ranks;
    for (const auto& [rank, each] : readers_) {
      if (each.where.id == 0) ranks.push_back(rank);
    }
    const auto& self = gen_->self;
    for (std::size_t i = 0; const auto& found : gen_->look_up(ranks)) {
      auto& donor = reader_of(ranks[i++]);
      donor.where = found.rpc_endpoint();
      donor.is_near =
          found.host == self.host && found.mark.pid_namespace == self.mark.pid_namespace;
    }
  }

  /// Collective. It returns once all ranks have what they wanted, so that no donor goes on too
  /// early.
  void fetch(restore_plan& plan) {
    begin_fetch(plan);
    finish_fetch(plan);
    gen_->ranks().barrier("a transfer of state");
  }

  /// Collective. Queues what goes from device to device.
  void begin_fetch(restore_plan& plan) {
    if (between_devices_.queue)
      between_devices_.queue(order_messages(plan.take_direct_runs(*gen_->job->device)));
  }

  /// Waits for that, and copies the rest. The donors need not call.
  void finish_fetch(restore_plan& plan) const {
    if (between_devices_.wait) between_devices_.wait();
    plan.execute(gen_->job->device.get());
  }

 private:
  struct reader final : piece_reader {
    explicit reader(donors& all) : owner{&all} {}

    void read(std::span<const chunk_id> chunks, std::span<std::byte> into) override {
      auto wanted = owner->request();
      for (const auto& each : chunks)
        piece_range::append(wanted.ranges, each, each.number * chunk_bytes, each.bytes());
      owner->transfer_->fetch(where, is_near, wanted, into, owner->gen_->view.stop);
    }

    bool is_peer() const override { return has_rank; }

    donors* owner;
    endpoint where;
    bool is_near = false;
    bool has_rank = true;
  };

  reader& reader_of(int rank) { return readers_.try_emplace(rank, *this).first->second; }
  state_transfer::wanted_pieces request() const { return {gen_->number(), gen_->view.rank()}; }

  /// Collective. Tells each donor what to send, and gives this rank's messages. All ranks have
  /// theirs by receiver and then by donor, so sends and receives pair up and cannot deadlock.
  std::vector<device_message> order_messages(const std::vector<direct_run>& runs) {
    std::map<int, state_transfer::wanted_pieces> by_donor;
    for (const auto& [from, offset, to] : runs) {
      auto& wanted = by_donor.try_emplace(from.set->holder, request()).first->second;
      piece_range::append(wanted.ranges, from, offset, to.size());
    }
    for (const auto& [rank, wanted] : by_donor)
      transfer_->order(reader_of(rank).where, wanted, gen_->view.stop);
    gen_->ranks().barrier("the orders for state");

    std::vector<device_message> messages;
    auto orders = transfer_->take_orders();
    orders.try_emplace(gen_->view.rank());  // The place of this rank's receives.
    for (const auto& [receiver, parts] : orders) {
      for (const auto each : parts) messages.push_back({receiver, true, each});
      if (receiver != gen_->view.rank()) continue;
      for (const auto& each : runs) messages.push_back({each.from.set->holder, false, each.to});
    }
    return messages;
  }

  generation_state* gen_;
  state_transfer* transfer_;
  direct_fetch between_devices_;
  std::map<int, reader> readers_;
};

}  // namespace stint::detail

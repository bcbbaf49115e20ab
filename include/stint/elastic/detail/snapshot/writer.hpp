#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/save/index_writer.hpp>
#include <stint/checkpoint/detail/save/shard_plan.hpp>
#include <stint/checkpoint/detail/save/staging_area.hpp>
#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/event.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/detail/snapshot/bandwidth_budget.hpp>
#include <stint/elastic/detail/snapshot/chunk_checksums.hpp>
#include <stint/elastic/detail/snapshot/transport.hpp>
#include <stint/store/detail/in_parallel.hpp>

namespace stint::detail {

/// Where a rank's replica goes, and how fast.
struct replica_target {
  endpoint keeper{};
  double bytes_per_s = 0;  ///< 0 for no limit.
};

template <class Io>
void fields(Io io, replica_target& target) {
  io("keeper", target.keeper);
  io("bytes_per_s", target.bytes_per_s);
}

/// Copies this rank's share of the state into the host's pool, and from there to a keeper, beside
/// the next steps. A snapshot is *secured* once both copies are complete. The one before stays in
/// its slot until every rank has secured its successor.
class snapshot_writer {
 public:
  /// What to do with a snapshot, and which earlier ones must not be overwritten.
  struct request {
    version name;
    bool replicates = true;
    version secured;
    version replicated;  ///< If it differs from `secured`, the snapshots need a third slot.
  };

  snapshot_writer(const shared_memory_pool& memory, snapshot_transport& transport,
                  const std::shared_ptr<copier>& device, fingerprint identity, event_sink on_event)
      : memory_{&memory},
        transport_{&transport},
        device_{device},
        identity_{std::move(identity)},
        on_event_{std::move(on_event)},
        areas_{staging_area{device, place_of(0)}, staging_area{device, place_of(1)},
               staging_area{device, place_of(2)}} {}

  /// Has the memory touched and pinned, and gives the size of one snapshot.
  std::size_t prepare(const state_contents& whole, const mesh& ranks,
                      std::optional<replica_target> target, std::size_t slots,
                      std::stop_token stop) {
    await_secured();
    slots_ = slots;
    ranks_ = ranks;
    target_ = std::move(target);
    stop_ = std::move(stop);
    failure_ = nullptr;
    plan(whole);
    return plan_->bytes;
  }

  bool is_secured() const { return thread_.backlog() == 0; }

  chunk_checksums& checksums() { return checksums_; }

  void await_secured() {
    budget_.lift();
    thread_.drain(std::chrono::years{1});
  }

  /// Once it is secured: throws `regroup` if the keeper was lost, or `state_error`.
  void check() const {
    if (failure_) std::rethrow_exception(failure_);
  }

  /// The state is read-only until `await_copy` returns.
  void take(const state_contents& whole, const request& wanted) {
    if (!plan_->is_for(whole, ranks_)) plan(whole);
    await_secured();
    if (!has_memory_) return;
    const auto index = free_slot(wanted);
    const slot_label label{memory_->own_slot(std::int64_t(index)), 0, wanted.name, ranks_.rank(),
                           ranks_.size()};
    memory_->invalidate(label.slot);
    copying_ = &areas_[index];
    copying_->begin(plan_);
    budget_.begin(target_ ? target_->bytes_per_s : 0);
    thread_.post([this, area = copying_, label, wanted] {
      attempt(label.at.generation, [&] { secure(*area, label, wanted); });
    });
  }

  void await_copy() noexcept try {
    if (auto* area = std::exchange(copying_, nullptr)) area->await_all();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the snapshot fails with it.
  }

 private:
  staging_area::file_range place_of(std::int64_t index) const {
    return {memory_->fd(), shared_memory_pool::offset_of(memory_->own_slot(index))};
  }

  std::size_t free_slot(const request& wanted) const {
    for (std::size_t index = 0; index + 1 < slots_; ++index) {
      const auto held = memory_->label_of(memory_->own_slot(std::int64_t(index)));
      if (!held || (held->at != wanted.secured && held->at != wanted.replicated)) return index;
    }
    return slots_ - 1;
  }

  void plan(const state_contents& whole) {
    await_secured();
    if (!plan_ || !plan_->is_for(whole, ranks_)) {
      plan_ = std::make_shared<shard_plan>(whole, ranks_, std::vector<int>{}, with_headers::no);
      index_.emplace(plan_, manifest{.identity = identity_, .data_order = whole.data_order()});
    }
    thread_.post([this, held = whole.bytes(), generation = whole.confirmed_in] {
      has_memory_ = false;
      attempt(generation, [&] {
        for (std::size_t index = 0; index < slots_; ++index) {
          const auto slot = memory_->own_slot(std::int64_t(index));
          if (!memory_->label_of(slot)) memory_->invalidate(slot);  // So that the label has a page.
        }
        for (auto& each : std::span{areas_}.first(slots_)) each.reserve(plan_->bytes, held);
        has_memory_ = true;
      });
    });
  }

  /// Training goes on without snapshots rather than not at all.
  void attempt(std::int64_t generation, const std::function<void()>& action) noexcept try {
    action();
  } catch (const regroup&) {
    failure_ = std::current_exception();
  } catch (const state_error&) {
    failure_ = std::current_exception();
  } catch (const fatal_error&) {  // NOLINT(bugprone-empty-catch): the training thread reports it.
  } catch (const std::exception& problem) {
    if (std::exchange(warned_in_, generation) == generation) return;
    const auto cause =
        "rank " + std::to_string(ranks_.rank()) +
        " cannot keep snapshots, so a fault may need a checkpoint: " + problem.what();
    on_event_({"warning", generation, {{"cause", cause}}});
  }

  void secure(staging_area& area, slot_label label, const request& wanted) {
    const auto range = device_->trace("stint: secure snapshot");
    area.queue_copies();
    const auto await = [&](std::size_t bytes) { area.await(area.data() + bytes); };
    const auto sums = plan_->checksums_of(area.data(), await);
    checksums_.publish(label.at, plan_, sums);
    const auto index = index_->encode(label.at, sums);
    area.verify();
    label.image_bytes = plan_->bytes;
    label.index_bytes = index.size();
    memory_->write(label.slot, label.image_bytes, bytes_of(index));
    memory_->complete(label);
    if (target_ && wanted.replicates)
      replicate(label, {area.data(), plan_->bytes}, bytes_of(index), wanted.replicated);
  }

  /// The first part makes the keeper choose a slot, and the index completes it. Several of the
  /// parts between are under way at once, so that the two ends and the network all work.
  void replicate(const slot_label& label, std::span<const std::byte> image,
                 std::span<const std::byte> index, version keep) {
    const auto send = [&](std::uint64_t offset, std::span<const std::byte> part) {
      budget_.spend(part.size(), stop_);
      transport_->put_replica(target_->keeper, label, keep, offset, part, stop_);
    };
    const auto send_chunk = [&](std::size_t number) {
      send(number * chunk_bytes,
           image.subspan(number * chunk_bytes, size_of_chunk(number, image.size())));
    };
    if (!image.empty()) {
      send_chunk(0);
      in_parallel(chunks_in(image.size()) - 1, parts_under_way,
                  [&](std::size_t number) { send_chunk(number + 1); });
    }
    send(image.size(), index);
  }

  static constexpr std::size_t parts_under_way = 3;

  const shared_memory_pool* memory_;
  snapshot_transport* transport_;
  std::shared_ptr<copier> device_;
  fingerprint identity_;
  event_sink on_event_;
  std::array<staging_area, own_slots> areas_;
  staging_area* copying_ = nullptr;
  bandwidth_budget budget_;
  chunk_checksums checksums_;

  // The training thread touches these only while the other has nothing to do.
  mesh ranks_;
  std::size_t slots_ = 2;
  std::optional<replica_target> target_;
  std::stop_token stop_;
  std::shared_ptr<const shard_plan> plan_;
  std::optional<index_writer> index_;
  bool has_memory_ = false;
  std::int64_t warned_in_ = 0;
  std::exception_ptr failure_;

  serial_executor thread_{"stint-snapshot",
                          std::chrono::years{1}};  // Its tasks use all of the above.
};

}  // namespace stint::detail

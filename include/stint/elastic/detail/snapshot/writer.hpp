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

#include <stint/checkpoint/detail/save/publish.hpp>
#include <stint/checkpoint/detail/save/shard_plan.hpp>
#include <stint/checkpoint/detail/save/staging_area.hpp>
#include <stint/core/detail/serial_executor.hpp>
#include <stint/core/event.hpp>
#include <stint/core/state.hpp>
#include <stint/elastic/detail/snapshot/transport.hpp>

namespace stint::detail {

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
                      std::optional<endpoint> keeper, std::size_t slots, std::stop_token stop) {
    await_secured();
    slots_ = slots;
    ranks_ = ranks;
    keeper_ = std::move(keeper);
    stop_ = std::move(stop);
    lost_link_ = nullptr;
    plan(whole);
    std::size_t bytes = 0;
    for (const auto& file : files_) bytes += staging_area::footprint(file);
    return bytes;
  }

  bool is_secured() const { return thread_.backlog() == 0; }
  void await_secured() const { thread_.drain(std::chrono::years{1}); }

  /// Once it is secured: throws `regroup` if the keeper was lost.
  void check() const {
    if (lost_link_) std::rethrow_exception(lost_link_);
  }

  /// The state is read-only until `await_copy` returns.
  void take(const state_contents& whole, const request& wanted) {
    if (whole.revision != planned_revision_) plan(whole);
    await_secured();
    if (!has_memory_) return;
    const auto index = free_slot(wanted);
    const slot_label label{memory_->own_slot(std::int64_t(index)), 0, wanted.name, ranks_.rank(),
                           ranks_.size()};
    memory_->invalidate(label.slot);
    copying_ = &areas_[index];
    copying_->begin(files_);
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
    files_ = plan_shards(whole.blocks, ranks_);
    data_order_ = whole.data_order();
    planned_revision_ = whole.revision;
    thread_.post([this, held = whole.bytes(), generation = whole.confirmed_in] {
      has_memory_ = false;
      attempt(generation, [&] {
        for (std::size_t index = 0; index < slots_; ++index) {
          const auto slot = memory_->own_slot(std::int64_t(index));
          if (!memory_->label_of(slot)) memory_->invalidate(slot);  // So that the label has a page.
        }
        for (auto& each : std::span{areas_}.first(slots_)) each.reserve(files_, held);
        has_memory_ = true;
      });
    });
  }

  /// Training goes on without snapshots rather than not at all.
  void attempt(std::int64_t generation, const std::function<void()>& action) noexcept try {
    action();
  } catch (const regroup&) {
    lost_link_ = std::current_exception();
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
    manifest receipt{label.at, label.ranks, {}, identity_, {}, data_order_};
    for (const auto& file : files_) {
      const std::span image{area.data() + label.image_bytes, file.bytes};
      const auto await = [&](std::size_t bytes) { area.await(image.data() + bytes); };
      receipt.files.push_back(describe_shard(file, image, await));
      label.image_bytes += staging_area::footprint(file);
    }
    const auto text = encode_manifest(receipt);
    label.manifest_bytes = text.size();
    memory_->write(label.slot, label.image_bytes, bytes_of(text));
    memory_->complete(label);

    if (!keeper_ || !wanted.replicates) return;
    const auto keep = wanted.replicated;
    for (std::uint64_t at = 0; at < label.image_bytes; at += chunk_bytes) {
      const std::span part{area.data() + at, std::min(chunk_bytes, label.image_bytes - at)};
      transport_->put_replica(*keeper_, label, keep, at, part, stop_);
    }
    transport_->put_replica(*keeper_, label, keep, label.image_bytes, bytes_of(text), stop_);
  }

  const shared_memory_pool* memory_;
  snapshot_transport* transport_;
  std::shared_ptr<copier> device_;
  fingerprint identity_;
  event_sink on_event_;
  std::array<staging_area, own_slots> areas_;
  staging_area* copying_ = nullptr;

  // The training thread touches these only while the other has nothing to do.
  mesh ranks_;
  std::size_t slots_ = 2;
  std::optional<endpoint> keeper_;
  std::stop_token stop_;
  std::vector<tensor_file> files_;
  fingerprint data_order_;
  std::uint64_t planned_revision_ = 0;
  bool has_memory_ = false;
  std::int64_t warned_in_ = 0;
  std::exception_ptr lost_link_;

  serial_executor thread_{"stint-snapshot",
                          std::chrono::years{1}};  // Its tasks use all of the above.
};

}  // namespace stint::detail

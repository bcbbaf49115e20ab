#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/source.hpp>
#include <stint/core/detail/serial_executor.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/digests.hpp>
#include <stint/health/detail/checksum_budget.hpp>

namespace stint::detail {

/// Finds memory that has changed by itself, in the tensors that no other rank holds. The state
/// stands still from an update to the next commit, so it takes checksums at both ends.
///
/// A state that is too large for the budget is checked in turns, some chunks in each step. On the
/// CPU, its passes then run on a background thread: the second is timed to end just before the
/// commit, and a snapshot's own checksums stand in for the first.
class state_checksums {
 public:
  state_checksums(job_context& job, double budget) : job_{&job}, budget_{budget} {}

  state_checksums(const state_checksums&) = delete;
  state_checksums& operator=(const state_checksums&) = delete;
  ~state_checksums() { release(); }

  void begin_generation() {
    release();
    revision_.reset();
    begun_.reset();
    held_bytes_ = compared_bytes_ = 0;
  }

  /// After an update. `has_snapshot` if one of this step is about to be taken. If it `is_complete`,
  /// it reads everything whatever that costs, and before it returns.
  void begin(const generation_state& gen, bool has_snapshot, bool is_complete) {
    release();
    begun_.reset();
    if (revision_ != gen.state().blocks.revision()) plan(gen);
    if (chunks_.empty()) return;

    const auto& device = *job_->device;
    is_complete = is_complete || budget_.is_unlimited();
    const double affordable = std::max(budget_.exposed_bytes() / 2, device.is_host() ? trifle : 0);
    const bool fits = is_complete || weight_ <= affordable;
    is_overlapped_ = !fits && device.is_host();
    const bool reuses = is_overlapped_ && has_snapshot;
    const double overlapped = budget_.overlapped_bytes() / (reuses ? 1 : 2);
    choose(fits ? std::nullopt : std::optional{is_overlapped_ ? overlapped : affordable});

    begun_ = clock::now();
    processor_time_ = checksum_budget::processor_time();
    is_released_ = false;
    if (chosen_.empty()) return;
    if (is_complete || (fits && device.is_readable_now())) return read_first();
    thread_.post([this, reuses, at = gen.state().at,
                  start = deadline_after(budget_.latest_start(), *begun_)] {
      try {
        if (!reuses) read_first();
        if (is_overlapped_) read_second_from(start, reuses ? std::optional{at} : std::nullopt);
      } catch (const std::exception&) {
        first_.clear();  // The training thread finds what is wrong with the device.
      }
    });
  }

  /// Ends the reading in the background, which leaves the rest of a pass out.
  void release() noexcept {
    {
      const std::scoped_lock lock{mutex_};
      is_released_ = true;
    }
    released_.notify_all();
    thread_.drain(std::chrono::years{1});
  }

  /// At the commit: the names of the tensors that have changed since `begin`.
  std::set<std::string> changed(const state_contents& whole) {
    release();
    const auto begun = std::exchange(begun_, std::nullopt);
    if (!begun || revision_ != whole.blocks.revision()) return {};
    budget_.note_window(elapsed_since(*begun), checksum_budget::processor_time() - processor_time_);
    if (!is_overlapped_ && !first_.empty()) read_second();

    std::set<std::string> names;
    double weight = 0;
    held_bytes_ += bytes_;
    for (std::size_t i = 0; i < std::min(first_.size(), second_.size()); ++i) {
      weight += chosen_[i].weight();
      compared_bytes_ += static_cast<double>(chosen_[i].memory.size());
      if (!first_[i] || !second_[i] || first_[i] == second_[i]) continue;
      // A program that has put the values back since has done no harm.
      if (read({&chosen_[i], 1}, false)[0] != first_[i])
        names.insert(whole.blocks.all()[chosen_[i].owner].name);
    }
    budget_.note_pass(static_cast<std::size_t>(weight), second_took_);
    return names;
  }

  /// The part of its bytes that have been compared, on average over this generation's steps.
  double coverage() const { return held_bytes_ > 0 ? compared_bytes_ / held_bytes_ : 1; }

 private:
  /// Bytes that take less time to read twice than a thread takes to wake.
  static constexpr double trifle = 128 << 10;

  struct chunk {
    std::span<std::byte> memory;
    dtype type;
    std::size_t owner;           ///< The index of its block.
    const vector_watch* vector;  ///< Null unless the tensor is a vector's.

    /// Its cost in bytes, with an allowance for the calls.
    double weight() const { return static_cast<double>(memory.size()) + (16 << 10); }
    /// Otherwise it may have been freed, which `require_memory_in_place` refuses.
    bool is_in_place() const { return vector == nullptr || vector->other_memory() == nullptr; }
  };

  /// In the order of `chosen_`. Nothing for a chunk that could not be read.
  using checksums = std::vector<std::optional<std::uint64_t>>;

  void plan(const generation_state& gen) {
    const auto& whole = gen.state();
    // On the CPU the chunks are a snapshot's. On a GPU each costs a launch.
    const auto step = job_->device->is_host() ? chunk_bytes : 4 * chunk_bytes;
    revision_ = whole.blocks.revision();
    chunks_.clear();
    next_ = 0;
    bytes_ = weight_ = 0;
    for (std::size_t index = 0; index < whole.blocks.size(); ++index) {
      const auto& each = whole.blocks.all()[index];
      if (each.on_host || gen.mesh().across_others(each.split_over).count > 1) continue;
      const auto vector = whole.vectors.find(each.name);
      const bool is_watched = vector != whole.vectors.end() && vector->second.is_lasting();
      for (std::size_t offset = 0; offset < each.bytes(); offset += step) {
        chunks_.push_back({{each.data + offset, std::min(step, each.bytes() - offset)},
                           each.type,
                           index,
                           is_watched ? &vector->second : nullptr});
        weight_ += chunks_.back().weight();
      }
      bytes_ += static_cast<double>(each.bytes());
    }
  }

  /// Takes the chunks whose turn it is, or all without an `allowance`. The last may exceed the
  /// allowance, for which the next steps make up.
  void choose(std::optional<double> allowance) {
    chosen_.clear();
    first_.clear();
    second_.clear();
    credit_ = std::min(credit_, 0.0) + allowance.value_or(0);
    while (chosen_.size() < chunks_.size() && (!allowance || credit_ > 0)) {
      const auto& each = chosen_.emplace_back(chunks_[next_]);
      next_ = (next_ + 1) % chunks_.size();
      if (allowance) credit_ -= each.weight();
    }
  }

  void read_first() {
    auto& device = *job_->device;
    if (device.is_host() && !device.is_readable_now()) device.synchronize();
    first_ = read(chosen_, is_overlapped_);
  }

  void read_second() {
    second_took_ = time_taken([&] { second_ = read(chosen_, is_overlapped_); });
  }

  /// In the background. A `snapshot` gives the checksums of the first pass.
  void read_second_from(instant start, std::optional<version> snapshot) {
    if (is_released_by(start)) return;
    while (snapshot && first_.size() < chosen_.size()) {
      const auto sum = job_->saves.snapshots->checksum_of(*snapshot, chosen_[first_.size()].memory);
      if (sum) first_.push_back(sum);
      if (!sum && is_released_by(deadline_after(seconds{0.002}))) return;
    }
    read_second();
  }

  checksums read(std::span<const chunk> chunks, bool ends_at_release) {
    if (!job_->device->is_host()) return read_on_device(chunks);
    checksums sums;
    for (const auto& each : chunks) {
      if (ends_at_release && is_released_by({})) break;
      sums.push_back(each.is_in_place() ? std::optional{hash_of(each.memory)} : std::nullopt);
    }
    return sums;
  }

  checksums read_on_device(std::span<const chunk> chunks) const {
    std::vector<block> blocks;
    blocks.reserve(chunks.size());
    for (const auto& each : chunks) {
      const auto count = each.is_in_place() ? each.memory.size() / size_of(each.type) : 0;
      const dims shape{static_cast<std::int64_t>(count)};
      blocks.push_back({{{}, each.type, shape, whole_box(shape)}, each.memory.data()});
    }
    const auto digests = digests_of(blocks, *job_->device);
    checksums sums(blocks.size());
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      if (blocks[i].bytes() > 0) sums[i] = digests[i];
    }
    return sums;
  }

  /// Waits for `release`, but not beyond the deadline.
  bool is_released_by(instant deadline) {
    std::unique_lock lock{mutex_};
    if (clock::now() < deadline) released_.wait_until(lock, deadline, [&] { return is_released_; });
    return is_released_;
  }

  job_context* job_;
  checksum_budget budget_;

  std::optional<std::uint64_t> revision_;  ///< Of the blocks that `chunks_` are cut from.
  std::vector<chunk> chunks_;
  double bytes_ = 0;
  double weight_ = 0;
  std::size_t next_ = 0;
  double credit_ = 0;
  double held_bytes_ = 0;
  double compared_bytes_ = 0;

  // Of one window. The training thread touches these only while the other has nothing to do.
  std::optional<instant> begun_;
  seconds processor_time_{};
  bool is_overlapped_ = false;
  std::vector<chunk> chosen_;
  checksums first_;
  checksums second_;
  seconds second_took_{};

  std::mutex mutex_;
  std::condition_variable released_;
  bool is_released_ = true;
  serial_executor thread_{"stint-verify", std::chrono::years{1}};
};

}  // namespace stint::detail

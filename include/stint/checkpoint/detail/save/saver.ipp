#include <fmt/core.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <optional>

#include <stint/checkpoint/detail/policy/retention.hpp>
#include <stint/checkpoint/detail/save/completion.hpp>
#include <stint/checkpoint/detail/save/index_writer.hpp>
#include <stint/checkpoint/detail/save/saver.hpp>
#include <stint/checkpoint/detail/save/shard_plan.hpp>
#include <stint/checkpoint/detail/save/staging_area.hpp>

namespace stint::detail {

/// The state of a save, which the writer thread keeps alive if a store hangs and the thread is
/// abandoned. Three stages overlap: the device copies, one thread checksums what has arrived, and
/// another writes it.
class saver::pipeline {
 public:
  pipeline(any_store run, std::shared_ptr<copier> device, saver_options options)
      : run_{std::move(run)},
        device_{std::move(device)},
        options_{std::move(options)},
        area_{device_} {
    if (options_.keep < 2) {
      throw config_error{fmt::format("at least 2 checkpoints must be kept, not {}", options_.keep)};
    }
    if (options_.keep_every < 0) {
      throw config_error{fmt::format("keep_every is {}; give a number of steps, or 0 for none",
                                     options_.keep_every)};
    }
  }

  /// `write` must follow, unless it returns false because the save has failed already.
  bool begin(const state_contents& whole, const mesh& ranks, version at,
             const std::vector<int>& writers, instant requested) {
    const auto range = device_->trace("stint: snapshot");
    plan_for(whole, ranks, writers);
    at_ = at;
    writers_ = plan_->writer.count;
    has_every_rank_ = writers.empty();
    skips_samples_ = !whole.skipped_samples->empty();
    begun_ = requested;
    failure_ = checksum_failure_ = nullptr;
    not_finite_.clear();
    try {
      area_.reserve(plan_->bytes, held_bytes_);
    } catch (const fatal_error&) {
      throw;
    } catch (const error& problem) {
      failure_ = std::current_exception();
      report("failed", problem.what());
      return false;
    }
    area_.begin(plan_);
    busy_ = copying_ = true;
    blocked_ = elapsed_since(requested);
    checksummer_.post([this] { copy_and_checksum(); });
    return true;
  }

  void await_copy() noexcept {
    if (!std::exchange(copying_, false)) return;
    const auto range = device_->trace("stint: await snapshot");
    const std::scoped_lock lock{blocked_mutex_};
    // A failure is left to the writer thread, which meets it too and fails the save.
    blocked_ += time_taken([&] { exception_from([&] { area_.await_all(); }); });
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): all that is thrown here is a std::exception.
  void write() noexcept {
    try {
      const auto range = device_->trace("stint: write checkpoint");
      store_shards();
      if (checksum_failure_) std::rethrow_exception(checksum_failure_);
      read_back_if_due();
      if (submit()) announce();
    } catch (const std::exception& problem) {
      is_state_misused_ = dynamic_cast<const state_error*>(&problem) != nullptr;
      failure_ = std::current_exception();
      report("failed", problem.what());
    }
    busy_ = false;
  }

 private:
  friend saver;

  /// Not while a save is under way.
  void plan_for(const state_contents& whole, const mesh& ranks, const std::vector<int>& writers) {
    if (plan_ && plan_->is_for(whole, ranks, writers)) return;
    plan_ = std::make_shared<shard_plan>(whole, ranks, writers, with_headers::yes);
    index_.emplace(plan_, manifest{.identity = options_.fingerprint,
                                   .settings = options_.live_fingerprint,
                                   .data_order = whole.data_order()});
    held_bytes_ = whole.bytes();
  }

  arrival arrival_at(const std::byte* start) {
    return [this, start](std::size_t bytes) { area_.await(start + bytes); };
  }

  void copy_and_checksum() noexcept {
    const auto range = device_->trace("stint: copy and checksum");
    area_.queue_copies();
    const auto inspect = [&](const std::string& name, dtype type,
                             std::span<const std::byte> bytes) {
      if (has_non_finite(type, bytes)) not_finite_ = name;
    };
    checksum_failure_ = exception_from([&] {
      index_text_ =
          index_->encode(at_, plan_->checksums_of(area_.data(), arrival_at(area_.data()), inspect));
      area_.verify();
      if (plan_->writer.index == 0) report("staged");
    });
  }

  void store_shards() {
    const scope_exit join{[&] { checksummer_.drain(std::chrono::years{1}); }};
    const auto& files = plan_->files;
    std::vector starts{area_.data()};
    for (const auto& each : files) starts.push_back(starts.back() + each.footprint());
    in_parallel(files.size(), 4, [&](std::size_t i) {
      create_new(run_, key_below(checkpoint_key(at_), files[i].name), {starts[i], files[i].bytes},
                 arrival_at(starts[i]));
    });
  }

  /// Reads this rank's shards back now and then. A store that corrupts data must be found within
  /// `keep` saves, counting those already there, or retention would delete the last sound
  /// checkpoint.
  void read_back_if_due() {
    if (is_urgent_) return;
    if (!saves_until_read_back_) {
      const auto others =
          std::ranges::count_if(begun_checkpoints(run_), [&](version at) { return at < at_; });
      saves_until_read_back_ = options_.keep - 1 - others;
    }
    if (--*saves_until_read_back_ >= 0) return;
    stored_shard{run_, checkpoint_key(at_), index_->described(), plan_->writer.index,
                 &index_->last()}
        .verify();
    saves_until_read_back_ = options_.keep - 1;
  }

  /// Stores this rank's index. True if this call also completed the checkpoint.
  bool submit() {
    const auto folder = checkpoint_key(at_);
    if (!not_finite_.empty()) run_.create(not_finite_note_key(at_), bytes_of(not_finite_));
    if (skips_samples_ && plan_->writer.index == 0) run_.create(history_note_key(at_), {});
    const auto text = std::exchange(index_text_, {});
    create_new(run_, index_key(folder, plan_->writer.index), bytes_of(text));

    using outcome = receipt_route::outcome;
    receipt all{index_->described()};
    all.add(index_->last(), text);
    auto result = plan_->writer.count == 1 ? outcome::has_all : outcome::unknown;
    if (result == outcome::unknown && options_.route && has_every_rank_)
      result = options_.route->submit(all);
    if (result == outcome::unknown) return complete_through_store(run_, at_, plan_->writer);
    return result == outcome::has_all && create_manifest(run_, std::move(all));
  }

  /// On the rank that has completed the checkpoint.
  void announce() {
    const auto at = at_;
    report("durable");
    warn_on_failure(at, [&] {
      const auto name = has_warned_ ? std::nullopt : read_text(run_, not_finite_note_key(at));
      has_warned_ = has_warned_ || name;
      if (name) throw error{fmt::format("at step {}, '{}' is not finite", at.step, *name)};
    });
    warn_on_failure(at, [&] {
      if (options_.on_durable) options_.on_durable(info_of(run_, at));
    });
    warn_on_failure(at, [&] {
      if (is_urgent_ || (options_.superseded && options_.superseded(at.generation))) return;
      remove_older(
          run_, at,
          {.newest = options_.keep, .every = options_.keep_every, .sound_step = sound_step_});
    });
  }

  /// Runs a step that follows a durable checkpoint, so its failure is only a warning.
  void warn_on_failure(version at, const std::function<void()>& action) const try {
    action();
  } catch (const std::exception& problem) {
    emit({"warning", at.generation, {{"cause", std::string{problem.what()}}}});
  }

  void report(const std::string& status, const std::string& cause = {}) {
    event entry{"checkpoint", at_.generation};
    entry.fields["step"] = at_.step;
    entry.fields["status"] = status;
    entry.fields["seconds"] = elapsed_since(begun_).count();
    if (!cause.empty()) entry.fields["cause"] = cause;
    {
      const std::scoped_lock lock{blocked_mutex_};
      entry.fields["blocked_s"] = blocked_.count();
    }
    emit(entry);
  }

  void emit(const event& entry) const {
    if (options_.on_event) options_.on_event(entry);
  }

  any_store run_;
  std::shared_ptr<copier> device_;
  saver_options options_;
  staging_area area_;

  std::shared_ptr<const shard_plan> plan_;
  std::optional<index_writer> index_;
  std::size_t held_bytes_ = 0;

  version at_;
  int writers_ = 0;
  bool has_every_rank_ = true;
  bool skips_samples_ = false;
  std::string index_text_;
  instant begun_;
  std::string not_finite_;  ///< The name of such a tensor in this save, if any.
  bool has_warned_ = false;
  std::atomic<std::int64_t> sound_step_ = -1;
  std::atomic<bool> is_urgent_ = false;
  std::optional<std::int64_t> saves_until_read_back_;
  std::atomic<bool> is_state_misused_ = false;
  std::exception_ptr checksum_failure_;
  std::exception_ptr failure_;
  std::atomic<bool> busy_ = false;
  bool copying_ = false;  ///< As far as the training thread knows.

  std::mutex blocked_mutex_;
  seconds blocked_{};
  serial_executor checksummer_{"stint-checksum"};
};

saver::saver(any_store run, std::shared_ptr<copier> device, saver_options options)
    : pipeline_{std::make_shared<pipeline>(std::move(run), std::move(device), std::move(options))} {
}

void saver::prepare(const state_contents& whole, const mesh& ranks) {
  if (busy()) return;  // The next save plans for itself.
  await_copy();
  pipeline_->plan_for(whole, ranks, {});
  writer_.post([saves = pipeline_, bytes = pipeline_->plan_->bytes, held = whole.bytes()] {
    try {
      saves->area_.reserve(bytes, held);
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): the save tries again, and fails.
    }
  });
}

void saver::save(const state_contents& whole, const mesh& ranks, version at,
                 const std::vector<int>& writers) {
  const auto requested = clock::now();
  if (!version_named(checkpoint_name(at)) || at.generation < 0 || at.step < 0) {
    throw config_error{
        fmt::format("cannot save step {} of generation {}: a step is from 0 to "
                    "10^12 - 1, and a generation from 0 to 10^8 - 1",
                    at.step, at.generation)};
  }
  drain();
  newest_ = at;
  if (!pipeline_->begin(whole, ranks, at, writers, requested)) return;
  writer_.post([saves = pipeline_] { saves->write(); });
}

void saver::await_copy() noexcept { pipeline_->await_copy(); }

void saver::complete_last() {
  if (newest_ == version{} || busy() || has_failed()) return;
  pipeline_->busy_ = true;
  writer_.post([saves = pipeline_, writers = pipeline_->writers_] {
    saves->warn_on_failure(saves->at_, [&] {
      if (complete_if_written(saves->run_, saves->at_, writers)) saves->announce();
    });
    saves->busy_ = false;
  });
}

void saver::keep_one_through(std::int64_t step) { pipeline_->sound_step_ = step; }

void saver::make_urgent() { pipeline_->is_urgent_ = true; }

bool saver::busy() const { return pipeline_->busy_; }

bool saver::has_failed() const { return !busy() && pipeline_->failure_; }

void saver::throw_if_state_is_misused() const {
  if (pipeline_->is_state_misused_ && has_failed()) std::rethrow_exception(pipeline_->failure_);
}

void saver::flush() {
  drain();
  if (pipeline_->failure_) std::rethrow_exception(std::exchange(pipeline_->failure_, nullptr));
}

void saver::drain() const {
  const auto timeout = pipeline_->options_.timeout;
  if (writer_.drain(timeout)) return;
  throw storage_error{fmt::format("a write to {} has not finished in {:g} s",
                                  pipeline_->run_.locate(checkpoints_folder), timeout.count())};
}

}  // namespace stint::detail

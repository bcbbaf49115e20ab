#include <fmt/core.h>

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>

#include <stint/checkpoint/detail/publish.hpp>
#include <stint/checkpoint/detail/saver.hpp>
#include <stint/checkpoint/detail/shard_plan.hpp>

namespace stint::detail {

/// What the writer thread needs, kept alive by it if it has to be abandoned.
class saver::staging {
 public:
  struct request {
    version at;
    mesh ranks;
    std::vector<tensor_file> files;
    instant begun;
  };

  staging(any_store run, std::shared_ptr<copier> device, checkpointer_options options)
      : run_{std::move(run)}, device_{std::move(device)}, options_{std::move(options)} {
    if (options_.keep < 2) {
      throw config_error{fmt::format("at least 2 checkpoints must be kept, not {}", options_.keep)};
    }
  }

  const checkpointer_options& options() const { return options_; }
  std::string path() const { return run_.locate(checkpoints_folder); }
  bool busy() const { return busy_; }
  std::exception_ptr take_failure() { return std::exchange(failure_, nullptr); }

  void reserve(const std::vector<tensor_file>& files) {
    std::size_t bytes = 0;
    for (const auto& file : files) bytes += footprint(file);
    if (bytes <= capacity_) return;
    capacity_ = 0;
    memory_.reset();
    memory_ = device_->allocate_host(bytes);
    capacity_ = bytes;
  }

  void start_copy(const request& save) {
    reserve(save.files);
    auto* image = memory_.get();
    for (const auto& file : save.files) {
      file.place_in(image, [&](const block& each, std::byte* place) {
        if (each.on_host) {
          std::memcpy(place, each.data, each.bytes());
        } else {
          device_->enqueue(place, each.data, each.bytes());
        }
      });
      image += footprint(file);
    }
    const std::scoped_lock lock{mutex_};
    busy_ = copying_ = true;
    blocked_ = elapsed_since(save.begun);
  }

  void await_copy() {
    std::unique_lock lock{mutex_};
    if (!copying_) return;
    awaited_since_ = clock::now();
    copied_.wait(lock, [&] { return !copying_; });
  }

  void write(const request& save) noexcept {
    failure_ = nullptr;
    try {
      finish_copy();
      if (save.ranks.rank() == 0) report(save, "staged");
      store_everything(save);
    } catch (const std::exception& problem) {
      failure_ = std::current_exception();
      report(save, "failed", problem.what());
    }
    busy_ = false;
  }

 private:
  static std::size_t footprint(const tensor_file& file) {
    return round_up(file.bytes, tensor_file::alignment);
  }

  void finish_copy() {
    const scope_exit release{[&] {
      const std::scoped_lock lock{mutex_};
      if (awaited_since_) blocked_ += elapsed_since(*awaited_since_);
      awaited_since_.reset();
      copying_ = false;
      copied_.notify_all();
    }};
    device_->synchronize();
  }

  void store_everything(const request& save) {
    manifest receipt{save.at, save.ranks.size(), {}, options_.fingerprint};
    const auto* image = memory_.get();
    for (const auto& file : save.files) {
      receipt.files.push_back(store_shard(run_, save.at, file, {image, file.bytes}));
      image += footprint(file);
    }
    if (!hand_in(run_, receipt, save.ranks.rank())) return;
    report(save, "durable");
    try {
      if (options_.superseded && options_.superseded(save.at.generation)) return;
      remove_older(run_, save.at, options_.keep);
    } catch (const storage_error& problem) {
      emit({"warning", save.at.generation, {{"cause", std::string{problem.what()}}}});
    }
  }

  void report(const request& save, const std::string& status, const std::string& cause = {}) const {
    event news{"checkpoint", save.at.generation};
    news.fields["step"] = save.at.step;
    news.fields["status"] = status;
    news.fields["blocked_s"] = blocked_.count();
    news.fields["seconds"] = elapsed_since(save.begun).count();
    if (!cause.empty()) news.fields["cause"] = cause;
    emit(news);
  }

  void emit(const event& news) const {
    if (options_.on_event) options_.on_event(news);
  }

  any_store run_;
  std::shared_ptr<copier> device_;
  checkpointer_options options_;
  std::shared_ptr<std::byte> memory_;
  std::size_t capacity_ = 0;
  std::atomic<bool> busy_ = false;
  std::exception_ptr failure_;

  std::mutex mutex_;
  std::condition_variable copied_;
  bool copying_ = false;
  std::optional<instant> awaited_since_;
  seconds blocked_{};
};

saver::saver(any_store run, std::shared_ptr<copier> device, checkpointer_options options)
    : staging_{std::make_shared<staging>(std::move(run), std::move(device), std::move(options))} {}

void saver::prepare(const state_contents& whole, const mesh& ranks) {
  writer_.post([area = staging_, files = plan_shards(whole.blocks, ranks)] {
    try {
      area->reserve(files);
    } catch (const error&) {  // NOLINT(bugprone-empty-catch): the save tries again, and throws.
    }
  });
}

void saver::save(const state_contents& whole, const mesh& ranks, version at) {
  const auto begun = clock::now();
  staging::request save{at, ranks, plan_shards(whole.blocks, ranks), begun};
  drain();
  staging_->start_copy(save);
  writer_.post([area = staging_, save = std::move(save)] { area->write(save); });
}

void saver::await_copy() noexcept { staging_->await_copy(); }

bool saver::busy() const { return staging_->busy(); }

void saver::flush() {
  drain();
  if (const auto failure = staging_->take_failure()) std::rethrow_exception(failure);
}

void saver::drain() const {
  const auto timeout = staging_->options().timeout;
  if (writer_.drain(timeout)) return;
  throw storage_error{
      fmt::format("a write to {} has not finished in {:g} s", staging_->path(), timeout.count())};
}

}  // namespace stint::detail

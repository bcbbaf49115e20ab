#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/device/cpu.hpp>

namespace stint::detail {

/// Orders the calls of a `host` or `mpi` communicator. Each call runs in its turn on the stream
/// that it was queued on, and only after all earlier calls. The first failure cancels the rest.
///
/// The queues of a communicator and of all that were split from it are a family.
class call_queue : public std::enable_shared_from_this<call_queue> {
 public:
  /// `on_failure` is called at a failure, and again once the call that was running has returned.
  explicit call_queue(std::function<void(bool is_idle)> on_failure = {})
      : on_failure_{std::move(on_failure)} {}

  /// Runs `action` after all earlier calls, on the stream's thread or on one that waits for it. It
  /// is skipped after a failure.
  void enqueue(cpu::stream& stream, auto action) {
    std::unique_lock lock{mutex_};
    if (last_stream_ != stream.queue_) last_stream_ = stream.queue_;
    const auto ticket = issued_++;
    lock.unlock();
    stream.queue_->push_portable(
        [self = shared_from_this(), ticket, task = std::move(action)] {
          self->perform(ticket, std::cref(task));
        },
        this);
  }

  std::uint64_t take_ticket() {
    const std::scoped_lock lock{mutex_};
    return issued_++;
  }

  void perform(std::uint64_t ticket, const std::function<void()>& action) noexcept {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return failure_ || completed_ == ticket; });
    if (failure_) return;
    running_ = true;
    lock.unlock();
    const auto problem = exception_from(action);
    lock.lock();
    running_ = false;
    ++completed_;
    if (problem || failure_) fail(problem);
    changed_.notify_all();
  }

  /// Takes a queue that has had no call yet into this one's family.
  void adopt(call_queue& split) {
    const std::scoped_lock lock{family_->mutex};
    if (family_->queues.empty()) family_->queues.push_back(weak_from_this());
    std::erase_if(family_->queues, [](const auto& each) { return each.expired(); });
    family_->queues.push_back(split.weak_from_this());
    split.family_ = family_;
  }

  /// Blocks until no call uses, or will use, the caller's buffers, and throws the first failure.
  /// The exception may free the buffers of the family's other calls, so those are ended first.
  void wait() {
    help();
    const auto failure = drain();
    if (!failure) return;
    const auto family = open_family();
    for (const auto& each : family) each->cancel(failure);
    for (const auto& each : family) each->drain();
    std::rethrow_exception(failure);
  }

  void wait_for_family() {
    wait();
    for (const auto& each : open_family()) each->wait();
  }

  /// Aborts, and blocks until no action is running. No action starts afterwards.
  void close() noexcept {
    is_closed_ = true;
    abort();
    drain();
  }

  bool is_busy() {
    const std::scoped_lock lock{mutex_};
    return !failure_ && completed_ != issued_;
  }

  void abort() noexcept { cancel(std::make_exception_ptr(regroup{aborted})); }

  /// Lets the running call notice an abort while it waits for a peer.
  void throw_if_aborted() const {
    if (failed_) throw regroup{aborted};
  }

 private:
  static constexpr const char* aborted = "the communicator was aborted";

  struct relatives {
    std::mutex mutex;
    std::vector<std::weak_ptr<call_queue>> queues;
  };

  std::vector<std::shared_ptr<call_queue>> open_family() const {
    const std::scoped_lock lock{family_->mutex};
    std::vector<std::shared_ptr<call_queue>> open;
    for (const auto& each : family_->queues) {
      if (auto queue = each.lock(); queue && !queue->is_closed_) open.push_back(std::move(queue));
    }
    return open;
  }

  /// It leaves a queue alone that has failed, since `on_failure` does not outlive `close`.
  void cancel(const std::exception_ptr& problem) noexcept {
    const std::scoped_lock lock{mutex_};
    if (!failure_) fail(problem);
    changed_.notify_all();
  }

  void help() {
    std::unique_lock lock{mutex_};
    if (failure_ || completed_ == issued_) return;
    const auto stream = last_stream_;
    lock.unlock();
    if (stream) stream->help(this);
  }

  std::exception_ptr drain() noexcept {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [&] { return !running_ && (failure_ || completed_ == issued_); });
    return failure_;
  }

  void fail(const std::exception_ptr& problem) {
    if (!failure_) failure_ = problem;
    failed_ = true;
    if (on_failure_) on_failure_(!running_);
  }

  std::function<void(bool)> on_failure_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t issued_ = 0;
  std::uint64_t completed_ = 0;
  bool running_ = false;
  std::shared_ptr<stream_queue> last_stream_;
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> is_closed_ = false;
  std::shared_ptr<relatives> family_ = std::make_shared<relatives>();
};

}  // namespace stint::detail

#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <ctime>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <stint/core/detail/posix.hpp>

namespace scale {

using std::chrono::nanoseconds;

inline nanoseconds read_clock(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return std::chrono::seconds{time.tv_sec} + nanoseconds{time.tv_nsec};
}

/// A point in modelled time, and the waits on the longest chain that leads to it.
struct moment {
  nanoseconds time{};
  int tree_edges = 0;
  int rpc_round_trips = 0;
  int store_requests = 0;

  bool operator<(const moment& other) const { return time < other.time; }
};

/// What a rank has sent and received.
struct traffic {
  std::atomic<std::int64_t> rounds;
  std::atomic<std::int64_t> control_bytes;
  std::atomic<std::int64_t> rpc_requests;
  std::atomic<std::int64_t> rpc_bytes;
  std::atomic<std::int64_t> store_requests;
  std::atomic<std::int64_t> store_bytes;
};

/// Measures one rank, whose threads share a process with those of thousands of others.
///
/// It also keeps the rank's modelled clock, since wall time says nothing on an overloaded machine.
/// That clock advances with the processor time of all the rank's threads, as if it had one core,
/// and jumps ahead to the arrival of whatever the rank waits for.
class rank_meter {
  struct thread_record {
    pid_t id = 0;  ///< 0 until the thread runs.
    clockid_t clock{};
    nanoseconds excluded{};
    std::optional<nanoseconds> paused_at{};
    bool is_held = false;

    nanoseconds time() const {
      return id == 0 ? nanoseconds{} : (paused_at ? *paused_at : read_clock(clock)) - excluded;
    }
  };

 public:
  using thread_handle = std::list<thread_record>::iterator;

  /// The rank that the calling thread works for, or null.
  static rank_meter* current() { return current_; }

  /// Makes room for a thread that is about to start.
  thread_handle expect_thread() {
    const std::scoped_lock lock{mutex_};
    return threads_.emplace(threads_.end());
  }

  /// Counts the calling thread as the rank's while it lives.
  class attached {
   public:
    attached(rank_meter& meter, thread_handle thread) : meter_{&meter} {
      const std::scoped_lock lock{meter.mutex_};
      thread->id = ::gettid();
      ::pthread_getcpuclockid(::pthread_self(), &thread->clock);
      thread->excluded = read_clock(thread->clock);
      own_ = thread;
      current_ = &meter;
    }

    attached(const attached&) = delete;
    attached& operator=(const attached&) = delete;

    ~attached() {
      const std::scoped_lock lock{meter_->mutex_};
      meter_->of_ended_threads_ += own_->time();
      meter_->threads_.erase(own_);
      current_ = nullptr;
    }

   private:
    rank_meter* meter_;
  };

  /// Keeps the calling thread's time and memory from its rank, for work that is the benchmark's.
  class paused {
   public:
    paused() : meter_{std::exchange(current_, nullptr)} {
      if (meter_ == nullptr) return;
      const std::scoped_lock lock{meter_->mutex_};
      own_->paused_at = read_clock(own_->clock);
    }

    paused(const paused&) = delete;
    paused& operator=(const paused&) = delete;

    ~paused() {
      if (meter_ == nullptr) return;
      const std::scoped_lock lock{meter_->mutex_};
      own_->excluded += read_clock(own_->clock) - *std::exchange(own_->paused_at, std::nullopt);
      current_ = meter_;
    }

    /// Null on a thread of no rank's.
    rank_meter* meter() const { return meter_; }

   private:
    rank_meter* meter_;
  };

  void note_heap(std::int64_t change) {
    const auto live = heap_.fetch_add(change, std::memory_order_relaxed) + change;
    if (live > peak_heap_.load(std::memory_order_relaxed))
      peak_heap_.store(live, std::memory_order_relaxed);
  }

  std::int64_t heap() const { return heap_; }
  std::int64_t peak_heap() const { return peak_heap_; }
  traffic& counts() { return counts_; }

  /// In the present phase.
  nanoseconds processor_time() const {
    const std::scoped_lock lock{mutex_};
    return total_time() - before_phase_;
  }

  void begin_phase(nanoseconds start) {
    const std::scoped_lock lock{mutex_};
    before_phase_ = total_time();
    origin_ = {start - before_phase_};
    peak_heap_ = heap_.load();
    std::construct_at(&counts_);
  }

  moment now() const {
    const std::scoped_lock lock{mutex_};
    auto present = origin_;
    present.time += total_time();
    return present;
  }

  void advance_to(moment arrival) {
    const std::scoped_lock lock{mutex_};
    arrival.time -= total_time();
    origin_ = std::max(origin_, arrival);
  }

  /// Another rank has left something with this one, at that moment. The clock stays, since the rank
  /// may not have got to its own part yet. Gives the moment by which it has all that came so far.
  moment note_delivery(const moment& arrival) {
    const auto own = now();
    const std::scoped_lock lock{mutex_};
    last_delivery_ = std::max(last_delivery_, arrival);
    return std::max(last_delivery_, own);
  }

  /// The rank is about to pass on what may depend on the deliveries.
  void await_deliveries() { advance_to(note_delivery({})); }

  /// As `advance_to`, for a request of the calling thread. The thread is held until no other of the
  /// rank can run and no request ends earlier. So requests overlap in modelled time if the
  /// library has them under way together.
  void await(const moment& end) {
    std::unique_lock lock{mutex_};
    std::condition_variable turn;
    const auto mine = held_.emplace(end.time, &turn);
    own_->is_held = true;
    held_.begin()->second->notify_one();
    while (true) {
      turn.wait(lock, [&] { return held_.begin() == mine; });
      if (is_idle()) break;
      turn.wait_for(lock, std::chrono::microseconds{200});
    }
    own_->is_held = false;
    held_.erase(mine);
    if (!held_.empty()) held_.begin()->second->notify_one();
    lock.unlock();
    advance_to(end);
  }

 private:
  nanoseconds total_time() const {
    auto total = of_ended_threads_;
    for (const auto& each : threads_) total += each.time();
    return total;
  }

  static bool is_asleep(pid_t thread) {
    const auto path = "/proc/self/task/" + std::to_string(thread) + "/stat";
    const stint::detail::unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
    std::array<char, 48> start{};
    return ::read(file.get(), start.data(), start.size() - 1) > 0 &&
           std::string_view{start.data()}.find(") S") != std::string_view::npos;
  }

  /// A thread may wake one that has been looked at and fall asleep, but that takes it some time.
  bool is_idle() const {
    const auto before = total_time();
    const auto is_waiting = [](const thread_record& each) {
      return each.is_held || (each.id != 0 && is_asleep(each.id));
    };
    return std::ranges::all_of(threads_, is_waiting) && total_time() == before;
  }

  static inline thread_local rank_meter* current_ = nullptr;
  static inline thread_local thread_handle own_;

  std::atomic<std::int64_t> heap_ = 0;
  std::atomic<std::int64_t> peak_heap_ = 0;
  traffic counts_{};

  mutable std::mutex mutex_;
  std::list<thread_record> threads_;
  std::multimap<nanoseconds, std::condition_variable*> held_;
  nanoseconds of_ended_threads_{};
  nanoseconds before_phase_{};
  moment last_delivery_;
  moment origin_;  ///< What the clock would show without the processor time.
};

}  // namespace scale

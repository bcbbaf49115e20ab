#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include <stint/core/detail/parallel_tasks.hpp>

namespace stint::detail {

/// The threads on which a data set reads its store. They run lists of numbered reads, oldest list
/// first. A store call may hang and be abandoned, so a read must own all that it touches.
class read_pool {
  struct read_list {
    std::size_t count;
    std::function<void(std::size_t)> read;
    std::function<std::string(std::size_t)> path_of;
    std::size_t begun = 0;
    std::set<std::size_t> under_way{};
    std::exception_ptr failure{};
    std::atomic<bool> dropped = false;

    bool has_more() const { return begun < count && !failure && !dropped; }
    bool is_over() const { return failure || (begun == count && under_way.empty()); }
  };

 public:
  /// A handle to a list. Once the last copy is gone, no more of the list's reads begin.
  using ticket = std::shared_ptr<read_list>;

  read_pool(int threads, seconds timeout) : threads_{threads}, timeout_{timeout} {
    start_threads();
  }

  read_pool(const read_pool&) = delete;
  read_pool& operator=(const read_pool&) = delete;

  ~read_pool() {
    {
      const std::scoped_lock lock{shared_->mutex};
      retire_threads();
    }
    running_.await(deadline_after(std::min(timeout_, seconds{5})));
  }

  ticket start(std::size_t count, std::function<void(std::size_t)> read,
               std::function<std::string(std::size_t)> path_of) {
    // NOLINTNEXTLINE(modernize-make-shared): clang 15 cannot make an aggregate with parentheses.
    const std::shared_ptr<read_list> list{
        new read_list{count, std::move(read), std::move(path_of)}};
    {
      const std::scoped_lock lock{shared_->mutex};
      shared_->lists.push_back(list);
    }
    shared_->filled.notify_all();
    return {list.get(), [list](read_list* /*same*/) { list->dropped = true; }};
  }

  bool has_failed(const ticket& list) const {
    const std::scoped_lock lock{shared_->mutex};
    return list->failure != nullptr;
  }

  /// Throws the first failure of a read, or `storage_error` once a whole timeout has passed in
  /// which the list got no nearer to its end. New threads then take over from those that are stuck.
  void await(const ticket& list) {
    std::unique_lock lock{shared_->mutex};
    const auto progress = [&] {
      return list->begun == 0 ? shared_->finished : 2 * list->begun - list->under_way.size();
    };
    while (!list->is_over()) {
      const auto before = progress();
      const auto moved = [&] { return list->is_over() || progress() != before; };
      if (shared_->advanced.wait_until(lock, deadline_after(timeout_), moved)) continue;
      const auto stuck = list->under_way.empty() ? list->begun : *list->under_way.begin();
      retire_threads();
      start_threads();
      throw storage_error{
          fmt::format("the store has not answered for {:g} s while reading {}; check it, or raise "
                      "the data set's timeout",
                      timeout_.count(), list->path_of(stuck))};
    }
    if (list->failure) std::rethrow_exception(list->failure);
  }

 private:
  struct shared_state {
    std::mutex mutex;
    std::condition_variable filled;
    std::condition_variable advanced;
    std::deque<std::shared_ptr<read_list>> lists;
    std::size_t finished = 0;
    int epoch = 0;  ///< A thread exits once this differs from its value at the start.
  };

  void start_threads() {
    for (int i = 0; i < threads_; ++i) {
      running_.start("stint-data",
                     [shared = shared_, epoch = shared_->epoch] { serve(*shared, epoch); });
    }
  }

  void retire_threads() {
    ++shared_->epoch;
    shared_->filled.notify_all();
  }

  static void serve(shared_state& shared, int epoch) {
    std::unique_lock lock{shared.mutex};
    while (true) {
      shared.filled.wait(lock, [&] { return shared.epoch != epoch || !shared.lists.empty(); });
      if (shared.epoch != epoch) return;
      const auto list = shared.lists.front();
      if (!list->has_more()) {
        shared.lists.pop_front();
        continue;
      }
      const auto index = list->begun++;
      list->under_way.insert(index);
      shared.advanced.notify_all();
      lock.unlock();
      std::exception_ptr failure;
      try {
        list->read(index);
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      list->under_way.erase(index);
      if (!list->failure) list->failure = failure;
      ++shared.finished;
      shared.advanced.notify_all();
    }
  }

  int threads_;
  seconds timeout_;
  std::shared_ptr<shared_state> shared_ = std::make_shared<shared_state>();
  parallel_tasks running_;
};

}  // namespace stint::detail

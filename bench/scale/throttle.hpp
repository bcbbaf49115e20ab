#pragma once

#include <condition_variable>
#include <mutex>
#include <queue>

namespace scale {

/// Lets a few ranks work at a time, first come first served. If thousands did, their short-lived
/// threads and buffers would all exist at once, and their handshakes would run out of time.
class throttle {
 public:
  void enter() {
    std::unique_lock lock{mutex_};
    waiter self;
    waiting_.push(&self);
    admit();
    self.turn.wait(lock, [&] { return self.is_admitted; });
  }

  void leave() {
    const std::scoped_lock lock{mutex_};
    --working_;
    admit();
  }

  /// For when those at work are waiting for those that are not.
  void widen() {
    const std::scoped_lock lock{mutex_};
    if (!waiting_.empty()) width_ += usual_width;
    admit();
  }

  void narrow() {
    const std::scoped_lock lock{mutex_};
    width_ = usual_width;
  }

 private:
  static constexpr int usual_width = 8;

  struct waiter {
    std::condition_variable turn;
    bool is_admitted = false;
  };

  void admit() {
    for (; working_ < width_ && !waiting_.empty(); waiting_.pop(), ++working_) {
      waiting_.front()->is_admitted = true;
      waiting_.front()->turn.notify_one();
    }
  }

  std::mutex mutex_;
  std::queue<waiter*> waiting_;
  int width_ = usual_width;
  int working_ = 0;
};

}  // namespace scale

#pragma once

#include <functional>
#include <utility>

namespace stint {

/// Keeps something, such as a hook or pinned memory, registered until it is destroyed or reset.
/// Declare it after what it refers to.
class registration {
 public:
  registration() = default;
  explicit registration(std::function<void()> undo) : undo_{std::move(undo)} {}
  registration(registration&& other) noexcept : undo_{std::exchange(other.undo_, nullptr)} {}

  registration& operator=(registration&& other) noexcept {
    std::swap(undo_, other.undo_);
    return *this;
  }

  ~registration() { reset(); }

  void reset() noexcept {
    if (const auto undo = std::exchange(undo_, nullptr)) undo();
  }

 private:
  std::function<void()> undo_;
};

}  // namespace stint

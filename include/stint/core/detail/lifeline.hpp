#pragma once

#include <memory>

namespace stint::detail {

/// Tells whether the object that contains it still exists. It stays behind in a move.
class lifeline {
 public:
  lifeline() = default;
  lifeline(lifeline&& /*other*/) noexcept {}
  lifeline& operator=(lifeline&& /*other*/) noexcept { return *this; }
  ~lifeline() = default;

  std::weak_ptr<const void> watch() const {
    if (!token_) token_ = std::make_shared<char>();
    return token_;
  }

 private:
  mutable std::shared_ptr<const void> token_;
};

}  // namespace stint::detail

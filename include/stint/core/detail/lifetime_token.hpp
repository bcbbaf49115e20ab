#pragma once

#include <memory>

namespace stint::detail {

/// A member by which others can tell whether its object, such as a state, still exists. A move
/// leaves it with the old object.
class lifetime_token {
 public:
  lifetime_token() = default;
  lifetime_token(lifetime_token&& /*other*/) noexcept {}
  lifetime_token& operator=(lifetime_token&& /*other*/) noexcept { return *this; }
  ~lifetime_token() = default;

  std::weak_ptr<const void> watch() const {
    if (!token_) token_ = std::make_shared<char>();
    return token_;
  }

 private:
  mutable std::shared_ptr<const void> token_;
};

}  // namespace stint::detail

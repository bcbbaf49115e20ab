#pragma once

#include <memory>

namespace stint::detail {

/// A member by which others can tell whether its object, such as a state, still exists. A move
/// or a copy leaves it with the old object.
class lifetime_token {
 public:
  lifetime_token() = default;
  lifetime_token(const lifetime_token& /*other*/) noexcept {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment, cert-oop54-cpp): it does nothing.
  lifetime_token& operator=(const lifetime_token& /*other*/) noexcept { return *this; }
  ~lifetime_token() = default;

  std::weak_ptr<const void> watch() const {
    if (!token_) token_ = std::make_shared<char>();
    return token_;
  }

 private:
  mutable std::shared_ptr<const void> token_;
};

}  // namespace stint::detail

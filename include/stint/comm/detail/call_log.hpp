#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include <stint/comm/detail/signature.hpp>

namespace stint::detail {

/// The collectives that a rank has called on one communicator in the current step. Any thread may
/// use it.
class call_log {
 public:
  void note(const call& request) {
    const auto made = signature::of(request, request.in.count() > 0 ? request.in : request.out);
    const std::scoped_lock lock{mutex_};
    ++total_;
    last_ = made;
    if (request.kind != call_kind::send_receive) append(made.text());
  }

  /// For `commit` and `finish`, which are collective on every communicator.
  void close_with(const std::string& name) {
    const std::scoped_lock lock{mutex_};
    append(name);
  }

  void clear() {
    const std::scoped_lock lock{mutex_};
    first_calls_.clear();
    digest_ = 0;
  }

  struct summary {
    std::uint64_t total;  ///< Ever, with sends and receives.
    std::uint64_t digest;
    signature last;
  };

  summary summarise() const {
    const std::scoped_lock lock{mutex_};
    return {total_, digest_, last_};
  }

  std::vector<std::string> first_calls() const {
    const std::scoped_lock lock{mutex_};
    return first_calls_;
  }

  /// FNV-1a, which is the same in every build.
  static std::uint64_t mix(std::uint64_t digest, const std::string& text) {
    for (const char each : text + ";") {
      digest = (digest ^ static_cast<unsigned char>(each)) * 0x100000001b3;
    }
    return digest;
  }

 private:
  static constexpr std::size_t most_kept = 4096;

  void append(std::string text) {
    digest_ = mix(digest_, text);
    if (first_calls_.size() < most_kept) first_calls_.push_back(std::move(text));
  }

  mutable std::mutex mutex_;
  std::uint64_t total_ = 0;
  std::uint64_t digest_ = 0;
  signature last_;
  std::vector<std::string> first_calls_;
};

}  // namespace stint::detail

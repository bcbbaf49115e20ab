#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include <stint/comm/detail/signature.hpp>

namespace stint::detail {

/// The flight recorder's log for one communicator: the last few calls, for dumps, and a digest of
/// this step's collectives, by which ranks find that their calls differ. Any thread may use it.
class call_log {
 public:
  void note(const call& request) {
    const auto made = signature::of(request, request.in.count() > 0 ? request.in : request.out);
    const std::scoped_lock lock{mutex_};
    recent_[total_++ % recent_.size()] = made;
    if (request.kind != call_kind::send_receive) append(made.text());
  }

  /// Records `commit` or `finish`, which count as a collective on every communicator.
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
    std::uint64_t total;  ///< All calls so far, including sends and receives.
    std::uint64_t digest;
    signature last;
  };

  summary summarise() const {
    const std::scoped_lock lock{mutex_};
    return {total_, digest_, recent_[(total_ - 1) % recent_.size()]};
  }

  /// The last few calls, oldest first, each with its number on this communicator.
  std::vector<std::string> recent_calls() const {
    const std::scoped_lock lock{mutex_};
    std::vector<std::string> calls;
    for (auto number = total_ - std::min<std::uint64_t>(total_, recent_.size()); number < total_;
         ++number) {
      calls.push_back("#" + std::to_string(number + 1) + " " +
                      recent_[number % recent_.size()].text());
    }
    return calls;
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
  std::array<signature, 4> recent_{};
  std::vector<std::string> first_calls_;
};

}  // namespace stint::detail

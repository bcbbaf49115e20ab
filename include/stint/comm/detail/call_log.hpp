#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/signature.hpp>

namespace stint::detail {

/// The flight recorder's log for one communicator: the last few calls, for dumps, and digests of
/// this step's collectives and transfers, by which ranks find that their calls differ. Any thread
/// may use it.
class call_log {
 public:
  /// The step's transfers with one peer in one direction. Both ends should have the same.
  struct transfer_totals {
    std::uint64_t messages = 0;
    std::uint64_t bytes = 0;
    std::uint64_t digest = 0;  ///< Of their sizes, in order.

    void add(std::size_t size) {
      ++messages;
      bytes += size;
      digest = extend_digest(digest, size);
    }
  };

  /// By the peer's rank.
  struct transfers {
    std::map<int, transfer_totals> sent;
    std::map<int, transfer_totals> received;
  };

  void note(const operation& request) {
    auto made = signature::of(request);
    const std::scoped_lock lock{mutex_};
    if (made.is_pairwise) {
      for (const auto& [data, to] : request.sends) transfers_.sent[to].add(data.bytes());
      for (const auto& [data, from] : request.receives) transfers_.received[from].add(data.bytes());
    }
    if (request.kind == call_kind::send_receive) {
      const const_view shown = request.in.count() > 0 ? request.in : const_view{request.out};
      made = made.with(shown.bytes(), shown.type());
    } else {
      digest_ = extend_digest(digest_, made.digest());
      if (first_calls_.size() < most_kept) first_calls_.push_back(made);
    }
    recent_[total_++ % recent_.size()] = made;
  }

  /// Records `commit` or `finish`, which count as a collective on every communicator.
  void close_with(const std::string& name) {
    const std::scoped_lock lock{mutex_};
    digest_ = mix(digest_, name);
    if (first_calls_.size() < most_kept) closings_.emplace_back(first_calls_.size(), name);
  }

  void clear() {
    const std::scoped_lock lock{mutex_};
    first_calls_.clear();
    closings_.clear();
    transfers_ = {};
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

  transfers step_transfers() const {
    const std::scoped_lock lock{mutex_};
    return transfers_;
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
    std::vector<std::string> calls;
    calls.reserve(first_calls_.size() + closings_.size());
    for (const auto& each : first_calls_) calls.push_back(each.text());
    for (std::ptrdiff_t inserted = 0; const auto& [place, name] : closings_) {
      calls.insert(calls.begin() + static_cast<std::ptrdiff_t>(place) + inserted++, name);
    }
    return calls;
  }

  static std::uint64_t mix(std::uint64_t digest, const std::string& text) {
    for (const char each : text) digest = extend_digest(digest, static_cast<unsigned char>(each));
    return extend_digest(digest, text.size());
  }

 private:
  static constexpr std::size_t most_kept = 4096;

  mutable std::mutex mutex_;
  std::uint64_t total_ = 0;
  std::uint64_t digest_ = 0;
  std::array<signature, 4> recent_{};
  std::vector<signature> first_calls_;
  std::vector<std::pair<std::size_t, std::string>> closings_;  ///< Each after so many calls.
  transfers transfers_;
};

}  // namespace stint::detail

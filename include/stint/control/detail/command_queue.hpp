#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

#include <stint/control/detail/command.hpp>

namespace stint::detail {

/// Holds operators' commands until the training thread comes to a commit. Any thread may call.
class command_queue {
 public:
  using stage = command_status::stage;

  /// Submitting a command again only asks how it stands, and renews its lease.
  command_status submit(const command& given) {
    const std::scoped_lock lock{mutex_};
    auto* known = find(given.id);
    if (known == nullptr) {
      if (entries_.size() == remembered) entries_.pop_front();
      known = &entries_.emplace_back(entry{given});
    }
    known->expires = deadline_after(seconds{given.lease});
    known->is_delivered = true;
    delivered_.notify_all();
    return known->status;
  }

  /// Waits until the sender has the last status, or it would give the command to another process.
  void await_delivery(std::uint64_t id) {
    std::unique_lock lock{mutex_};
    delivered_.wait_for(lock, seconds{1},
                        [&] { return find(id) == nullptr || find(id)->is_delivered; });
  }

  bool knows(std::uint64_t id) {
    const std::scoped_lock lock{mutex_};
    return find(id) != nullptr;
  }

  /// For the next vote. One that the last vote has passed over waits again.
  std::optional<command> propose() {
    const std::scoped_lock lock{mutex_};
    put_back(stage::proposed);
    for (auto& each : entries_) {
      if (each.status.now != stage::waiting || clock::now() >= each.expires) continue;
      each.status.now = stage::proposed;
      return each.given;
    }
    return std::nullopt;
  }

  /// A command that was submitted elsewhere is ignored.
  void report(std::uint64_t id, command_status status) {
    const std::scoped_lock lock{mutex_};
    if (auto* known = find(id)) *known = {known->given, known->expires, std::move(status)};
  }

  /// What a generation's end has cut short is done again.
  void reopen() {
    const std::scoped_lock lock{mutex_};
    put_back(stage::proposed);
    put_back(stage::under_way);
  }

 private:
  static constexpr std::size_t remembered = 64;

  struct entry {
    command given;
    instant expires{};
    command_status status{};
    bool is_delivered = false;
  };

  entry* find(std::uint64_t id) {
    const auto found = std::ranges::find(entries_, id, [](auto& each) { return each.given.id; });
    return found != entries_.end() ? &*found : nullptr;
  }

  void put_back(stage from) {
    for (auto& each : entries_) {
      if (each.status.now == from) each.status = {};
    }
  }

  std::mutex mutex_;
  std::condition_variable delivered_;
  std::list<entry> entries_;
};

}  // namespace stint::detail

#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <stint/core/detail/json.hpp>
#include <stint/core/time.hpp>

namespace stint::detail {

/// What an operator asks of a process. It answers the first two itself; the others take a vote.
enum class order_kind : std::uint8_t { ping, dump, save, stop, evict, roll_back };

struct order {
  order_kind kind = order_kind::ping;
  std::uint64_t id = 0;
  std::string by{};
  double patience = 0;  ///< The seconds after which it lapses, if it has not been begun.
  std::string host{};   ///< In a ping, a key that the process is asked to look for in its store.
  std::int64_t step = 0;
  flat_range skip{};
};

struct order_status {
  /// Only one that is `waiting` can lapse. `proposed` lasts from its vote until it is reported on.
  enum class stage : std::uint8_t { waiting, under_way, done, refused, failed, proposed };

  stage now = stage::waiting;
  std::int64_t step = 0;
  std::string cause{};
};

template <class Io>
void fields(Io io, order& wish) {
  io("kind", wish.kind);
  io("id", wish.id);
  io("by", wish.by);
  io("patience", wish.patience);
  io("host", wish.host);
  io("step", wish.step);
  io("skip", wish.skip);
}

template <class Io>
void fields(Io io, order_status& status) {
  io("now", status.now);
  io("step", status.step);
  io("cause", status.cause);
}

/// Holds orders until the training thread comes to a commit. Any thread may call.
class command_queue {
 public:
  using stage = order_status::stage;

  /// Handing an order in again only asks how it stands, and renews its patience.
  order_status hand_in(const order& wish) {
    const std::scoped_lock lock{mutex_};
    auto* known = find(wish.id);
    if (known == nullptr) {
      if (entries_.size() == remembered) entries_.pop_front();
      known = &entries_.emplace_back(entry{wish});
    }
    known->lapses = deadline_after(seconds{wish.patience});
    known->is_heard = true;
    heard_.notify_all();
    return known->status;
  }

  /// Lest a process that is about to exit leave the sender to give the order again.
  void await_hearing(std::uint64_t id) {
    std::unique_lock lock{mutex_};
    heard_.wait_for(lock, seconds{1}, [&] { return find(id) == nullptr || find(id)->is_heard; });
  }

  bool knows(std::uint64_t id) {
    const std::scoped_lock lock{mutex_};
    return find(id) != nullptr;
  }

  /// For the next vote. One that the last vote has passed over waits again.
  std::optional<order> propose() {
    const std::scoped_lock lock{mutex_};
    put_back(stage::proposed);
    for (auto& each : entries_) {
      if (each.status.now != stage::waiting || clock::now() >= each.lapses) continue;
      each.status.now = stage::proposed;
      return each.wish;
    }
    return std::nullopt;
  }

  /// An order that was handed in elsewhere is ignored.
  void report(std::uint64_t id, order_status status) {
    const std::scoped_lock lock{mutex_};
    if (auto* known = find(id)) *known = {known->wish, known->lapses, std::move(status)};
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
    order wish;
    instant lapses{};
    order_status status{};
    bool is_heard = false;
  };

  entry* find(std::uint64_t id) {
    const auto found = std::ranges::find(entries_, id, [](auto& each) { return each.wish.id; });
    return found != entries_.end() ? &*found : nullptr;
  }

  void put_back(stage from) {
    for (auto& each : entries_) {
      if (each.status.now == from) each.status = {};
    }
  }

  std::mutex mutex_;
  std::condition_variable heard_;
  std::list<entry> entries_;
};

}  // namespace stint::detail

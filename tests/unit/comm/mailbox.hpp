#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stint/stint.hpp>
#include <string>
#include <tuple>
#include <vector>

namespace test {

/// A whole communicator from the public API alone, for ranks that are threads of one process.
/// Every call is made of messages.
class mailbox : public stint::collectives<mailbox, stint::cpu::stream> {
 public:
  using device_type = stint::cpu;

  mailbox(const stint::bootstrap& setup, const stint::cpu& /*device*/)
      : mailbox{setup.exchange(std::to_string(++groups)).at(0), setup.rank, setup.size, setup} {}

  static stint::cpu device() { return {}; }

  mailbox split(int color, int key) {
    const std::array mine{color, key, rank()};
    std::vector<int> all(3 * static_cast<std::size_t>(size()));
    stint::cpu::stream stream;
    all_gather(mine, all, stream);
    wait();
    int below = 0;
    int members = 0;
    for (std::size_t at = 0; at < all.size(); at += 3) {
      if (all[at] != color) continue;
      ++members;
      below += std::array{all[at], all[at + 1], all[at + 2]} < mine ? 1 : 0;
    }
    const auto name = line_->name + "/" + std::to_string(++splits_) + "/" + std::to_string(color);
    return {name, below, members, line_->limits};
  }

  void wait() {
    std::unique_lock lock{mutex};
    changed.wait(lock, [&] { return line_->pending == 0; });
    if (line_->has_failed) throw stint::regroup{"the mailbox was aborted, or timed out"};
  }

  void abort() noexcept { line_->fail(); }

  bool is_busy() const {
    const std::scoped_lock lock{mutex};
    return line_->pending > 0;
  }

 private:
  friend collectives;

  using letter = std::vector<std::byte>;

  static inline std::atomic<int> groups = 0;
  static inline std::mutex mutex;
  static inline std::condition_variable changed;
  static inline std::map<std::tuple<std::string, int, int>, std::deque<letter>> boxes;

  /// What the tasks on a stream share with the communicator, which may move.
  struct line {
    std::string name;
    int rank;
    int size;
    stint::bootstrap limits;
    int pending = 0;
    bool has_failed = false;
    std::stop_callback<std::function<void()>> on_stop{limits.stop, [this] { fail(); }};

    void fail() {
      const std::scoped_lock lock{mutex};
      has_failed = true;
      changed.notify_all();
    }

    void post(stint::const_view data, int to) const {
      boxes[{name, rank, to}].emplace_back(data.data(), data.data() + data.bytes());
      changed.notify_all();
    }

    /// Into `out`, or added to it by `op`.
    void take(std::unique_lock<std::mutex>& lock, stint::view out, int from,
              std::optional<stint::reduction> op = {}) {
      auto& box = boxes[{name, from, rank}];
      const auto can_go_on = [&] { return has_failed || !box.empty(); };
      if (!changed.wait_for(lock, limits.timeout, can_go_on)) has_failed = true;
      if (has_failed) return;
      if (op) {
        stint::with_element_type(out.type(),
                                 [&]<class T>(T /*zero*/) { combine<T>(out, box.front(), *op); });
      } else {
        std::ranges::copy(box.front(), out.data());
      }
      box.pop_front();
    }

    void perform(const stint::call& request) {
      std::unique_lock lock{mutex};
      if (!has_failed) exchange(lock, request);
      --pending;
      changed.notify_all();
    }

    void exchange(std::unique_lock<std::mutex>& lock, const stint::call& request) {
      using enum stint::call_kind;
      const auto& [kind, in, out, op, to, from] = request;
      const auto part = [&](auto whole, int peer) {
        const auto count = whole.count() / static_cast<std::size_t>(size);
        return whole.slice(count * static_cast<std::size_t>(peer), count);
      };
      for (int peer = 0; peer < size; ++peer) {
        if (kind == send_receive ? peer != to : kind == broadcast && rank != from) continue;
        post(kind == reduce_scatter || kind == all_to_all ? part(in, peer) : in, peer);
      }
      for (int peer = 0; peer < size; ++peer) {
        if ((kind == send_receive || kind == broadcast) && peer != from) continue;
        const bool adds = (kind == all_reduce || kind == reduce_scatter) && peer > 0;
        take(lock, kind == all_gather || kind == all_to_all ? part(out, peer) : out, peer,
             adds ? std::optional{op} : std::nullopt);
      }
    }
  };

  mailbox(std::string name, int rank, int size, const stint::bootstrap& limits)
      : collectives{rank, size}, line_{new line{std::move(name), rank, size, limits}} {}

  template <class T>
  static void combine(stint::view into, const letter& more, stint::reduction op) {
    using wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
    auto* sums = reinterpret_cast<T*>(into.data());
    for (std::size_t i = 0; i < into.count(); ++i) {
      const auto one = static_cast<wide>(sums[i]);
      const auto other = static_cast<wide>(reinterpret_cast<const T*>(more.data())[i]);
      const auto pick = op == stint::reduction::min ? std::min(one, other) : std::max(one, other);
      sums[i] = op == stint::reduction::sum ? static_cast<T>(one + other) : static_cast<T>(pick);
    }
  }

  void enqueue(const stint::call& request, stint::cpu::stream& stream) {
    const std::scoped_lock lock{mutex};
    ++line_->pending;
    stream.enqueue([shared = line_, request] { shared->perform(request); });
  }

  std::shared_ptr<line> line_;
  int splits_ = 0;
};

static_assert(stint::communicator<mailbox>);

}  // namespace test

#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include <stint/core/version.hpp>
#include <stint/elastic/detail/protocol.hpp>
#include <stint/elastic/detail/records.hpp>

// The real protocol and records in a simulated world: time, network, store and training loop.
namespace simulation {

using namespace stint::detail;
using stint::seconds;

struct memory_store {
  using key_type = const std::string&;
  using bytes_type = std::span<const std::byte>;

  std::shared_ptr<std::map<std::string, std::string>> objects =
      std::make_shared<std::map<std::string, std::string>>();

  bool create(key_type key, bytes_type bytes, stint::readers /*who*/) const {
    if (objects->contains(key)) return false;
    append(key, bytes);
    return true;
  }
  void replace(key_type key, bytes_type bytes) const {
    remove(key);
    append(key, bytes);
  }
  void append(key_type key, bytes_type bytes) const {
    (*objects)[key].append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  std::optional<std::size_t> read(key_type key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    if (!objects->contains(key)) return std::nullopt;
    return objects->at(key).copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
  }
  std::optional<std::uint64_t> size(key_type key) const {
    return objects->contains(key) ? std::optional{objects->at(key).size()} : std::nullopt;
  }
  std::vector<std::string> list(key_type folder) const {
    std::vector<std::string> names;
    for (const auto& [key, bytes] : *objects) {
      if (key.starts_with(folder + "/")) names.push_back(key.substr(folder.size() + 1));
    }
    return names;
  }
  void remove(key_type key) const { objects->erase(key); }
  static std::string locate(key_type key) { return key; }
};

struct scenario {
  unsigned seed = 0;
  /// Plants a bug: coordinators forget what the survivors saw.
  bool drop_settlements = false;
};

/// Runs one job through crashes, freezes, delays and store errors.
class world {
 public:
  explicit world(scenario plan) : plan_{plan}, random_{plan.seed} {
    shape_.ranks = 2 + pick(6);
    shape_.fan_out = 1 + pick(4);
    shape_.heartbeat_timeout = seconds{0.3};
    shape_.join_timeout = seconds{2};
    for (int i = pick(2) + shape_.ranks; i > 0; --i) spawn();
    for (int i = 1 + pick(6); i > 0; --i) after(between(0, 1), [this] { disturb(); });
  }

  /// The first broken promise, or nothing.
  std::string run() {
    const auto is_busy = [](const auto& each) { return each.second->alive && !each.second->done; };
    while (violation_.empty() && std::ranges::any_of(nodes_, is_busy)) {
      auto next = agenda_.extract(agenda_.begin());
      now_ = next.key();
      if (now_ > deadline_after(seconds{60}, start)) return "the job stalled";
      next.mapped()();
    }
    return violation_.empty() && !completed_ ? "the job ended without its last step" : violation_;
  }

  int settlements() const { return settlements_; }

 private:
  static constexpr std::int64_t steps = 40;
  static constexpr instant start{std::chrono::hours{1}};

  /// A process: the protocol's surroundings, and a loop that restores, steps and finishes.
  struct node final : protocol_io {
    node(world& in, process_id identity)
        : home{&in}, id{identity}, machine{*this, {{identity}, 0, "", "launch"}, in.shape_, 1} {}

    /// Runs on this process's clock: late if it is frozen, never if it is dead.
    void later(double delay, const std::function<void()>& action) {
      home->after(delay, [this, action] {
        if (!alive || done) return;
        backlog.push_back(action);
        catch_up();
      });
    }

    void catch_up() {
      for (; alive && !done && !frozen && !backlog.empty(); backlog.pop_front()) {
        machine.at(home->now_);
        backlog.front()();
      }
    }

    void tick() {
      machine.on_tick();
      later(0.02, [this] { tick(); });
    }

    void send(const contact& to, const message& content) override {
      auto sent = content;
      if (auto* answer = std::get_if<welcome>(&sent); answer && home->plan_.drop_settlements) {
        answer->settlement.reset();
      }
      auto* peer = home->nodes_.at(to.id).get();
      if (!peer->alive || peer->done) return lose(peer->id, 0.001);
      peer->linked.insert(id);
      linked.insert(peer->id);
      // What is still under way at a crash is lost, so some peers get a verdict and some do not.
      const double delay = in_order(arrivals[to.id], home->between(0.0001, 0.004));
      const auto arrival = arrivals[to.id];
      peer->later(delay, [=, this] {
        if (alive || arrival < died_at) peer->machine.on_message(id, sent);
      });
    }

    void lose(process_id peer, double delay) {
      later(delay, [this, peer] { machine.on_lost(peer, "closed"); });
    }

    void hang_up() {
      for (const auto peer : linked)
        home->nodes_.at(peer)->lose(id, in_order(arrivals[peer], 0.001));
    }

    double in_order(instant& last, double delay) const {
      last =
          std::max(deadline_after(seconds{1e-6}, last), deadline_after(seconds{delay}, home->now_));
      return seconds{last - home->now_}.count();
    }

    /// The store may fail before it acts, or act and lose its reply.
    void ask(const std::function<std::function<void()>()>& question) {
      later(in_order(store_free, home->between(0.0005, 0.02)), [this, question] {
        const int luck = home->pick(30);
        const auto reply = luck == 0 ? nullptr : question();
        later(0.001, luck > 1 ? reply : [this] { machine.on_store_error("simulated"); });
      });
    }

    void take_survey() override {
      ask([this] {
        return [this, run = home->records_.take_survey()] { machine.on_survey(run); };
      });
    }
    void try_claim(const claim& mine) override {
      ask([this, mine] {
        return [this, mine, previous = home->records_.try_claim(mine)] {
          machine.on_claimed(mine.generation, previous);
        };
      });
    }
    void try_seal(const roster& all) override {
      ask([this, all] {
        return [this, all, won = home->records_.try_seal(all)] {
          machine.on_sealed(all.generation, won);
        };
      });
    }
    void record_finish(std::int64_t generation) override {
      later(0.005, [this, generation] {
        home->records_.record_finish(generation);
        machine.on_finish_recorded();
      });
    }
    void beat() override { home->records_.beat(); }

    void seated(const roster& all, int rank) override {
      if (confirmed_in < all.at(rank).since) held.reset();
      joined = all.generation;
      if (!voting) proceed();
    }
    void ended(std::int64_t generation, const fault& /*why*/) override { last_ended = generation; }

    void proceed() {
      voting = true;
      later(home->between(0.001, 0.02), [this] {
        voted_in = joined;
        const auto text =
            held ? std::to_string(held->generation) + " " + std::to_string(held->step) : "";
        kind = state().step < steps ? round_kind::step : round_kind::finish;
        if (confirmed_in != joined) kind = round_kind::exchange;
        machine.vote(joined, kind, text);
      });
    }

    void settled(const std::optional<tally>& votes) override {
      voting = false;
      if (votes) {
        if (last_ended == voted_in && kind == round_kind::step) ++home->settlements_;
        apply(*votes);
      }
      if (joined > last_ended && (!votes || kind != round_kind::finish)) proceed();
    }

    void apply(const tally& votes) {
      auto states = votes.distinct();
      if (kind == round_kind::exchange) std::erase(states, "");
      // Survivors that differ mean that a step was applied by some of them only.
      if (states.size() > 1)
        home->violation_ = "members hold both " + states[0] + " and " + states[1];
      if (kind == round_kind::step) held = {voted_in, state().step + 1};
      if (kind == round_kind::finish) home->completed_ = true;
      if (kind == round_kind::exchange) {
        auto& newest = held.emplace(stint::version{voted_in, 0});
        if (!states.empty()) std::istringstream{states[0]} >> newest.generation >> newest.step;
      }
      confirmed_in = voted_in;
    }

    stint::version state() const { return held.value_or(stint::version{}); }

    void finished() override {
      done = true;
      hang_up();
    }
    void failed(const std::exception_ptr& /*why*/) override {
      home->violation_ = "a process gave up";
    }
    void evicted(const std::string& why) override { home->violation_ = why; }
    void report(stint::event /*news*/) override {}

    world* home;
    process_id id;
    protocol machine;
    bool alive = true;
    bool done = false;
    bool frozen = false;
    instant died_at;
    std::deque<std::function<void()>> backlog;
    std::set<process_id> linked;
    std::map<process_id, instant> arrivals;
    instant store_free;

    std::int64_t joined = 0;
    std::int64_t last_ended = 0;
    std::int64_t voted_in = 0;
    std::int64_t confirmed_in = 0;
    bool voting = false;
    round_kind kind = round_kind::exchange;
    std::optional<stint::version> held;
  };

  int pick(int choices) { return static_cast<int>(random_() % static_cast<unsigned>(choices)); }
  double between(double low, double high) { return low + (high - low) * pick(10'000) / 10'000; }

  void after(double delay, std::function<void()> action) {
    agenda_.emplace(deadline_after(seconds{delay}, now_), std::move(action));
  }

  void spawn() {
    const process_id id = nodes_.size() + 1;
    auto* fresh = (nodes_[id] = std::make_unique<node>(*this, id)).get();
    fresh->later(between(0, 0.1), [fresh] { fresh->tick(); });
  }

  void disturb() {
    std::vector<node*> living;
    for (const auto& [id, each] : nodes_) {
      if (each->alive && !each->done && !each->frozen) living.push_back(each.get());
    }
    if (living.empty()) return;
    auto* victim = living[static_cast<std::size_t>(pick(static_cast<int>(living.size())))];
    if (pick(3) == 0) after(between(0, 0.03), [this] { disturb(); });
    if (pick(4) == 0) {
      victim->frozen = true;
      return after(between(0.05, 1.5), [victim] {
        victim->frozen = false;
        victim->catch_up();
      });
    }
    victim->alive = false;
    victim->died_at = now_;
    victim->hang_up();
    spawn();
  }

  scenario plan_;
  std::mt19937 random_;
  job_shape shape_;
  instant now_ = start;
  std::multimap<instant, std::function<void()>> agenda_;
  generation_records records_{memory_store{}};
  std::map<process_id, std::unique_ptr<node>> nodes_;
  std::string violation_;
  bool completed_ = false;
  int settlements_ = 0;
};

}  // namespace simulation

#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/core/mesh.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// Keeps the position of random generators that are seeded together, such as the CPU's and the
/// GPU's default ones, in a state.
///
/// Ranks with equal seeds share one sequence. Their shares of a batch may use up different amounts
/// of it, so each commit moves them to the first rank's position. Ranks with different seeds keep
/// their own sequences, which a replicated state cannot hold, so a restore gives them new ones.
class random_sequence {
 public:
  /// What `get_state` gives for each generator, one after the other.
  using position_bytes = std::array<std::uint8_t, 5120>;

  struct record {
    position_bytes position;
    std::uint64_t seed;
    std::uint64_t starting_seed;
  };

  /// Summed over the ranks before each commit, as 64-bit words.
  struct summary {
    record first;  ///< Zero on all but the first rank.
    std::uint64_t seed_digest;
  };

  random_sequence(state& whole, const std::string& name, std::vector<at::Generator> generators)
      : generators_{std::move(generators)} {
    note_starting_values();
    whole.add_small(name, held_);
    // Ranks with their own seeds differ in it, and `recall` sees to them.
    state_access::of(whole).small_values.at(name).value_bits.clear();
  }

  random_sequence(const random_sequence&) = delete;
  random_sequence& operator=(const random_sequence&) = delete;
  ~random_sequence() = default;

  /// Before the first restore.
  void note_starting_values() {
    starting_ = {position(), seed(), seed()};
    held_.first = starting_;
  }

  /// After a restore.
  void recall(std::int64_t step, int rank) {
    marked_seed_.reset();
    if (step == 0) return move_to(starting_.position);
    const bool is_shared = held_.seeds == sharing::unknown
                               ? held_.first.starting_seed == starting_.seed
                               : held_.seeds == sharing::equal;
    is_shared || rank == 0 ? move_to(held_.first.position) : branch_off(step, rank);
    toggle_mark();
    marked_seed_ = seed();
  }

  summary summarise(int rank) {
    const auto marked = std::exchange(marked_seed_, std::nullopt);
    is_reseeded_ = marked && marked != seed();
    if (marked && !is_reseeded_) toggle_mark();
    summary mine{.first = {}, .seed_digest = seed_digest()};
    if (rank == 0) mine.first = {position(), seed(), starting_.seed};
    return mine;
  }

  /// A loop that seeds once in each generation would repeat its numbers after every restore. It is
  /// put back to where it had come.
  void follow(const summary& sum, std::int64_t step, const mesh& ranks) {
    const bool has_rewound = is_reseeded_ && sum.first.seed == held_.first.seed;
    const bool is_shared = sum.seed_digest == seed_digest() * static_cast<unsigned>(ranks.size());
    if (ranks.size() > 1) held_.seeds = is_shared ? sharing::equal : sharing::different;
    if (!has_rewound) held_.first = sum.first;
    if (is_shared || ranks.rank() == 0) {
      move_to(held_.first.position);
    } else if (has_rewound) {
      branch_off(step, ranks.rank());
    }
    before_update_ = position();
  }

  /// Takes in what the update has drawn.
  void note_update() {
    if (const auto now = position(); now != before_update_) {
      held_.first = {now, seed(), held_.first.starting_seed};
    }
  }

 private:
  /// It stays `unknown` for as long as the run has had one rank.
  // NOLINTNEXTLINE(performance-enum-size): a smaller one would leave padding in the state.
  enum class sharing : std::uint64_t { unknown, equal, different };

  std::uint64_t seed() const { return generators_.front().current_seed(); }

  std::uint64_t seed_digest() const {
    const std::array words{seed()};
    return hash_of(std::as_bytes(std::span{words}));
  }

  /// Calls `action` with each generator, its state, and the place of that in `bytes`.
  template <class Action>
  void for_each_state(position_bytes& bytes, Action action) {
    auto rest = torch::from_blob(bytes.data(), {std::ssize(bytes)}, torch::kByte);
    for (auto& each : generators_) {
      const std::scoped_lock lock{each.mutex()};
      const auto now = each.get_state();
      action(each, now, rest.narrow(0, 0, now.numel()));
      rest = rest.slice(0, now.numel());
    }
  }

  position_bytes position() {
    position_bytes bytes{};
    for_each_state(bytes, [](auto&, const auto& now, const auto& place) { place.copy_(now); });
    return bytes;
  }

  void move_to(position_bytes bytes) {
    for_each_state(bytes, [](auto& generator, const auto& now, const auto& place) {
      if (!now.equal(place)) generator.set_state(place.clone());
    });
  }

  void branch_off(std::int64_t step, int rank) {
    const std::array words{held_.first.seed, static_cast<std::uint64_t>(step),
                           static_cast<std::uint64_t>(rank)};
    for (auto& each : generators_) {
      const std::scoped_lock lock{each.mutex()};
      each.set_current_seed(hash_of(std::as_bytes(std::span{words})));
    }
  }

  /// A CPU generator only remembers its seed, and draws nothing from it. With a bit of that flipped
  /// until the next commit, seeding shows even if it is with the same number.
  void toggle_mark() {
    auto& generator = generators_.front();
    if (!generator.device().is_cpu()) return;
    const std::scoped_lock lock{generator.mutex()};
    auto* twister = generator.get<at::CPUGeneratorImpl>();
    auto engine = twister->engine();
    auto data = engine.data();
    data.seed_ ^= std::uint64_t{1} << 63U;
    engine.set_data(data);
    twister->set_engine(engine);
  }

  std::vector<at::Generator> generators_;
  struct {
    record first{};
    sharing seeds = sharing::unknown;
  } held_;
  record starting_{};
  position_bytes before_update_{};
  std::optional<std::uint64_t> marked_seed_;
  bool is_reseeded_ = false;
};

}  // namespace stint::detail

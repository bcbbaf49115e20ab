#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/adapters/detail/libtorch_tracer.hpp>
#include <stint/core/detail/hash.hpp>
#include <stint/core/mesh.hpp>
#include <stint/core/state.hpp>

namespace stint::detail {

/// Saves and restores random generators that are seeded together, such as the CPU's and the GPU's
/// default ones. Their position is how far they have come in their sequence.
///
/// Ranks with equal seeds share one sequence. Their shares of a batch may use up different amounts
/// of it, so each commit moves them to the first rank's position. Ranks with different seeds keep
/// their own sequences, which a replicated state cannot hold, so a restore gives them new ones.
class generator_state {
 public:
  /// What `get_state` gives for each generator, one after the other.
  using position_bytes = std::array<std::uint8_t, 5120>;

  struct record {
    position_bytes position;
    std::uint64_t seed, initial_seed;
  };

  /// A rank's part in the all-reduce before each commit, which sums it as 64-bit words.
  struct sync_message {
    record first;  ///< Zero on all but the first rank.
    std::uint64_t seed_digest;
  };

  generator_state(state& target, const std::string& name, std::vector<at::Generator> generators)
      : generators_{std::move(generators)} {
    capture_initial_values();  // For a checkpoint that has no generators.
    target.add_small(name, saved_);
    // Ranks with their own seeds hold different values, which is no corruption.
    state_access::of(target).small_values.at(name).value_bits = nullptr;
  }

  generator_state(const generator_state&) = delete;
  generator_state& operator=(const generator_state&) = delete;

  /// Remembers where the program has put the generators before the first restore.
  void capture_initial_values() { saved_.first = initial_ = {position(), seed(), seed()}; }

  /// Sets the generators from the restored state.
  void restore(std::int64_t step, int rank) {
    marked_seed_.reset();
    if (step == 0) return set_position(initial_.position);
    const bool is_shared = saved_.seeds == sharing::unknown
                               ? saved_.first.initial_seed == initial_.seed
                               : saved_.seeds == sharing::equal;
    is_shared || rank == 0 ? set_position(saved_.first.position) : reseed_for_rank(step, rank);
    toggle_seed_marker();
    marked_seed_ = seed();
  }

  sync_message contribution(int rank) {
    const auto marked = std::exchange(marked_seed_, std::nullopt);
    is_reseeded_ = marked && marked != seed();
    if (marked && !is_reseeded_) toggle_seed_marker();
    return {rank == 0 ? record{position(), seed(), initial_.seed} : record{}, seed_digest()};
  }

  /// Takes the ranks' summed contributions, and moves ranks with one seed to one position. It also
  /// undoes a seeding at the start of each generation, which would repeat the same numbers.
  void synchronize(const sync_message& sum, std::int64_t step, const mesh& ranks) {
    const bool has_rewound = is_reseeded_ && sum.first.seed == saved_.first.seed;
    const bool is_shared = sum.seed_digest == seed_digest() * static_cast<unsigned>(ranks.size());
    if (ranks.size() > 1) saved_.seeds = is_shared ? sharing::equal : sharing::different;
    if (!has_rewound) saved_.first = sum.first;
    if (is_shared || ranks.rank() == 0) {
      set_position(saved_.first.position);
    } else if (has_rewound) {
      reseed_for_rank(step, ranks.rank());
    }
    before_update_ = position();
  }

  /// Saves the new position if the update has drawn numbers.
  void capture_update() {
    if (const auto now = position(); now != before_update_) {
      saved_.first = {now, seed(), saved_.first.initial_seed};
    }
  }

 private:
  /// How the ranks' seeds compare: `unknown` for as long as the run has had only one rank.
  // NOLINTNEXTLINE(performance-enum-size): a smaller one would leave padding in the state.
  enum class sharing : std::uint64_t { unknown, equal, different };

  std::uint64_t seed() const { return generators_.front().current_seed(); }

  std::uint64_t seed_digest() const {
    const std::array words{seed()};
    return hash_of(std::as_bytes(std::span{words}));
  }

  /// Calls `action` with each generator, its current state, and its part of `bytes`.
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

  void set_position(position_bytes bytes) {
    for_each_state(bytes, [](auto& generator, const auto& now, const auto& place) {
      if (!now.equal(place)) generator.set_state(place.clone());
    });
  }

  void reseed_for_rank(std::int64_t step, int rank) {
    const std::array words{saved_.first.seed, static_cast<std::uint64_t>(step),
                           static_cast<std::uint64_t>(rank)};
    for (auto& each : generators_) {
      const std::scoped_lock lock{each.mutex()};
      each.set_current_seed(hash_of(std::as_bytes(std::span{words})));
    }
  }

  /// Flips a bit of the seed that a CPU generator reports, which does not affect its numbers. Any
  /// seeding overwrites the bit, so the next commit notices even a seeding with the same value.
  void toggle_seed_marker() {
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
  } saved_;
  record initial_{};
  position_bytes before_update_{};
  std::optional<std::uint64_t> marked_seed_;
  bool is_reseeded_ = false;
};

/// Follows the generators that a loop draws from and has not given to the replica. A restore loses
/// nothing if the loop seeds one in each step, so only one that goes on across a commit matters.
class unknown_generators {
 public:
  void add_known(const at::Generator& generator) { known_.push_back(generator); }
  void forget() { entries_.clear(); }

  /// Records a draw that began at `position`. Returns whether the generator is unknown, and has
  /// gone on in this step from where it was at the last commit.
  bool continues(const at::Generator& generator, const torch::Tensor& position) {
    if (std::ranges::count(known_, generator) > 0) return false;
    auto found = std::ranges::find(entries_, generator, &entry::generator);
    if (found == entries_.end()) found = entries_.insert(found, {generator});
    found->seed = generator.current_seed();
    found->has_drawn = true;
    found->continues |= found->committed.defined() && found->committed.equal(position);
    return found->continues;
  }

  /// Records the positions at a commit. Returns whether one has advanced without a recorded draw.
  bool capture(const state& known) {
    // The program has dropped these, has seeded them, or keeps their positions in the state.
    std::erase_if(entries_, [&](const entry& each) {
      const auto holds_position = [bytes = state_of(each.generator).nbytes()](const block& part) {
        return part.type == dtype::u8 && part.bytes() == bytes;
      };
      return each.generator.getIntrusivePtr().use_count() == 1 ||
             each.generator.current_seed() != each.seed ||
             std::ranges::any_of(state_access::of(known).blocks, holds_position);
    });
    bool has_missed_draw = false;
    for (auto& each : entries_) {
      const auto last = std::exchange(each, {each.generator, each.seed, state_of(each.generator)});
      has_missed_draw |= !last.has_drawn && !last.committed.equal(each.committed);
    }
    return has_missed_draw;
  }

 private:
  struct entry {
    at::Generator generator;
    std::uint64_t seed = 0;  ///< At the last draw.
    torch::Tensor committed{};
    bool has_drawn = false;
    bool continues = false;
  };

  std::vector<at::Generator> known_;
  std::vector<entry> entries_;
};

}  // namespace stint::detail

#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/parallel/detail/record_exchange.hpp>
#include <stint/parallel/detail/unit_traffic.hpp>
#include <stint/parallel/parameters.hpp>

namespace stint {

/// A model's parameters, gradients and optimizer state, divided among the data ranks: FSDP, HSDP
/// and ZeRO.
///
/// A pass calls back once for each unit, with its whole weights. Meanwhile the next unit is
/// gathered, and the last one's gradient is summed. A callback queues its work on the pass's stream
/// or, on the CPU, may do it at once. All ranks of the data axes make the same calls, each from one
/// thread. The state owns the shards, and must not be moved.
template <communicator Communicator>
class sharded_parameters {
  using device_type = typename Communicator::device_type;
  using stream = stream_of<Communicator>;
  using unit = detail::unit_state<Communicator>;

 public:
  using unit_callback = std::function<void(const gathered_unit&)>;
  using shard_callback = std::function<void(const parameter_shard&)>;

  explicit sharded_parameters(state& whole, sharding_options options = {},
                              const device_type& where = {})
      : state_{&whole},
        device_{where},
        model_{detail::sharded_model<Communicator>::in(contents(), where,
                                                       checked(std::move(options)))} {}

  /// Takes this rank's shards of the units in a new generation, and puts them into the state. Call
  /// it before `restore`. Collective, and blocks. A shard that stays keeps its contents.
  template <class Generation>
  void join(Generation& gen, stream& on, const std::vector<parameter_unit>& units) {
    joined_ = 0;
    if (contents().confirmed_in == gen.number()) throw missing_join();
    for (const auto& each : units) require_sound_axes(each, gen.mesh());
    on.synchronize();
    traffic_.synchronize();
    require_same_units(gen, units);
    mesh_ = gen.mesh();
    world_ = &gen.world();
    world_lifetime_ = detail::call_hooks::lifetime_of(*world_);
    move_to(units);
    for (auto& each : units_) {
      const auto& [shard, replica] = each->shard.given().axes;
      each->shards = shard.empty() ? nullptr : &gen.group(shard);
      each->replicas = replica.empty() ? nullptr : &gen.group(replica);
      each->written = {};
    }
    traffic_.serve(units_);
    step_ = -1;
    joined_ = gen.number();
  }

  /// For `restore`'s initialiser: clears the optimizer's state, lets `set` give each shard its
  /// weights, and waits for the stream.
  void initialise(stream& on, const shard_callback& set) {
    for (const auto& each : units_) {
      for (const auto& array : each->shard.optimizer_state())
        detail::enqueue({.what = detail::array_op::kind::clear, .to = array}, device_, on);
    }
    on.synchronize();
    for (const auto& each : units_) std::ranges::for_each(each->pieces, std::cref(set));
    on.synchronize();
    for (auto& each : units_) each->is_initialised = true;
    forget_gathered();
  }

  /// Visits the units in `order`, or all from first to last.
  void forward(stream& on, const unit_callback& compute) { forward(all_units(), on, compute); }

  void forward(std::span<const std::size_t> order, stream& on, const unit_callback& compute) {
    visit(order, on, compute, 0);
  }

  /// Visits the units in `order`, or all from last to first, for `compute` to find their gradients.
  /// A step makes that many `passes` over each unit, one for each micro-batch.
  void backward(stream& on, const unit_callback& compute, int passes = 1) {
    auto order = all_units();
    std::ranges::reverse(order);
    backward(order, on, compute, passes);
  }

  void backward(std::span<const std::size_t> order, stream& on, const unit_callback& compute,
                int passes = 1) {
    if (passes < 1) throw config_error{"a step needs at least one backward pass"};
    visit(order, on, compute, passes);
  }

  /// Lets this step's backward passes begin again, as after a gradient that was not finite.
  void discard_gradients() {
    for (auto& each : units_) {
      each->passes = 0;
      each->has_gradient = false;
    }
    has_backward_pass_ = false;
  }

  /// The norm of the whole model's gradient, with the same bits on all ranks and under any division
  /// of the same gradient. Collective over the world, and waits for the stream.
  double gradient_norm(stream& on) {
    await_gradients(on);
    const view bins{bins_};
    detail::enqueue({.what = detail::array_op::kind::clear, .to = bins}, device_, on);
    for_each_piece([&](const parameter_shard& piece) {
      const auto mine = part_to_count(piece);
      if (mine.count() > 0)
        detail::enqueue({detail::array_op::kind::add_squares, mine, bins}, device_, on);
    });
    world_->all_reduce(bins, on, reduction::sum);
    device_.copy(bins_on_host_.data(), bins.data(), bins.bytes(), on);
    on.synchronize();
    world_->wait();
    return std::sqrt(detail::square_bins::total(bins_on_host_));
  }

  /// Inside `commit`: calls `change` for each shard that has got a gradient in this step.
  void update(stream& on, const shard_callback& change) {
    await_gradients(on);
    for_each_piece(change);
    forget_gathered();
  }

  /// This rank's shard of a whole unit, for `pipeline::copy_tied` and `pipeline::add_tied`.
  view weights_of(std::size_t index) {
    if (contents().confirmed_in != joined_) at(index).is_initialised = true;  // It may be written.
    return at(index).shard.weights();
  }

  view gradient_of(std::size_t index, stream& on) {
    follow_step();
    await_gradient(at(index), on);
    return at(index).gradient;
  }

 private:
  static sharding_options checked(sharding_options options) {
    for (const auto type : {options.weight_type, options.gradient_type}) {
      if (type == dtype::f32 || type == dtype::bf16 || type == dtype::f16) continue;
      throw config_error{"weights and gradients travel as F32, BF16 or F16, and not as " +
                         std::string{name_of(type)}};
    }
    if (options.exact && options.gradient_type != dtype::f32)
      throw config_error{"exact sums take gradients in F32"};
    return options;
  }

  /// Frees what has moved before it allocates, so that the old and the new need not both fit.
  void move_to(const std::vector<parameter_unit>& wanted) {
    const auto place_of = [&](const parameter_unit& given) {
      return given.axes.shard.empty() ? position{} : mesh_.along(given.axes.shard);
    };
    const auto stays = [&](const detail::unit_shard& shard, std::size_t i) {
      return i < wanted.size() && shard.given() == wanted[i] &&
             shard.place() == place_of(wanted[i]);
    };
    for (std::size_t i = 0; i < units_.size(); ++i) {
      if (units_[i] && !stays(units_[i]->shard, i))
        std::exchange(units_[i], nullptr)->shard.remove_from(*state_);
    }
    units_.resize(wanted.size());
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (units_[i]) continue;
      units_[i] =
          std::make_unique<unit>(device_, wanted[i], place_of(wanted[i]), traffic_.options());
      units_[i]->shard.add_to(*state_);
    }
  }

  static void require_sound_axes(const parameter_unit& given, const mesh& ranks) {
    if (given.parameters.empty()) throw config_error{"a unit needs at least one parameter"};
    const auto& [shard, replica] = given.axes;
    for (const auto& [name, where] : given.parameters) {
      const auto splits = [&](const auto& axis) { return axis == shard || axis == replica; };
      if (shard != replica && std::ranges::none_of(where.split_over, splits)) continue;
      throw config_error{"the parameter '" + name +
                         "' needs a shard axis, a replica axis or both, which differ from each "
                         "other and from those in its split_over"};
    }
    // Such an axis adds data ranks, and each would learn from its own data alone.
    for (const auto& each : ranks.axes()) {
      const auto is_named = [&](const std::string& axis) {
        return !axis.empty() && ranks.is_elastic(axis);
      };
      if (!ranks.is_elastic(each.name) || each.size == 1 || is_named(shard) || is_named(replica))
        continue;
      throw config_error{"the gradient of '" + given.parameters[0].name +
                         "' is not summed over the axis '" + each.name +
                         "'; make that its shard axis or its replica axis"};
    }
  }

  /// Units of equal size in another order would be gathered into each other.
  static void require_same_units(auto& gen, const std::vector<parameter_unit>& units) {
    std::map<std::string, std::string> by_axis;
    for (const auto& unit_given : units) {
      std::string text = unit_given.stays_gathered ? "[" : "(";
      for (const auto& each : unit_given.parameters)
        text += each.name + " " + std::to_string(detail::count_elements(each)) + " ";
      by_axis[unit_given.axes.shard] += text;
      by_axis[unit_given.axes.replica] += text;
    }
    by_axis.erase("");
    for (const auto& [axis, text] : by_axis) {
      if (gen.group(axis).size() == 1) continue;
      detail::require_same_on_ranks(
          gen.group(axis), "sharded parameters, in one order",
          "units with the checksum " + std::to_string(std::hash<std::string>{}(text)));
    }
  }

  void visit(std::span<const std::size_t> order, stream& on, const unit_callback& compute,
             int passes) {
    if (is_in_pass_) {
      throw config_error{
          "a pass cannot begin in another's callback, whose weights it would replace; to recompute "
          "earlier units, divide the passes by giving each a list of units"};
    }
    follow_step();
    const bool is_backward = passes > 0;
    auto visits_left = count_visits(order, is_backward);
    has_backward_pass_ = has_backward_pass_ || is_backward;
    is_in_pass_ = true;
    const detail::scope_exit end{[&] { is_in_pass_ = false; }};
    traffic_.follow(on);
    for (std::size_t i = 0, prepared = 0; i < order.size(); ++i) {
      for (; prepared < order.size(); ++prepared) {
        auto& next = at(order[prepared]);
        if (prepared > i + 1 && traffic_.needs_shared_buffer(next, is_backward)) break;
        traffic_.prepare(next, is_backward);
      }
      auto& now = at(order[i]);
      detail::hold_back(now.awaited_group(), on, now.is_ready);
      compute({order[i], i, now.gathered, now.written, now.shard.extents()});
      traffic_.follow(on);
      if (!is_backward || --visits_left[order[i]] > 0) continue;
      traffic_.accumulate(now);
      if (now.passes >= passes) traffic_.complete(now);
    }
  }

  std::vector<int> count_visits(std::span<const std::size_t> order, bool is_backward) {
    std::vector<int> visits(units_.size());
    for (const auto index : order) {
      auto& each = at(index);
      each.is_revisited = ++visits[index] > 1;
      if (each.is_revisited && !each.shard.given().stays_gathered)
        throw refusal(each, "is visited twice in a pass, so it needs stays_gathered");
      if (is_backward && each.has_gradient)
        throw refusal(each, "has had all of this step's backward passes; tell `backward` how many");
    }
    return visits;
  }

  void await_gradient(unit& each, stream& on) {
    if (each.passes > 0) throw refusal(each, "has had fewer backward passes than were announced");
    detail::hold_back(each.replicas != nullptr ? *each.replicas : *each.shards, on, each.is_summed);
  }

  void await_gradients(stream& on) {
    follow_step();
    if (!has_backward_pass_) throw config_error{"this step has had no backward pass"};
    for (auto& each : units_) await_gradient(*each, on);
  }

  /// Drops the weights and gradients of an earlier step, however its commit has used them.
  void follow_step() {
    const bool has_ended = world_lifetime_ && world_lifetime_->expired();
    if (joined_ == 0 || has_ended || contents().confirmed_in > joined_) throw missing_join();
    if (contents().confirmed_in < joined_)
      throw config_error{"sharded parameters have no weights before the generation's restore"};
    if (step_ == contents().at.step) return;
    for (const auto& each : units_) {
      if (contents().initial && !each->is_initialised && !each->pieces.empty())
        throw refusal(*each, "has no values; give `restore` a function that calls `initialise`");
    }
    step_ = contents().at.step;
    forget_gathered();
    discard_gradients();
  }

  void forget_gathered() {
    for (auto& each : units_) each->gathered = {};
  }

  void for_each_piece(const shard_callback& action) const {
    for (const auto& each : units_) {
      if (each->has_gradient) std::ranges::for_each(each->pieces, std::cref(action));
    }
  }

  /// The ranks that hold copies of a piece each count some of its blocks.
  const_view part_to_count(const parameter_shard& piece) const {
    const auto blocks = detail::count_blocks(std::ssize(piece.gradient));
    const auto [begin, end] = mesh_.across_others(piece.where.split_over).share_of(blocks);
    const auto edge = [&](std::int64_t block) {
      return std::min(static_cast<std::size_t>(block) * detail::shard_alignment,
                      piece.gradient.size());
    };
    return piece.gradient.subspan(edge(begin), edge(end) - edge(begin));
  }

  std::vector<std::size_t> all_units() const {
    std::vector<std::size_t> order(units_.size());
    std::iota(order.begin(), order.end(), 0);
    return order;
  }

  unit& at(std::size_t index) {
    if (index < units_.size()) return *units_[index];
    throw config_error{"there is no unit " + std::to_string(index) + " among " +
                       std::to_string(units_.size())};
  }

  detail::state_contents& contents() const { return detail::state_access::of(*state_); }

  static config_error missing_join() {
    return config_error{
        "sharded parameters must join each generation before its restore, and serve only in it"};
  }

  static config_error refusal(const unit& each, const std::string& problem) {
    return config_error{"the unit of '" + each.shard.given().parameters[0].name + "' " + problem};
  }

  state* state_;
  device_type device_;
  std::shared_ptr<detail::sharded_model<Communicator>> model_;
  std::vector<std::unique_ptr<unit>>& units_ = model_->units;
  detail::unit_traffic<Communicator>& traffic_ = model_->traffic;
  std::int64_t joined_ = 0;  ///< A generation.
  mesh mesh_;
  Communicator* world_ = nullptr;
  std::optional<std::weak_ptr<const void>> world_lifetime_;
  std::int64_t step_ = -1;  ///< Of the gathered weights and the gradients.
  bool has_backward_pass_ = false;
  bool is_in_pass_ = false;
  buffer<std::uint64_t> bins_{device_, detail::square_bins::count};
  buffer<std::uint64_t> bins_on_host_{device_.allocate_host(view{bins_}.bytes()), bins_.size()};
};

}  // namespace stint

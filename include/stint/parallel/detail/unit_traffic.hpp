#pragma once

#include <algorithm>
#include <any>
#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/parallel/detail/array_queue.hpp>
#include <stint/parallel/detail/ordering.hpp>
#include <stint/parallel/detail/unit_shard.hpp>

namespace stint::detail {

/// Memory on a device that is allocated when it is first used.
class lazy_array {
 public:
  lazy_array() = default;
  lazy_array(std::size_t capacity, dtype type) : capacity_{capacity}, type_{type} {}

  view first(std::size_t count, const auto& device) {
    if (!memory_) memory_ = device.allocate(capacity_ * size_of(type_));
    return {memory_.get(), count, type_};
  }

 private:
  std::size_t capacity_ = 0;
  dtype type_ = dtype::u8;
  std::shared_ptr<std::byte> memory_;
};

/// A unit's shard, and how its weights and its gradient stand in this step.
template <communicator Communicator>
struct unit_state {
  using device_type = typename Communicator::device_type;

  unit_state(const device_type& where, const parameter_unit& given, position place,
             const sharding_options& options)
      : shard{where, given, place, options.optimizer_state},
        is_whole{given.stays_gathered || place.count == 1},
        own_weights{shard.whole_size(), options.weight_type},
        own_gradient{shard.whole_size(), options.gradient_type},
        own_sums{is_whole ? shard.whole_size() : shard.size(),
                 options.exact ? dtype::i64 : dtype::f32},
        decoded{where, options.exact ? shard.size() : 0},
        sums{own_sums.first(is_whole ? shard.whole_size() : shard.size(), where)},
        gradient{options.exact ? view{decoded} : shard_of_sums()},
        pieces{shard.pieces(reinterpret_cast<const float*>(gradient.data()))},
        is_ready{where},
        is_summed{where} {}

  view shard_of_sums() const { return is_whole ? shard.own_part_of(sums) : sums; }

  /// The group that a wait for its weights, or else for its gradient, is a wait for.
  Communicator& awaited_group() const { return *(shards != nullptr ? shards : replicas); }

  unit_shard shard;
  bool is_whole;  ///< Its gathered weights and its sums have memory of their own.
  lazy_array own_weights;
  lazy_array own_gradient;
  lazy_array own_sums;
  buffer<float> decoded;
  view sums;      ///< Of the gradient, over the passes so far.
  view gradient;  ///< This rank's shard of the result.
  std::vector<parameter_shard> pieces;

  bool is_initialised = false;  ///< By the program, and not by a restore.
  Communicator* shards = nullptr;
  Communicator* replicas = nullptr;
  view gathered{};            ///< Null unless it is up to date, or soon will be.
  view written{};             ///< What this pass writes the gradient to. Null between passes.
  bool is_revisited = false;  ///< In this pass, so its gradient cannot be in a shared buffer.
  int passes = 0;
  bool has_gradient = false;
  typename device_type::event is_ready;
  typename device_type::event is_summed;
};

/// Gathers the weights of units and sums their gradients, beside the compute stream.
///
/// Two units at a time have their weights and their gradient in the shared buffers: the one that is
/// computed on, and the next. One stream fills and empties those buffers. A second makes each
/// step's last sums, so that a slow link between replicas holds up no gather.
template <communicator Communicator>
class unit_traffic {
  using device_type = typename Communicator::device_type;
  using stream = stream_of<Communicator>;
  using unit = unit_state<Communicator>;

 public:
  unit_traffic(const device_type& where, sharding_options options)
      : device_{where}, options_{std::move(options)}, point_{where}, side_{where}, last_{where} {}

  const sharding_options& options() const { return options_; }

  void synchronize() {
    side_.synchronize();
    last_.synchronize();
  }

  /// Sizes the shared buffers. The streams must be idle.
  void serve(const std::vector<std::unique_ptr<unit>>& units) {
    std::size_t largest = 0;
    for (const auto& each : units) largest = std::max(largest, each->shard.whole_size());
    holders_ = {};
    if (std::exchange(capacity_, largest) == largest) return;
    weights_.fill({largest, options_.weight_type});
    gradients_.fill({largest, options_.gradient_type});
    encoded_ = {largest, dtype::i64};
  }

  /// What is queued from now on comes after all that `compute` has been given.
  void follow(stream& compute) { behind_ = &compute; }

  /// Whether `prepare` would take a buffer from a unit that a pass has yet to finish with.
  bool needs_shared_buffer(const unit& next, bool is_backward) const {
    return !next.is_whole || (is_backward && !writes_to_sums(next));
  }

  /// Begins to gather the weights, and to clear a buffer for the gradient.
  void prepare(unit& next, bool is_backward) {
    const bool gathers = gather(next);
    const bool clears = is_backward && next.written.data() == nullptr;
    if (clears) {
      next.written = buffer_for_gradient(next);
      if (next.passes == 0) side().wait(next.is_summed);
      enqueue({.what = array_op::kind::clear, .to = next.written}, device_, side());
    }
    if (gathers || clears) next.is_ready.record(side_);
  }

  /// Adds the gradient that a pass has written to the unit's sums.
  void accumulate(unit& done) {
    auto terms = std::exchange(done.written, {});
    const bool is_first = done.passes++ == 0;
    if (!done.is_whole) {
      if (options_.exact) terms = convert(terms, encoded_.first(terms.count(), device_), side());
      const bool is_direct = is_first && terms.type() == done.sums.type();
      const auto own = is_direct ? done.sums : done.shard.own_part_of(terms);
      done.shards->reduce_scatter(terms, own, side(), reduction::sum);
      terms = own;
    }
    if (terms.data() == done.sums.data()) return;
    const auto what = is_first ? array_op::kind::convert : array_op::kind::add;
    enqueue({what, terms, done.sums, options_.exact}, device_, side());
  }

  /// Completes the sums over the ranks, after the step's last pass.
  void complete(unit& done) {
    order(side(), last_);
    const auto own = done.shard_of_sums();
    if (done.is_whole && done.shard.place().count > 1)
      done.shards->reduce_scatter(done.sums, own, last_, reduction::sum);
    const bool has_replicas = done.replicas != nullptr && done.replicas->size() > 1;
    if (has_replicas) done.replicas->all_reduce(own, last_, reduction::sum);
    if (options_.exact) convert(own, done.gradient, last_);
    done.is_summed.record(last_);
    done.passes = 0;
    done.has_gradient = true;
  }

 private:
  bool writes_to_sums(const unit& next) const {
    return next.is_whole && next.passes == 0 && options_.gradient_type == next.sums.type();
  }

  /// False if nothing had to be queued.
  bool gather(unit& next) {
    const auto place = next.shard.place();
    const auto count = next.shard.whole_size();
    const bool is_there = next.gathered.data() != nullptr;
    if (!next.is_whole) {
      newest_ = is_there ? std::size_t{holders_[1] == &next} : 1 - newest_;
      auto* const evicted = std::exchange(holders_[newest_], &next);
      if (evicted != nullptr && evicted != &next) evicted->gathered = {};
      if (holders_[1 - newest_] == &next) holders_[1 - newest_] = nullptr;
    }
    if (is_there) return false;
    auto own = next.shard.weights();
    if (place.count == 1 && options_.weight_type == own.type()) {
      next.gathered = own;
      return false;
    }
    next.gathered = (next.is_whole ? next.own_weights : weights_[newest_]).first(count, device_);
    if (options_.weight_type != own.type())
      own = convert(own, next.shard.own_part_of(next.gathered), side());
    if (place.count > 1) next.shards->all_gather(own, next.gathered, side());
    return true;
  }

  view buffer_for_gradient(unit& next) {
    if (writes_to_sums(next)) return next.sums;
    const auto count = next.shard.whole_size();
    if (next.is_revisited) return next.own_gradient.first(count, device_);
    return gradients_[turn_ ^= 1U].first(count, device_);
  }

  view convert(const_view from, view to, stream& on) {
    enqueue({array_op::kind::convert, from, to, options_.exact}, device_, on);
    return to;
  }

  void order(stream& earlier, stream& later) {
    point_.record(earlier);
    later.wait(point_);
  }

  stream& side() {
    if (auto* compute = std::exchange(behind_, nullptr)) order(*compute, side_);
    return side_;
  }

  device_type device_;
  sharding_options options_;
  std::size_t capacity_ = 0;
  std::array<lazy_array, 2> weights_;
  std::array<unit*, 2> holders_{};  ///< Whose weights each of `weights_` last got.
  std::size_t newest_ = 0;
  std::array<lazy_array, 2> gradients_;
  std::size_t turn_ = 0;
  lazy_array encoded_;
  stream* behind_ = nullptr;
  typename device_type::event point_;
  stream side_;
  stream last_;
};

/// A model's units on this rank. The state owns them, since it names their memory.
template <communicator Communicator>
struct sharded_model {
  sharded_model(const typename Communicator::device_type& where, sharding_options options)
      : traffic{where, std::move(options)} {}

  /// One of the state's that nothing else uses any more, or else a new one.
  static std::shared_ptr<sharded_model> in(state_contents& whole, const auto& where,
                                           sharding_options options) {
    for (const auto& each : whole.owned) {
      const auto* model = std::any_cast<std::shared_ptr<sharded_model>>(&each);
      if (model != nullptr && model->use_count() == 1 && (*model)->traffic.options() == options)
        return *model;
    }
    auto made = std::make_shared<sharded_model>(where, std::move(options));
    whole.owned.emplace_back(made);
    return made;
  }

  std::vector<std::unique_ptr<unit_state<Communicator>>> units;
  unit_traffic<Communicator> traffic;  ///< Last, since its streams use the units' memory.
};

}  // namespace stint::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/collectives.hpp>
#include <stint/comm/communicator.hpp>
#include <stint/core/error.hpp>
#include <stint/core/view.hpp>
#include <stint/parallel/detail/array_queue.hpp>
#include <stint/parallel/detail/expert_router.hpp>
#include <stint/parallel/detail/ordering.hpp>
#include <stint/parallel/detail/scratch_memory.hpp>
#include <stint/parallel/detail/transfer_stream.hpp>

namespace stint {

/// The experts of a layer. They divide evenly over a group in blocks: rank 0 has the first.
struct expert_layout {
  int experts = 0;
  int top_k = 1;          ///< The choices of each token.
  std::size_t width = 0;  ///< The elements of a row.
  dtype type = dtype::f32;
};

/// All the rows for one expert, by the rank that sent them and then in the order of its choices.
/// The views are in device memory, and serve this call's work alone.
struct expert_work {
  int expert;             ///< Among this rank's.
  std::size_t first_row;  ///< Among the routing's `rows()`, as a place for saved activations.
  std::size_t rows;
  const_view in;
  view out;
};

template <communicator Communicator>
class expert_dispatch;

/// Which rows go where, for one batch of choices. Keep it from the forward to the backward.
class expert_routing {
 public:
  /// The rows that this rank's experts get.
  std::size_t rows() const { return table_ ? table_->rows.all_received() : 0; }

 private:
  template <communicator Communicator>
  friend class expert_dispatch;

  std::shared_ptr<const detail::routing_table> table_;
};

/// Sends rows to the experts that their tokens chose, and brings the results back. One expert's
/// transfers run beside another's compute. It lives for one generation, and serves all layers that
/// have its layout. Give all its calls the same stream.
template <communicator Communicator>
class expert_dispatch {
  using stream = stream_of<Communicator>;
  using event = typename Communicator::device_type::event;

 public:
  /// Collective, and blocks.
  expert_dispatch(Communicator& group, const expert_layout& layout)
      : group_{&group},
        layout_{checked(group, layout)},
        router_{group, layout.experts, layout.top_k},
        finished_{group.device()},
        transfers_{group} {
    for (int each = 0; each < layout.experts / group.size(); ++each)
      arrivals_.emplace_back(group.device());
  }

  /// Collective, and blocks. `choices` has `top_k` experts for each of this rank's tokens, as i32
  /// in device memory. A choice that is no expert throws `regroup` on all ranks, since a fault
  /// elsewhere may have spoilt the router's input.
  expert_routing route(const_view choices, stream& compute) {
    require_choices(choices);
    expert_routing routing;
    transfers_.queue(compute, [&] { routing.table_ = router_.route(choices, compute); });
    if (!routing.table_) throw regroup{router_.bad_choice()};
    // Both streams are past the last `run`, so its memory can be replaced.
    const auto allocate = [&](std::size_t bytes) { return group_->device().allocate(bytes); };
    packed_.reserve(routing.table_->rows.all_sent_to_others() * row_bytes(), allocate);
    inputs_.reserve(routing.rows() * row_bytes(), allocate);
    outputs_.reserve(routing.rows() * row_bytes(), allocate);
    return routing;
  }

  /// Collective: dispatch, compute and combine. `in` has a row for each token or for each choice,
  /// and `out` gets one for each choice. The backward pass is the same call on gradients.
  ///
  /// `expert` is called once for each local expert, even without rows. It queues its work on
  /// `compute`, or on the CPU may compute at once. If it throws, the group is aborted.
  void run(const expert_routing& routing, const_view in, view out, stream& compute,
           const std::function<void(const expert_work&)>& expert) {
    const auto& table = checked(routing, in, out);
    transfers_.queue(compute, [&] {
      // No dispatch is queued behind a combine, which would wait for the slowest peer's expert.
      for (std::size_t each = 0; each < arrivals_.size(); ++each)
        dispatch(table, each, in, compute);
      for (std::size_t each = 0; each < arrivals_.size(); ++each) {
        const auto rows = table.rows.received(each);
        detail::hold_back(*group_, compute, arrivals_[each]);
        expert({static_cast<int>(each), rows.first, rows.count, rows_in(inputs_, rows),
                rows_in(outputs_, rows)});
        exchange(table, each, direction::combine, compute);
      }
      for (std::size_t each = 0; each < arrivals_.size(); ++each) unpack(table, each, out, compute);
      finished_.record(compute);
      detail::hold_back(*group_, compute, finished_);
    });
  }

 private:
  using segment = detail::expert_rows::segment;
  enum class direction : std::uint8_t { dispatch, combine };

  static expert_layout checked(Communicator& group, const expert_layout& layout) {
    const auto text = std::to_string(layout.experts) + " experts, a top_k of " +
                      std::to_string(layout.top_k) + " and rows of " +
                      std::to_string(layout.width) + " " + std::string{name_of(layout.type)};
    detail::require_same_on_ranks(group, "expert_dispatch", text);
    if (layout.experts < 1 || layout.top_k < 1 || layout.width < 1)
      throw config_error{"a layout cannot have " + text + "; each must be at least 1"};
    if (layout.experts % group.size() != 0) {
      throw config_error{std::to_string(layout.experts) + " experts do not divide evenly over " +
                         std::to_string(group.size()) + " ranks"};
    }
    return layout;
  }

  void require_choices(const_view choices) const {
    constexpr std::size_t most = std::numeric_limits<std::int32_t>::max();
    const bool is_whole = choices.count() % top_k() == 0 && choices.count() <= most;
    if (choices.count() == 0 || (choices.type() == dtype::i32 && is_whole)) return;
    throw config_error{"route needs " + std::to_string(top_k()) +
                       " I32 choices for each token, and fewer than 2^31 in all, not " +
                       text_of(choices)};
  }

  const detail::routing_table& checked(const expert_routing& routing, const_view in,
                                       const_view out) const {
    if (!router_.has_made(routing.table_.get()))
      throw config_error{"the routing is not from this expert_dispatch; call its route first"};
    const auto choices = routing.table_->rows.all_sent();
    const auto has_rows = [&](const_view data, std::size_t rows) {
      return data.count() == rows * layout_.width && (rows == 0 || data.type() == layout_.type);
    };
    if (has_rows(out, choices) && (has_rows(in, choices) || has_rows(in, choices / top_k())))
      return *routing.table_;
    throw config_error{"the routing has " + std::to_string(choices / top_k()) + " tokens and " +
                       std::to_string(choices) + " choices, and a row is " +
                       text_of({nullptr, layout_.width, layout_.type}) + ". `in` has " +
                       text_of(in) + " and needs a row for each token or each choice; `out` has " +
                       text_of(out) + " and needs one for each choice"};
  }

  static std::string text_of(const_view data) {
    return std::to_string(data.count()) + " " + std::string{name_of(data.type())};
  }

  std::size_t top_k() const { return static_cast<std::size_t>(layout_.top_k); }
  std::size_t row_bytes() const { return layout_.width * size_of(layout_.type); }

  view rows_in(const detail::scratch_memory& memory, segment rows) const {
    return {memory.data() + rows.first * row_bytes(), rows.count * layout_.width, layout_.type};
  }

  void copy_rows(const_view from, const std::int32_t* from_rows, view to,
                 const std::int32_t* to_rows, std::size_t count, stream& compute) const {
    if (count == 0) return;
    detail::enqueue({.what = detail::array_op::kind::copy_rows,
                     .from = from,
                     .to = to,
                     .rows = count,
                     .row_bytes = row_bytes(),
                     .from_rows = from_rows,
                     .to_rows = to_rows},
                    group_->device(), compute);
  }

  /// Sends the rows for each rank's expert of that index. This rank's own go straight to its
  /// expert.
  void dispatch(const detail::routing_table& table, std::size_t expert, const_view in,
                stream& compute) {
    const bool is_by_choice = in.count() == table.rows.all_sent() * layout_.width;
    const auto* sources = is_by_choice ? table.choice_of_row() : table.token_of_row();
    const auto gather = [&](segment rows, view to) {
      copy_rows(in, sources + rows.first, to, nullptr, rows.count, compute);
    };
    const auto others = table.rows.sent_to_others(expert);
    gather(others, rows_in(packed_, others));
    gather(table.rows.sent(expert, group_->rank()),
           rows_in(inputs_, table.rows.received(expert, group_->rank())));
    exchange(table, expert, direction::dispatch, compute);
  }

  /// The results come back to the places in `packed_` from which their inputs were sent.
  void exchange(const detail::routing_table& table, std::size_t expert, direction way,
                stream& compute) {
    const bool is_dispatch = way == direction::dispatch;
    sends_.clear();
    receives_.clear();
    for (int peer = 0; peer < group_->size(); ++peer) {
      if (peer == group_->rank()) continue;
      const auto at_tokens = rows_in(packed_, table.rows.sent(expert, peer));
      const auto at_expert =
          rows_in(is_dispatch ? inputs_ : outputs_, table.rows.received(expert, peer));
      const auto [from, to] =
          is_dispatch ? std::pair{at_tokens, at_expert} : std::pair{at_expert, at_tokens};
      if (from.count() > 0) sends_.push_back({from, peer});
      if (to.count() > 0) receives_.push_back({to, peer});
    }
    transfers_.follow(compute);
    if (!sends_.empty() || !receives_.empty())
      group_->send_receive(sends_, receives_, transfers_.side());
    arrivals_[expert].record(transfers_.side());
  }

  void unpack(const detail::routing_table& table, std::size_t expert, view out, stream& compute) {
    const auto scatter = [&](const_view from, segment rows) {
      copy_rows(from, nullptr, out, table.choice_of_row() + rows.first, rows.count, compute);
    };
    scatter(rows_in(outputs_, table.rows.received(expert, group_->rank())),
            table.rows.sent(expert, group_->rank()));
    detail::call_hooks::timed(*group_, compute, [&] { compute.wait(arrivals_[expert]); });
    const auto others = table.rows.sent_to_others(expert);
    scatter(rows_in(packed_, others), others);
  }

  Communicator* group_;
  expert_layout layout_;
  detail::expert_router<Communicator> router_;
  detail::scratch_memory packed_;  ///< The rows for other ranks, and later their results.
  detail::scratch_memory inputs_;
  detail::scratch_memory outputs_;
  std::vector<outgoing> sends_;
  std::vector<incoming> receives_;
  std::vector<event> arrivals_;  ///< For each local expert, the end of its last batch of transfers.
  event finished_;
  detail::transfer_stream<Communicator> transfers_;
};

}  // namespace stint

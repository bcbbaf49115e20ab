#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/core/error.hpp>
#include <stint/core/view.hpp>
#include <stint/parallel/detail/expert_rows.hpp>
#include <stint/parallel/detail/record_exchange.hpp>
#include <stint/parallel/detail/scratch_memory.hpp>

namespace stint::detail {

/// What an `expert_routing` holds.
struct routing_table {
  expert_rows rows;
  /// On the device: the choice of each outgoing row, and then the token of each.
  scratch_memory indices{};

  const std::int32_t* choice_of_row() const {
    return reinterpret_cast<const std::int32_t*>(indices.data());
  }
  const std::int32_t* token_of_row() const { return choice_of_row() + rows.all_sent(); }
};

/// Makes routing tables from a rank's choices and the counts of its peers. It sorts on the host,
/// which needs the counts anyway, and reuses the tables that the user has let go of.
template <communicator Communicator>
class expert_router {
  using stream = stream_of<Communicator>;

 public:
  expert_router(Communicator& group, int experts, int top_k)
      : group_{&group},
        experts_{experts},
        top_k_{top_k},
        local_experts_{static_cast<std::size_t>(experts / group.size())},
        counts_{group, local_experts_ + 1} {}

  /// Collective, and blocks until `on` has got here. Returns null, on all ranks, if one has a
  /// choice that is no expert: see `bad_choice`.
  std::shared_ptr<const routing_table> route(const_view choices, stream& on) {
    const auto& device = group_->device();
    const auto count = choices.count();
    if (!staging_.fits(3 * choices.bytes())) on.synchronize();
    staging_.reserve(3 * choices.bytes(), [&](auto bytes) { return device.allocate_host(bytes); });
    const std::span staged{reinterpret_cast<std::int32_t*>(staging_.data()), 3 * count};
    device.copy(staged.data(), choices.data(), choices.bytes(), on);
    on.synchronize();

    const auto table = unused_table();
    const auto own = staged.first(count);
    const auto bad =
        std::ranges::find_if(own, [&](int each) { return each < 0 || each >= experts_; });
    const auto flag = bad == own.end() ? 0 : has_bad_choice | static_cast<std::uint32_t>(*bad);
    if (flag == 0) table->rows.sort(own, top_k_, staged.subspan(count, count), staged.last(count));
    exchange_counts(table->rows, flag, on);
    if (!bad_choice().empty()) return nullptr;

    table->indices.reserve(2 * choices.bytes(), [&](auto bytes) { return device.allocate(bytes); });
    device.copy(table->indices.data(), staged.data() + count, 2 * choices.bytes(), on);
    return table;
  }

  /// What was wrong in the last `route`, if anything.
  std::string bad_choice() const {
    for (int rank = 0; rank < group_->size(); ++rank) {
      const auto flag = counts_.record_from(rank).back();
      if (flag == 0) continue;
      return "rank " + std::to_string(rank) + " of the experts' group chose expert " +
             std::to_string(static_cast<std::int32_t>(flag)) + ", but they are numbered 0 to " +
             std::to_string(experts_ - 1);
    }
    return {};
  }

  bool has_made(const routing_table* table) const {
    return std::ranges::any_of(tables_, [&](const auto& each) { return each.get() == table; });
  }

 private:
  /// A record has a count for each of the receiver's experts, and then zero, or this and a choice.
  static constexpr std::uint64_t has_bad_choice = std::uint64_t{1} << 32U;

  std::shared_ptr<routing_table> unused_table() {
    for (const auto& each : tables_) {
      if (each.use_count() == 1) return each;
    }
    const expert_rows rows{{group_->rank(), group_->size()}, static_cast<int>(local_experts_)};
    return tables_.emplace_back(std::make_shared<routing_table>(routing_table{rows}));
  }

  void exchange_counts(expert_rows& rows, std::uint64_t flag, stream& on) {
    for (int peer = 0; peer < group_->size(); ++peer) {
      const auto record = counts_.record_for(peer);
      for (std::size_t expert = 0; expert < local_experts_; ++expert)
        record[expert] = rows.sent(expert, peer).count;
      record.back() = flag;
    }
    counts_.all_to_all(on);
    rows.expect([&](std::size_t expert, int peer) { return counts_.record_from(peer)[expert]; });
  }

  Communicator* group_;
  int experts_;
  int top_k_;
  std::size_t local_experts_;
  scratch_memory staging_;  ///< On the host: the choices, and then a table's indices.
  record_exchange<Communicator> counts_;
  std::vector<std::shared_ptr<routing_table>> tables_;
};

}  // namespace stint::detail

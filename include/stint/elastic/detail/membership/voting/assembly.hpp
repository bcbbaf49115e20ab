#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <stint/elastic/detail/membership/client.hpp>

namespace stint::detail {

/// The members of a generation as they decide things together. Each decision is a settled round,
/// so all survivors take it or none does.
class assembly {
 public:
  assembly(membership_client& control, generation_view place)
      : control_{&control}, place_{std::move(place)} {}

  const generation_view& place() const { return place_; }
  const process& self() const { return control_->self(); }

  vote_set agree(std::string answer) const {
    return control_->round(place_.generation, round_kind::exchange,
                           vote_set::of(place_.rank(), std::move(answer)));
  }

  /// Collective. The generation ends in order after this round.
  void end_generation() const {
    auto mine = vote_set::of(place_.rank(), "");
    mine.ends_generation = true;
    control_->round(place_.generation, round_kind::exchange, mine);
  }

  /// In rank order. The first call is collective.
  const std::vector<process>& members() {
    if (members_.empty()) {
      for (const auto& text : agree(pack(self())).by_rank(place_.size)) {
        members_.push_back(unpack<process>(text));
      }
    }
    return members_;
  }

  const process& member(int rank) { return members().at(static_cast<std::size_t>(rank)); }

 private:
  membership_client* control_;
  generation_view place_;
  std::vector<process> members_;
};

}  // namespace stint::detail

#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <stint/comm/detail/nccl/ids.hpp>
#include <stint/comm/detail/nccl/launch.hpp>
#include <stint/comm/detail/nccl/resize_plan.hpp>

// The ways in which `stint::nccl` makes a communicator. All are collective, and block under the
// timeout.
namespace stint::detail {

/// For `ncclCommSplit` and `ncclCommShrink`, which report their progress on the parent.
inline nccl_family::handle make_child(
    nccl_family& family, nccl_handle& parent, const std::string& name,
    const group_settings& settings,
    const std::function<ncclResult_t(ncclComm_t* child, ncclConfig_t*)>& start) {
  auto config = nccl_config_for(settings);
  family.call(parent, name, [&] { return start(&parent.partner, &config); });
  ncclComm_t made = nullptr;
  family.poll(name, [&] {
    family.with_lock([&] {
      if (std::atomic_ref{parent.partner}.load() != nullptr) std::swap(made, parent.partner);
    });
    return made != nullptr;
  });
  auto child = family.add_member(made);
  family.call(*child, name, [] { return ncclSuccess; });
  family.throw_if_failed();
  return child;
}

/// Connects each rank of these communicators to the one before it and the one after it. NCCL would
/// do so in the first send or receive, and block the calling thread until the peer has called too.
inline void connect_neighbours(nccl_family& family,
                               const std::vector<std::pair<nccl_handle*, position>>& groups) {
  cuda::stream stream{family.gpu()};
  const std::span scratch{family.scratch(), nccl_family::scratch_bytes};
  std::vector<stream_call> requests;
  for (const auto& [member, place] : groups) {
    const int next = (place.index + 1) % place.count;
    const int previous = (place.index + place.count - 1) % place.count;
    const auto pass_byte = [&, group = member](int to, int from) {
      const outgoing send{scratch.subspan(1, 1), to};
      const incoming receive{scratch.subspan(2, 1), from};
      requests.push_back({group, "connecting neighbours", &stream, [send, receive, group, &stream] {
                            return call_point_to_point({&send, 1}, {&receive, 1}, group->comm,
                                                       stream.native_handle());
                          }});
    };
    if (place.count > 1) pass_byte(next, previous);
    if (place.count > 2) pass_byte(previous, next);
  }
  if (requests.empty()) return;
  launch(family, requests);
  family.wait("connecting neighbours", [&] {
    return std::ranges::all_of(groups,
                               [](const auto& each) { return each.first->calls.refresh(); });
  });
}

/// Makes a family's first communicator: from a parent if the resize plan allows, or else afresh.
///
/// It creates the planned splits at the same time, from ids of their own. `ncclCommSplit` would
/// take as long for each as for the whole, one after another. A split that the last generation has
/// left with the same ranks is kept, with its connections.
class nccl_connector {
 public:
  struct parent {
    ncclComm_t comm = nullptr;  ///< Owned.
    parent_offer offer{};
    std::vector<std::pair<ncclComm_t, group_history>> groups{};  ///< Owned.
  };

  struct result {
    nccl_family::handle world;
    std::vector<nccl_family::handle> splits;
  };

  nccl_connector(nccl_family& family, const bootstrap& setup, parent before)
      : family_{&family}, setup_{&setup}, made_{family.add_member(before.comm), {}} {
    keep_groups(before.groups);
    if (setup.generation == 0 || setup.size == 1) return;
    before.offer.can_grow = setup.may_grow && growth_.grow != nullptr;
    std::vector<parent_offer> offers;
    for (const auto& text : setup.exchange(before.offer.text())) {
      offers.push_back(parent_offer::from(text));
    }
    plan_ = plan_resize(offers);
  }

  resize_plan::way way() const { return plan_.by; }

  result connect() && {
    try {
      make_all();
      return std::move(made_);
    } catch (const config_error& refusal) {
      // The parent is gone, so the next attempt starts afresh.
      if (plan_.by != resize_plan::way::create) throw regroup{refusal.what()};
      throw config_error{std::string{refusal.what()} + "; has each rank a GPU of its own?"};
    }
  }

 private:
  static constexpr const char* creating = "creating a communicator";

  /// Fills in the splits with the communicators that are kept, and empty members for the others.
  void keep_groups(const std::vector<std::pair<ncclComm_t, group_history>>& left) {
    const auto& plans = setup_->splits;
    std::vector<nccl_family::handle> candidates;
    std::string offer;
    for (const auto& [comm, history] : left) {
      candidates.push_back(family_->add_member(comm));
      for (const auto& plan : plans) offer += history.fits(plan) ? history.offer_for(plan) : "";
    }
    const group_offers offers{plans.empty() || setup_->size == 1 ? std::vector{offer}
                                                                 : setup_->exchange(offer)};
    for (const auto& plan : plans) {
      const auto found = std::ranges::find_if(left, [&](const auto& each) {
        return each.second.fits(plan) && offers.agree_with(each.second, plan);
      });
      if (found == left.end()) {
        made_.splits.push_back(family_->add_member(nullptr));
        continue;
      }
      auto& member = *made_.splits.emplace_back(candidates[std::size_t(found - left.begin())]);
      member.is_kept = true;
      family_->with_lock([&] { member.history = found->second; });
    }
    for (const auto& each : candidates) {
      if (!each->is_kept) family_->discard(each);
    }
  }

  void make_all() {
    if (plan_.by == resize_plan::way::create || setup_->rank >= plan_.parent_size) {
      // By an abort, since `ncclCommDestroy` would wait for the ranks that are gone.
      family_->discard(std::exchange(made_.world, family_->add_member(nullptr)));
    }
    auto ids = share_ids();
    std::vector<std::pair<nccl_handle*, position>> senders;
    for (std::size_t i = 0; i < made_.splits.size(); ++i) {
      auto& member = *made_.splits[i];
      const auto& plan = setup_->splits[i];
      if (member.is_kept) continue;
      begin_creating(member, plan.place, plan.settings, ids.at(i + 1));
      if (plan.sends) senders.emplace_back(&member, plan.place);
    }
    if (plan_.by == resize_plan::way::create) {
      begin_creating(*made_.world, {setup_->rank, setup_->size}, setup_->settings, ids[0]);
    } else {
      plan_.by == resize_plan::way::shrink ? shrink() : grow(ids[0].at(0));
    }
    family_->end_call(*made_.world, creating);
    for (const auto& each : made_.splits) family_->end_call(*each, creating);
    family_->throw_if_failed();
    connect_neighbours(*family_, senders);
    if (setup_->keeps_groups && family_->can_abort_one()) begin_histories(ids);
  }

  void begin_histories(const std::vector<std::vector<nccl_id>>& ids) {
    family_->with_lock([&] {
      for (std::size_t i = 0; i < made_.splits.size(); ++i) {
        if (made_.splits[i]->is_kept) continue;
        const auto& id = ids.at(i + 1).at(0).internal;
        made_.splits[i]->history = {setup_->splits[i].name, setup_->splits[i].place,
                                    std::hash<std::string_view>{}({id, sizeof id})};
      }
    });
  }

  /// The world's ids, and then each split's.
  std::vector<std::vector<nccl_id>> share_ids() {
    nccl_ids ids;
    const auto add = [&](int color, position place, int roots,
                         const std::function<ncclResult_t(ncclUniqueId*)>& make) {
      ids.add(color, place, roots, [&](ncclUniqueId* id) {
        family_->call(*made_.world, "making an id", [&] { return make(id); });
        family_->throw_if_failed();
      });
    };
    const auto roots_for = [&](int size) {
      return (size - 1) / std::max(1, setup_->ranks_per_root) + 1;
    };
    const position world{setup_->rank, setup_->size};
    if (plan_.by == resize_plan::way::grow) {
      add(0, world, 1, [&](ncclUniqueId* id) { return growth_.make_id(made_.world->comm, id); });
    } else {
      add(0, world, plan_.by == resize_plan::way::create ? roots_for(world.count) : 0,
          ncclGetUniqueId);
    }
    for (std::size_t i = 0; const auto& each : setup_->splits) {
      const int roots = made_.splits[i++]->is_kept ? 0 : roots_for(each.place.count);
      add(each.color, each.place, roots, ncclGetUniqueId);
    }
    return ids.found_in(world.count == 1 ? std::vector{ids.offer()}
                                         : setup_->exchange(ids.offer()));
  }

  void begin_creating(nccl_handle& member, position place, const group_settings& settings,
                      std::vector<nccl_id>& ids) {
    begin(member, creating, settings, [&](ncclComm_t* made, ncclConfig_t* config) {
      return ids.size() == 1
                 ? ncclCommInitRankConfig(made, place.count, ids[0], place.index, config)
                 : ncclCommInitRankScalable(made, place.count, place.index,
                                            static_cast<int>(ids.size()), ids.data(), config);
    });
  }

  /// The abort flag also keeps the child from sharing anything with a parent that lost a rank.
  void shrink() {
    auto child = make_child(*family_, *made_.world, "ncclCommShrink", setup_->settings,
                            [&](auto* made, auto* config) {
                              return ncclCommShrink(made_.world->comm, plan_.excluded.data(),
                                                    static_cast<int>(plan_.excluded.size()), made,
                                                    config, NCCL_SHRINK_ABORT);
                            });
    family_->discard(std::exchange(made_.world, std::move(child)));
  }

  void grow(const nccl_id& id) {
    auto& world = *made_.world;
    const int rank = setup_->rank;
    const bool is_new = rank >= plan_.parent_size;
    begin(world, "ncclCommGrow", setup_->settings, [&](ncclComm_t* made, ncclConfig_t* config) {
      return growth_.grow(world.comm, setup_->size, is_new || rank == 0 ? &id : nullptr,
                          is_new ? rank : -1, made, config);
    });
    family_->end_call(world, "ncclCommGrow");
    ncclComm_t replaced = nullptr;
    family_->with_lock([&] { std::swap(replaced, world.partner); });
    family_->discard(family_->add_member(replaced));
  }

  /// For the calls that hand out their communicator at once, and report their progress on it.
  void begin(nccl_handle& member, const std::string& name, const group_settings& settings,
             const std::function<ncclResult_t(ncclComm_t*, ncclConfig_t*)>& call) {
    auto config = nccl_config_for(settings);
    family_->begin_call(member, name, [&] {
      const auto status = call(&member.init_output, &config);
      if (auto* made = std::atomic_ref{member.init_output}.load()) {
        member.partner = std::exchange(member.comm, made);
      }
      return status;
    });
  }

  nccl_family* family_;
  const bootstrap* setup_;
  nccl_growth growth_{family_->settings().version()};
  result made_;
  resize_plan plan_;
};

}  // namespace stint::detail

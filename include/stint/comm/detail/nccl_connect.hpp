#pragma once

#include <atomic>
#include <cstring>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/detail/nccl_family.hpp>
#include <stint/comm/detail/succession.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/core/mesh.hpp>

// The ways to make an NCCL communicator. All are collective, and block under the timeout.
namespace stint::detail {

/// nvcc 13.0 crashes on a vector of NCCL's own struct, which has no name.
struct nccl_id : ncclUniqueId {};
static_assert(sizeof(nccl_id) == sizeof(ncclUniqueId));

/// For `ncclCommSplit` and `ncclCommShrink`, which report their progress on the parent.
inline nccl_family::handle make_child(
    nccl_family& family, nccl_handle& parent, const std::string& name,
    const std::function<ncclResult_t(ncclComm_t* child, ncclConfig_t*)>& start) {
  auto config = non_blocking();
  family.call(parent, name, [&] { return start(&parent.partner, &config); });
  ncclComm_t made = nullptr;
  family.poll(name, [&] {
    family.inside([&] {
      if (std::atomic_ref{parent.partner}.load() != nullptr) std::swap(made, parent.partner);
    });
    return made != nullptr;
  });
  auto child = family.admit(made);
  family.call(*child, name, [] { return ncclSuccess; });
  family.throw_if_failed();
  return child;
}

/// Makes a family's first communicator, from a parent if all ranks agree that that will do.
class nccl_connector {
 public:
  struct parent {
    ncclComm_t comm = nullptr;  ///< Owned.
    parent_offer offer{};
  };

  nccl_connector(nccl_family& family, const bootstrap& setup, const parent& before)
      : family_{&family}, setup_{&setup}, member_{family.admit(before.comm)} {
    if (setup.generation == 0 || setup.size == 1) return;
    std::vector<parent_offer> offers;
    for (const auto& text : setup.exchange(before.offer.text())) {
      offers.push_back(parent_offer::from(text));
    }
    plan_ = plan_succession(offers);
  }

  succession::way way() const { return plan_.by; }

  nccl_family::handle connect() && {
    try {
      if (plan_.by == succession::way::create) return create();
      return plan_.by == succession::way::shrink ? shrink() : grow();
    } catch (const config_error& refusal) {
      // The parent is gone, so the next attempt starts afresh.
      if (plan_.by != succession::way::create) throw regroup{refusal.what()};
      throw config_error{std::string{refusal.what()} + "; has each rank a GPU of its own?"};
    }
  }

 private:
  using id_source = std::function<ncclResult_t(ncclUniqueId*)>;

  nccl_family::handle create() {
    drop_parent();
    // Each id is a root that serves its share of the ranks. It should be the first of them.
    const int size = setup_->size;
    const int roots = (size - 1) / std::max(1, setup_->ranks_per_root) + 1;
    bool is_root = false;
    for (int root = 0; root < roots; ++root) {
      is_root = is_root || position{root, roots}.share_of(size).begin == setup_->rank;
    }
    auto ids = share_ids(roots, is_root ? id_source{ncclGetUniqueId} : nullptr);
    return start("creating a communicator", [&](ncclComm_t* made, ncclConfig_t* config) {
      return roots == 1
                 ? ncclCommInitRankConfig(made, size, ids.at(0), setup_->rank, config)
                 : ncclCommInitRankScalable(made, size, setup_->rank, roots, ids.data(), config);
    });
  }

  /// The abort flag also keeps the child from sharing anything with a parent that lost a rank.
  nccl_family::handle shrink() {
    auto child = make_child(*family_, *member_, "ncclCommShrink", [&](auto* made, auto* config) {
      return ncclCommShrink(member_->comm, plan_.excluded.data(),
                            static_cast<int>(plan_.excluded.size()), made, config,
                            NCCL_SHRINK_ABORT);
    });
    family_->discard(member_);
    return child;
  }

  nccl_family::handle grow() {
    const auto& library = family_->library();
    const int rank = setup_->rank;
    const bool is_new = rank >= plan_.parent_size;
    if (is_new) drop_parent();
    const id_source make_id = [&](ncclUniqueId* id) {
      return library.id_to_grow(member_->comm, id);
    };
    const auto id = share_ids(1, rank == 0 ? make_id : nullptr).at(0);
    return start("ncclCommGrow", [&](ncclComm_t* made, ncclConfig_t* config) {
      return library.grow(member_->comm, setup_->size, is_new || rank == 0 ? &id : nullptr,
                          is_new ? rank : -1, made, config);
    });
  }

  /// Always by an abort: `ncclCommDestroy` would wait for the ranks that are gone.
  void drop_parent() { family_->discard(std::exchange(member_, family_->admit(nullptr))); }

  /// The ids of the ranks that have a `source`. They are new, so none can be out of date.
  std::vector<nccl_id> share_ids(int count, const id_source& source) {
    std::vector<nccl_id> ids(static_cast<std::size_t>(count));
    const auto bytes = std::as_writable_bytes(std::span{ids});
    if (source) family_->call(*member_, "making an id", [&] { return source(ids.data()); });
    family_->throw_if_failed();
    if (setup_->size == 1) return ids;
    std::string all;
    const auto mine = source ? to_hex(bytes.first(sizeof(ncclUniqueId))) : "";
    for (const auto& each : setup_->exchange(mine)) all += each;
    if (all.size() != 2 * bytes.size()) throw regroup{"the ranks differ in ranks_per_root"};
    from_hex(all, bytes);
    return ids;
  }

  /// For the calls that hand out their communicator at once, and report their progress on it.
  nccl_family::handle start(const std::string& name,
                            const std::function<ncclResult_t(ncclComm_t*, ncclConfig_t*)>& call) {
    auto config = non_blocking();
    family_->call(*member_, name, [&] {
      const auto status = call(&member_->newborn, &config);
      if (auto* made = std::atomic_ref{member_->newborn}.load()) {
        member_->partner = std::exchange(member_->comm, made);
      }
      return status;
    });
    ncclComm_t replaced = nullptr;
    family_->inside([&] { std::swap(replaced, member_->partner); });
    family_->discard(family_->admit(replaced));
    return member_;
  }

  nccl_family* family_;
  const bootstrap* setup_;
  nccl_family::handle member_;
  succession plan_;
};

}  // namespace stint::detail

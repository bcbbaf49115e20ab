#include <functional>
#include <memory>

#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/recovery/peer_restore.hpp>
#include <stint/elastic/recovery.hpp>

namespace stint::detail {

/// Offers this process's state to its peers, and adds the tiers that restore from theirs.
class recovery_component final : public builtin_component {
 public:
  static constexpr auto name = "recovery";

  explicit recovery_component(job_context& job)
      : job_{&job}, transfer_{job.rpc, job.device, job.rules} {}

  bool before_join(join_attempt& join) override {
    release_state();
    join.until_joined.push_back(transfer_.offer_as_spare(job_->live_state()));
    return true;
  }

  void before_restore(restore_attempt& restore) override {
    const peer_restore peers{restore, transfer_, healing_};
    restore.gen.can_heal = true;
    restore.tiers[restore_attempt::tier::peers] = [peers] { return peers.heal(); };
    restore.tiers[restore_attempt::tier::spares] = [peers] { return peers.heal_with_spares(); };
    restore.read_once = std::bind_front(&peer_restore::read_once, peers);
    restore.equalise = [peers] { peers.equalise(); };
  }

  void after_restore(generation_context& /*gen*/, restored_from /*source*/) override {
    transfer_.note_restored();
  }

  void release_state() noexcept override { healing_.reset(); }

 private:
  job_context* job_;
  state_transfer transfer_;
  std::shared_ptr<healing> healing_;  ///< One that goes on beside a step.
};

}  // namespace stint::detail

namespace stint::components {

component_list recovery() {
  return detail::builtin<detail::recovery_component>(detail::hook_order::recovery);
}

}  // namespace stint::components

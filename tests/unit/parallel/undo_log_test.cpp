// The copy that takes a communicating update back.
#include <numeric>

#include <stint/elastic/detail/recovery/undo_log.hpp>

#include "support.hpp"

namespace {

struct updating {
  updating() {
    std::iota(large.begin(), large.end(), 0);
    state.add("muon.large", large);
    state.add("small", small);
    whole.confirm({1, 7}, 1);
  }

  void update(const std::vector<std::string>& patterns) {
    undo.record(whole, patterns);
    device.synchronize();
    undo.begin();
    for (auto& each : large) ++each;
  }

  bool has_updates(int count) const {
    return std::ranges::all_of(large, [&](int each) { return each == count++; });
  }

  std::vector<int> large = std::vector<int>(4'200'000);  // More than is swapped at once.
  std::vector<int> small{5};
  stint::state state;
  stint::detail::state_contents& whole = stint::detail::state_access::of(state);
  stint::detail::device_copier<stint::cpu> device{stint::cpu{}};
  stint::detail::undo_log undo{device};
};

}  // namespace

TEST_SUITE_BEGIN("undo_log");

TEST_CASE_FIXTURE(updating, "a step that was put back for a save can still count, or not") {
  for (const bool counts : {false, true}) {
    update({});
    undo.revert_if_undecided();  // Too early: the update may still be writing.
    CHECK(whole.blocks.held().empty());
    undo.await_verdict();
    undo.revert_if_undecided();
    undo.revert_if_undecided();
    CHECK((has_updates(0) && whole.blocks.is_all_held()));
    counts ? undo.keep() : undo.revert();
    CHECK(has_updates(counts ? 1 : 0));
    CHECK(whole.blocks.is_all_held() != counts);
  }
}

TEST_CASE_FIXTURE(updating, "only the named tensors are copied, and a name must be the state's") {
  CHECK_FAILS(stint::config_error, "overwrites 'large', which is not in", update({"large"}));
  update({"muon.*", "stage2.*"});
  small[0] = 6;
  undo.revert();
  CHECK((has_updates(0) && small[0] == 6));
}

TEST_CASE_FIXTURE(updating, "nothing is put back once a tensor has been removed") {
  update({});
  state.remove("small");
  undo.revert();
  CHECK((has_updates(1) && whole.blocks.held().empty()));
}

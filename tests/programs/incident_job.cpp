// A job that slows down or crashes on request, to show what a run's records make of that.
//
//   STEPS          the length of the run, whose steps sleep for 25 ms
//   CHANGE_AT      from this step on, what CHANGE names makes them take 100 ms:
//   CHANGE         the last `rank`, the `data` of each rank in turn, the whole `job`, a larger
//                  `batch`, more `work` or another `phase`
//   CRASH          in generation 1, the last rank prints a token, and then has a `null` pointer, an
//                  `overflow` of its stack, an `abort`, an `exception`, or a forked `worker` that
//                  crashes
//   OWN_KEY        a file with a key, under which the program encrypts its whole run directory
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#include <stint/stint.hpp>
#include <stint/store/wrappers.hpp>

#include "stores.hpp"

namespace {

[[gnu::noinline]] void follow_null_pointer() {
  volatile int* volatile nowhere = nullptr;
  *nowhere = 1;  // NOLINT(clang-analyzer-core.NullDereference)
}

[[gnu::noinline]] int descend(int depth) {  // NOLINT(misc-no-recursion)
  std::array<volatile int, 1024> frame{};
  frame[0] = depth;
  return depth < 0 ? 0 : descend(depth + 1) + frame[0];
}

void crash(const std::string& how) {
  std::fputs("the token is made-up-token \x1b[2J\n", stderr);
  if (how == "null") follow_null_pointer();
  if (how == "overflow") std::printf("%d\n", descend(0));
  if (how == "abort") std::abort();
  if (how == "worker") {
    if (::fork() == 0) follow_null_pointer();
    ::wait(nullptr);
  }
  throw stint::error{"the planted crash"};
}

stint::options options_for(const stint::environment& script) {
  auto options = stint::options::from_environment();
  options.checkpoint_every = 0;
  options.checkpoint_at_finish = false;
  options.wrap_checkpoints = stint::store_wrappers{};
  options.stores = known_stores();
  if (const auto key = script.text("OWN_KEY")) {
    options.run_store = stint::encrypted_store{stint::directory_store{options.run_dir},
                                               stint::wrapping_key::from_file(*key)};
  }
  return options;
}

stint::seconds length_of_step(const std::string& change, bool is_last, bool has_turn) {
  bool is_slow = !change.empty();
  if (change == "rank") is_slow = is_last;
  if (change == "data") is_slow = has_turn;
  return stint::seconds{is_slow ? 0.1 : 0.025};
}

void train(const stint::environment& script) {
  const auto change_at = script.number<int>("CHANGE_AT").value_or(0);
  std::array<float, 1> weights{};
  std::array<float, 1> gradient{};
  stint::sampler sampler{1000, 1};
  stint::cpu::stream stream;
  stint::state state;
  state.add("weights", weights);
  sampler.add_to(state);

  stint::job<stint::host>{options_for(script)}.run([&](auto& gen) {
    gen.restore(state);
    const auto place = gen.mesh().along("data");
    const bool is_last = place.index == place.count - 1;
    while (gen.steps_remain(script.number<int>("STEPS").value_or(0))) {
      if (const auto how = script.text("CRASH");
          how && is_last && gen.number() == 1 && gen.step() == 3)
        crash(*how);
      const auto change = gen.step() >= change_at ? script.text("CHANGE").value_or("") : "";
      std::this_thread::sleep_for(
          length_of_step(change, is_last, gen.step() % place.count == place.index));
      sampler.next(change == "batch" ? 64 : 16, place);
      gen.group("data").all_reduce(gradient, stream);
      gen.commit(stream, [&] { ++weights[0]; },
                 {.work = change == "work" ? 5000 : 0, .phase = change == "phase" ? 1 : 0});
    }
  });
}

}  // namespace

int main() {
  return stint::guarded_main([] { train(stint::environment::of_process()); });
}

// A loop that knows nothing of stint's jobs or communicators, and only saves and resumes with it.
// Start WORLD_SIZE processes, each with its RANK, as `torchrun --no-python` does.
#include <iostream>
#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/checkpointer.hpp>
#include <stint/checkpoint/pretrained.hpp>
#include <stint/comm/store_bootstrap.hpp>
#include <stint/core/environment.hpp>
#include <stint/launch/guarded_main.hpp>
#include <stint/store/directory.hpp>

int main() {
  return stint::guarded_main([] {
    const auto variables = stint::environment::of_process();
    const stint::mesh ranks{variables.number<int>("RANK").value_or(0),
                            variables.number<int>("WORLD_SIZE").value_or(1)};
    const stint::directory_store run{variables.text("RUN_DIR").value_or("runs/checkpoint_only")};
    const auto steps = variables.number<std::int64_t>("STEPS").value_or(100);

    // Any all-gather of texts will do, such as your MPI's. This one needs an empty directory.
    stint::text_exchange all_gather;
    if (ranks.size() > 1) {
      const stint::directory_store meeting{variables.text("MEETING_DIR").value_or("")};
      all_gather = stint::bootstrap_through(meeting, ranks.rank(), ranks.size()).exchange;
    }

    // This rank holds a flat part of a 10 by 7 matrix.
    const auto mine = ranks.along("data").share_of(70);
    std::vector<float> weights(static_cast<std::size_t>(mine.end - mine.begin));
    float rate = 0.25F;
    stint::state state;
    state.add("weights", weights, {.shape = {10, 7}, .region = mine, .split_over = {"data"}});
    state.add_small("rate", rate);

    stint::cpu::stream stream;
    stint::checkpointer<stint::cpu> checkpoints{run, {.keep = 2, .keep_every = 50}};
    const auto generation = stint::next_generation(run);  // Before any rank can have saved.
    const auto resumed = checkpoints.restore(state, all_gather);
    if (const auto model = variables.text("PRETRAINED"); model && !resumed) {
      stint::load_pretrained(state, stint::directory_store{*model}, "",
                             {.allow_missing = true, .allow_extra = true, .convert_floats = true});
    }

    const auto first = resumed ? resumed->step : 0;
    if (ranks.rank() == 0) std::cout << "starting after step " << first << '\n';
    for (auto step = first + 1; step <= steps; ++step) {
      for (auto target = mine.begin; auto& weight : weights) {
        weight -= rate * (weight - static_cast<float>(target++));
      }
      rate *= 0.875F;
      // The copy is made by the end of this line, and is written in the background.
      if (step % 10 == 0) checkpoints.save(state, ranks, {generation, step}, stream);
    }
    checkpoints.flush();
  });
}

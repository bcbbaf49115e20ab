// What `--device cuda` runs.
#include "gpt/cuda_engine.hpp"
#include "gpt/main.hpp"
#include "gpt/trainer.hpp"

int gpt::run_program(program which, int argc, char** argv) {
  return stint::guarded_main([&] {
    if (const auto settings = read_settings(which, argc, argv, {"cuda"})) {
      trainer<cuda_engine>{*settings}.run();
    }
  });
}

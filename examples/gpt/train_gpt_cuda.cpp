// What `train_gpt --device cuda` runs.
#include "gpt/cuda_engine.hpp"
#include "gpt/trainer.hpp"

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    if (const auto settings = gpt::read_settings(argc, argv, {"cuda"})) {
      gpt::trainer<gpt::cuda_engine>{*settings}.run();
    }
  });
}

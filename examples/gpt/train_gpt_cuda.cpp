// What `train_gpt --device cuda` runs.
#include "cuda_engine.hpp"
#include "trainer.hpp"

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    if (const auto settings = gpt::read_settings(argc, argv, {"cuda"})) {
      gpt::trainer<gpt::cuda_engine>{*settings}.run();
    }
  });
}

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "gpt/cpu_engine.hpp"
#include "gpt/main.hpp"
#include "gpt/trainer.hpp"

namespace {

/// Replaces this process with the CUDA program, which is separate so that this one needs no CUDA.
[[noreturn]] void become_cuda_program(char** argv) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe").string() + "_cuda";
  ::execv(program.c_str(), argv);
  const auto why = errno == ENOENT ? "it is missing; only a build with CUDA and NCCL makes it"
                                   : std::generic_category().message(errno);
  throw stint::config_error{"--device cuda cannot run " + program + ": " + why};
}

}  // namespace

int gpt::run_program(program which, int argc, char** argv) {
  return stint::guarded_main([&] {
    const auto settings = read_settings(which, argc, argv, {"cpu", "cuda"});
    if (!settings) return;
    if (settings->device == "cuda") become_cuda_program(argv);
    trainer<cpu_engine>{*settings}.run();
  });
}

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "gpt/cpu_engine.hpp"
#include "gpt/trainer.hpp"

namespace {

/// Replaces this process with the CUDA program, which is separate so that this one needs no CUDA.
[[noreturn]] void become_train_gpt_cuda(char** argv) {
  const auto program = std::filesystem::read_symlink("/proc/self/exe").string() + "_cuda";
  ::execv(program.c_str(), argv);
  const auto why = errno == ENOENT ? "it is missing; only a build with CUDA and NCCL makes it"
                                   : std::generic_category().message(errno);
  throw stint::config_error{"--device cuda cannot run " + program + ": " + why};
}

}  // namespace

int main(int argc, char** argv) {
  return stint::guarded_main([&] {
    const auto settings = gpt::read_settings(argc, argv, {"cpu", "cuda"});
    if (!settings) return;
    if (settings->device == "cuda") become_train_gpt_cuda(argv);
    gpt::trainer<gpt::cpu_engine>{*settings}.run();
  });
}

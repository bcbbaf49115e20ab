#pragma once

#include <cstdint>

namespace gpt {

/// `train_moe` is `train_gpt` with experts.
enum class program : std::uint8_t { train_gpt, train_moe };

/// Reads the command line, and runs the trainer of trainer.hpp. A program links either
/// main_on_cpu.cpp or main_on_gpu.cpp for it.
int run_program(program which, int argc, char** argv);

}  // namespace gpt

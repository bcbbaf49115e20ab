#include "settings.hpp"

#include <fmt/core.h>

#include "command_line.hpp"

namespace gpt {

std::optional<settings> read_settings(int argc, char** argv,
                                      const std::vector<std::string>& devices) {
  settings result;
  result.device = devices.front();
  CLI::App app{"Trains a GPT-2 on the bytes of a file. Start it with `stint run`.", "train_gpt"};
  const auto number = [&](const char* flag, auto& value, std::int64_t least, std::int64_t most,
                          const char* help) {
    return app.add_option(flag, value, help)->check(CLI::Range(least, most))->capture_default_str();
  };
  constexpr std::int64_t many = 1'000'000'000;
  app.add_option("--data", result.data, "The text to learn")->required()->type_name("FILE");
  number("--steps", result.training.steps, 1, many, "Train up to this step")
      ->required()
      ->default_str("");
  number("--batch", result.batch, 1, 1 << 20, "Sequences in a step, over all ranks");
  number("--layers", result.shape.layers, 1, 1024, "Transformer blocks");
  number("--heads", result.shape.heads, 1, 1024, "Attention heads");
  number("--width", result.shape.width, 1, 1 << 16, "Embedding width");
  number("--context", result.shape.context, 1, 1 << 16, "Bytes in a sequence");
  number("--seed", result.seed, 0, INT64_MAX, "For the weights and the order of the data");
  number("--checkpoint-every", result.checkpoint_every, 0, many, "Steps; 0 for the last only")
      ->envname("STINT_CHECKPOINT_EVERY");
  number("--validate-every", result.validate_every, 0, many, "Steps; 0 for the last only");
  number("--sample", result.sample_bytes, 0, 1 << 20, "Bytes to generate at the end");
  app.add_flag("--exact", result.exact, "Get the same bits on any number of ranks, more slowly");
  app.add_flag("--zero", result.zero, "Divide the optimizer's state among the data ranks");
  number("--tensor-parallel", result.tensor_ranks, 1, 1024, "Ranks that share each block");
  app.add_option("--device", result.device, "fp32 on the CPU, or BF16 on a GPU for each rank")
      ->check(CLI::IsMember(devices))
      ->capture_default_str();
  if (!parse_command_line(app, argc, argv)) return std::nullopt;
  if (result.shape.width % result.shape.heads != 0) {
    throw stint::config_error{fmt::format("--width {} is not a multiple of --heads {}",
                                          result.shape.width, result.shape.heads)};
  }
  if (result.shape.heads % result.tensor_ranks != 0) {
    throw stint::config_error{fmt::format("--heads {} is not a multiple of --tensor-parallel {}",
                                          result.shape.heads, result.tensor_ranks)};
  }
  return result;
}

}  // namespace gpt

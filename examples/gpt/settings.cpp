#include "gpt/settings.hpp"

#include <fmt/core.h>
#include <fnmatch.h>

#include <map>

#include "command_line.hpp"
#include "gpt/features/pretrained.hpp"

namespace gpt {
namespace {

/// Lets the data loader, which has fingerprints of its own, change where its flags may change.
void extend_to_loader(std::vector<std::string>& allowed) {
  for (const auto& pattern : std::vector{allowed}) {
    const auto allows = [&](const char* flag) { return ::fnmatch(pattern.c_str(), flag, 0) == 0; };
    if (allows("--data")) allowed.emplace_back("data.cursor.tokens");
    if (allows("--seed")) allowed.emplace_back("data.cursor.seed");
  }
}

}  // namespace

stint::options job_options(const settings& given, const std::string& data_identity) {
  auto options = stint::options::from_environment();
  if (const auto tensor = static_cast<int>(given.tensor_ranks); tensor > 1) {
    if (options.ranks % tensor != 0) {
      throw stint::config_error{
          fmt::format("the number of ranks, {}, is not a multiple of --tensor-parallel {}",
                      options.ranks, tensor)};
    }
    options.axes = {{"data"}, {"tensor", tensor}};
  }
  options.checkpoint_every = given.checkpoint_every;
  options.notices = true;
  options.stores = known_stores();
  options.wrap_checkpoints = stint::store_wrappers{};
  options.fingerprint = {{"--data", data_identity},
                         {"--seed", std::to_string(given.seed)},
                         {"--layers", std::to_string(given.shape.layers)},
                         {"--heads", std::to_string(given.shape.heads)},
                         {"--width", std::to_string(given.shape.width)},
                         {"--context", std::to_string(given.shape.context)},
                         {"--vocabulary", std::to_string(given.shape.vocabulary)}};
  extend_to_loader(options.allow.fingerprint);
  options.live_fingerprint = {{"--steps", std::to_string(given.training.steps)},
                              {"--batch", std::to_string(given.batch)},
                              {"--rate", fmt::format("{}", given.training.peak_rate)},
                              {"--logits", given.logits_file.empty() ? "off" : "on"},
                              {"--validate-every", std::to_string(given.validate_every)},
                              {"--cross-check-every", std::to_string(given.cross_check_every)},
                              {"--device", given.device},
                              {"--exact", given.exact ? "on" : "off"},
                              {"--zero", given.zero ? "on" : "off"},
                              {"--tensor-parallel", std::to_string(given.tensor_ranks)}};
  // Tensor ranks generate the text together.
  if (given.tensor_ranks > 1)
    options.live_fingerprint["--sample"] = std::to_string(given.sample_bytes);
  return options;
}

std::optional<settings> read_settings(int argc, char** argv,
                                      const std::vector<std::string>& devices) {
  settings result;
  result.device = devices.front();
  CLI::App app{"Trains a GPT-2 on text or token files. Start it with `stint run`.", "train_gpt"};
  const auto number = [&](const char* flag, auto& value, std::int64_t least, std::int64_t most,
                          const char* help) {
    return app.add_option(flag, value, help)->check(CLI::Range(least, most))->capture_default_str();
  };
  constexpr std::int64_t many = 1'000'000'000;
  app.add_option("--data", result.data,
                 "Text, or llm.c or nanoGPT tokens; a path or a URL, with * in its name for many")
      ->required()
      ->type_name("FILE");
  using enum stint::token_format;
  const std::map<std::string, stint::token_format> formats{
      {"llmc", llmc}, {"nanogpt", nanogpt}, {"uint32", uint32}, {"text", text}};
  app.add_option_function<std::string>(
         "--data-format", [&](const std::string& name) { result.data_format = formats.at(name); },
         "If the files' names and first bytes do not tell")
      ->check(CLI::IsMember(formats));
  number("--steps", result.training.steps, 0, many, "Train up to this step; 0 only validates")
      ->required()
      ->default_str("");
  number("--batch", result.batch, 1, 1 << 20, "Sequences in a step, over all ranks");
  number("--layers", result.shape.layers, 1, 1024, "Transformer blocks");
  number("--heads", result.shape.heads, 1, 1024, "Attention heads");
  number("--width", result.shape.width, 1, 1 << 16, "Embedding width");
  number("--context", result.shape.context, 1, 1 << 16, "Tokens in a sequence");
  number("--vocabulary", result.shape.vocabulary, 1, 1 << 24, "Distinct tokens");
  app.add_option("--rate", result.training.peak_rate, "The peak learning rate")
      ->check(CLI::Range(0.0, 1.0))
      ->capture_default_str();
  app.add_option("--init-from", result.init_from,
                 "A GPT-2's safetensors, which also give the shape")
      ->type_name("PATH");
  app.add_option("--logits", result.logits_file,
                 "Write those of the first validation window, as fp32")
      ->type_name("FILE");
  number("--seed", result.seed, 0, INT64_MAX, "For the weights and the order of the data");
  number("--checkpoint-every", result.checkpoint_every, 0, many, "Steps; 0 for the last only")
      ->envname("STINT_CHECKPOINT_EVERY");
  number("--validate-every", result.validate_every, 0, many, "Steps; 0 for the last only");
  number("--cross-check-every", result.cross_check_every, 0, many,
         "Steps until all replicas compute the same sequence again; 0 for never");
  number("--sample", result.sample_bytes, 0, 1 << 20, "Bytes to generate at the end");
  app.add_flag("--exact", result.exact, "Get the same bits on any number of ranks, more slowly");
  app.add_flag("--zero", result.zero, "Divide the optimizer's state among the data ranks");
  number("--tensor-parallel", result.tensor_ranks, 1, 1024, "Ranks that share each block");
  app.add_option("--device", result.device, "fp32 on the CPU, or BF16 on a GPU for each rank")
      ->check(CLI::IsMember(devices))
      ->capture_default_str();
  if (!parse_command_line(app, argc, argv)) return std::nullopt;
  if (app.count("--rate") > 0) result.training.final_rate = result.training.peak_rate / 10;
  if (!result.init_from.empty()) {
    const auto stored = pretrained{result.init_from}.shape();
    const auto adopt = [&](const char* flag, std::size_t architecture::* field) {
      if (app.count(flag) == 0) result.shape.*field = stored.*field;
    };
    adopt("--layers", &architecture::layers);
    adopt("--heads", &architecture::heads);
    adopt("--width", &architecture::width);
    adopt("--context", &architecture::context);
    adopt("--vocabulary", &architecture::vocabulary);
    if (result.shape.heads == 0) {
      throw stint::config_error{result.init_from + " has no config.json, so give --heads"};
    }
  }
  if (result.shape.vocabulary != architecture{}.vocabulary) result.sample_bytes = 0;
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

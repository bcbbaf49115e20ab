#include "gpt/settings.hpp"

#include <fmt/core.h>
#include <fnmatch.h>

#include <map>
#include <tuple>
#include <utility>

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

void require_whole_replicas(const parallelism& layout, int ranks) {
  std::string flags;
  std::int64_t product = 1;
  const auto count = [&](const char* flag, int size) {
    if (size <= 1) return;
    flags += fmt::format("{}{} {}", flags.empty() ? "" : " times ", flag, size);
    product *= size;
  };
  const auto require_with = [&](const char* flag, int size) {
    const auto before = std::pair{flags, product};
    count(flag, size);
    if (ranks % product != 0) {
      throw stint::config_error{
          fmt::format("the number of ranks, {}, is not a multiple of {}", ranks, flags)};
    }
    std::tie(flags, product) = before;
  };
  count("--pipeline", layout.pipeline_ranks);
  count("--tensor-parallel", layout.tensor_ranks);
  require_with("--shard-ranks", layout.shard_ranks);
  require_with("--expert-parallel", layout.expert_ranks);
}

/// Refuses a model that the ranks cannot divide in that way.
void require_divisible(const architecture& shape, const parallelism& layout) {
  const auto require_multiple = [](const char* flag, std::size_t total, const char* by,
                                   auto parts) {
    if (total % static_cast<std::size_t>(parts) == 0) return;
    throw stint::config_error{
        fmt::format("{} {} is not a multiple of {} {}", flag, total, by, parts)};
  };
  require_multiple("--width", shape.width, "--heads", shape.heads);
  require_multiple("--heads", shape.heads, "--tensor-parallel", layout.tensor_ranks);
  require_multiple("--experts", shape.experts, "--expert-parallel", layout.expert_ranks);
  if (layout.interleave > 1 && layout.pipeline_ranks == 1)
    throw stint::config_error{"--interleave needs a --pipeline of at least 2 ranks"};
  if (layout.shard_ranks > 0 && !layout.fsdp && !layout.zero)
    throw stint::config_error{"--shard-ranks needs --fsdp or --zero"};
  if (std::cmp_greater(layout.stages(), shape.layers)) {
    throw stint::config_error{
        fmt::format("--pipeline {} with --interleave {} makes more stages than --layers {}",
                    layout.pipeline_ranks, layout.interleave, shape.layers)};
  }
}

}  // namespace

stint::options job_options(const settings& given, const std::string& data_identity) {
  auto options = stint::options::from_environment();
  const auto& layout = given.layout;
  require_whole_replicas(layout, options.ranks);
  options.axes = layout.axes();
  options.overlays = layout.overlays(given.shape);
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
  if (given.shape.experts > 0)
    options.fingerprint["--experts"] = std::to_string(given.shape.experts);
  extend_to_loader(options.allow.fingerprint);
  options.live_fingerprint = {{"--steps", std::to_string(given.training.steps)},
                              {"--batch", std::to_string(given.batch)},
                              {"--rate", fmt::format("{}", given.training.peak_rate)},
                              {"--logits", given.logits_file.empty() ? "off" : "on"},
                              {"--validate-every", std::to_string(given.validate_every)},
                              {"--cross-check-every", std::to_string(given.cross_check_every)},
                              {"--device", given.device},
                              {"--sample", std::to_string(given.sample_bytes)},
                              {"--exact", layout.exact ? "on" : "off"},
                              {"--zero", layout.zero ? "on" : "off"},
                              {"--fsdp", layout.fsdp ? "on" : "off"},
                              {"--shard-ranks", std::to_string(layout.shard_ranks)},
                              {"--tensor-parallel", std::to_string(layout.tensor_ranks)},
                              {"--pipeline", std::to_string(layout.pipeline_ranks)},
                              {"--interleave", std::to_string(layout.interleave)},
                              {"--micro-batches", std::to_string(layout.micro_batches)},
                              {"--expert-parallel", std::to_string(layout.expert_ranks)}};
  return options;
}

std::optional<settings> read_settings(program which, int argc, char** argv,
                                      const std::vector<std::string>& devices) {
  settings result;
  result.device = devices.front();
  auto& layout = result.layout;
  const bool has_experts = which == program::train_moe;
  CLI::App app{fmt::format("Trains a {} on text or token files. Start it with `stint run`.",
                           has_experts ? "mixture of experts" : "GPT-2"),
               has_experts ? "train_moe" : "train_gpt"};
  const auto number = [&](const char* flag, auto& value, std::int64_t least, std::int64_t most,
                          const char* help) {
    return app.add_option(flag, value, help)->check(CLI::Range(least, most))->capture_default_str();
  };
  constexpr std::int64_t many = 1'000'000'000;
  app.add_option("--data", result.data,
                 "Text or token files; a path or a URL, with * in its name for many")
      ->required()
      ->type_name("FILE");
  using enum stint::token_format;
  const std::map<std::string, stint::token_format> formats{
      {"llmc", llmc}, {"nanogpt", nanogpt}, {"uint16", uint16}, {"uint32", uint32}, {"text", text}};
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
  app.add_flag("--zero", layout.zero, "Divide the optimizer's state among the data ranks");
  app.add_flag("--fsdp", layout.fsdp, "Divide the weights and the gradients among them too");
  number("--shard-ranks", layout.shard_ranks, 0, 1 << 16,
         "Divide among only so many, with replicas of those (HSDP); 0 for all");
  number("--tensor-parallel", layout.tensor_ranks, 1, 1024, "Ranks that share each block");
  number("--pipeline", layout.pipeline_ranks, 1, 1024, "Ranks that divide the layers");
  number("--interleave", layout.interleave, 1, 1024, "Pipeline stages on each of those");
  number("--micro-batches", layout.micro_batches, 1, 1 << 16, "Parts of a data rank's sequences");
  if (has_experts) {
    result.shape.experts = 8;
    number("--experts", result.shape.experts, 1, 1024, "In each block; a token goes to two");
    number("--expert-parallel", layout.expert_ranks, 1, 1024, "Data ranks that divide the experts");
  } else {
    app.add_flag("--exact", layout.exact, "Get the same bits on any number of data ranks, slowly");
    app.add_option("--init-from", result.init_from,
                   "A GPT-2's safetensors, which also give the shape")
        ->type_name("PATH");
  }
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
  require_divisible(result.shape, layout);
  return result;
}

}  // namespace gpt

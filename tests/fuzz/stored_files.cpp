// libFuzzer targets for what is read from a store. STINT_FUZZ names one.
#include <cstdlib>
#include <map>
#include <set>
#include <string>

#include <stint/checkpoint/detail/save/completion.hpp>
#include <stint/checkpoint/pretrained.hpp>
#include <stint/data/token_dataset.hpp>

#include "../simulation/memory_store.hpp"

namespace {

using namespace stint::detail;

void require(bool holds) {
  if (!holds) std::abort();
}

/// Aborts if it is asked for anything but an index or a file directly in `model`.
struct fenced_store : simulation::memory_store {
  std::optional<std::uint64_t> size(key_type key) const {
    const bool is_index = key.starts_with("model/indexes/") && key.ends_with(".index") &&
                          key.find("..") == std::string::npos;
    require(is_index ||
            (key.rfind('/') == 5 && key.starts_with("model/") && key.size() > 6 && key[6] != '.'));
    return memory_store::size(key);
  }
};

/// Loads the small ones of the tensors that the files claim to have.
void load_all(const std::map<std::string, std::string>& files) {
  const fenced_store store;
  for (const auto& [name, bytes] : files) store.objects->emplace("model/" + name, bytes);
  stint::state state;
  std::map<std::string, std::vector<std::byte>> memory;
  for (const auto& [name, stored, shape] : stint::list_tensors(store, "model")) {
    if (volume(shape) > 4096) continue;
    const auto type =
        stored == "BF16" ? stint::dtype::f32 : dtype_named(stored).value_or(stint::dtype{});
    const auto count = static_cast<std::size_t>(volume(shape) / values_per_element(type));
    memory[name].resize(count * size_of(type));
    state.add(name, {memory[name].data(), count, type}, {shape});
  }
  stint::load_pretrained(state, store, "model",
                         {.allow_extra = true, .allow_misshapen = true, .convert_floats = true});
}

/// The input is the JSON, a form feed and the data, so that mutations keep the length right.
std::string framed(const std::string& input) {
  const std::uint64_t length = input.find('\f');
  if (length == std::string::npos) return input;
  return std::string{reinterpret_cast<const char*>(&length), sizeof length}
      .append(input, 0, length)
      .append(input, length + 1);
}

void fuzz_safetensors(const std::string& input) { load_all({{"a.safetensors", framed(input)}}); }

void fuzz_index(const std::string& input) {
  load_all({{"model.safetensors.index.json", input},
            {"a", framed(R"({"w":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})"
                         "\f12")}});
}

/// The input is what follows the checksum, which is made to match.
void fuzz_manifest(const std::string& input) {
  load_all({{"manifest.json", checksum_prefix(input) + input}, {"a", std::string(8, '\0')}});
}

/// The same for a writer's index of format 2. Its manifest is made to fit it, as a save would.
void fuzz_shard_index(const std::string& input) {
  const auto text = checksum_prefix(input) + input;
  const auto index = decode_index(text, "an index");
  manifest whole;
  std::set<std::uint64_t> seen;
  read_description_once(index, "an index", seen, whole);
  whole.at = index.at;
  whole.ranks = 1;
  whole.shards.rules = index.rules;
  whole.index_checksums = short_checksum_of(text);
  load_all({{"manifest.json", encode_manifest(whole)},
            {"indexes/000/00000.index", text},
            {"a", std::string(8, '\0')}});
}

/// The first two bytes choose the options.
void fuzz_tokens(const std::string& input) {
  if (input.size() < 2) return;
  const auto choice = static_cast<unsigned char>(input[0]);
  const auto cut = static_cast<unsigned char>(input[1]);
  const std::string key = choice % 2 == 0 ? "a.bin" : "a.txt";
  const simulation::memory_store store;
  store.objects->emplace(key, input.substr(2));
  const auto format = static_cast<stint::token_format>(choice / 2 % 5);
  const sample_index table{
      store, {open_token_file(store, key, format)}, {cut % 8 + 1, cut / 8 + 1}};
  std::vector<std::int32_t> inputs(static_cast<std::size_t>(table.context()));
  auto targets = inputs;
  try {
    for (std::uint64_t i = 0; i < table.samples(); ++i)
      table.read(i, inputs.data(), targets.data());
  } catch (const stint::damage_error& problem) {
    require(std::string_view{problem.what()}.starts_with("token "));
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  static const std::map<std::string, void (*)(const std::string&)> targets{
      {"manifest", fuzz_manifest},
      {"shard_index", fuzz_shard_index},
      {"safetensors", fuzz_safetensors},
      {"index", fuzz_index},
      {"tokens", fuzz_tokens}};
  static const char* const name = std::getenv("STINT_FUZZ");
  try {
    targets.at(name != nullptr ? name : "manifest")({bytes, bytes + size});
  } catch (const stint::error& problem) {
    require(*problem.what() != '\0');
  }
  return 0;
}

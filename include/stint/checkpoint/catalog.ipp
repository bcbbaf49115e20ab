#include <fmt/core.h>

#include <thread>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/detail/policy/rollback.hpp>
#include <stint/checkpoint/detail/save/publish.hpp>

namespace stint {
namespace detail {

inline void require_checkpoint(const any_store& run, const std::string& key) {
  if (run.size(manifest_key(key))) return;
  throw config_error{run.locate(key) + " is not a complete checkpoint: it has no manifest.json"};
}

inline std::vector<tensor_file> plan_export(std::vector<block> tensors, std::size_t file_bytes) {
  std::vector<tensor_file> files;
  for (auto& tensor : tensors) {
    if (files.empty() || files.back().bytes + tensor.bytes() > file_bytes) files.emplace_back();
    files.back().bytes += tensor.bytes();
    files.back().blocks.push_back(std::move(tensor));
  }
  for (std::size_t i = 0; i < files.size(); ++i) {
    files[i].name = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, files.size());
    files[i].lay_out(false);
  }
  return files;
}

inline void export_file(const stored_checkpoint& from, const tensor_file& file,
                        const any_store& out) {
  const auto image = map_pages(file.bytes);
  std::vector<block> targets;
  file.place_in(image.get(), [&](const block& tensor, std::byte* place) {
    targets.emplace_back(tensor).data = place;
  });
  complete_plan(targets, from.sources(), from.path()).execute(nullptr, read_ahead::on);
  create_new(out, file.name, {image.get(), file.bytes});
}

inline void copy_files(const any_store& run, const std::string& folder, const any_store& out,
                       stored_checkpoint& copy) {
  for (const auto& file : copy.contents().files) {
    const auto key = key_below(folder, file.name);
    const auto read = [&](std::uint64_t offset, std::span<std::byte> into) {
      if (run.read(key, offset, into) == into.size()) return;
      throw damage_error{run.locate(key) + " is missing or cut short"};
    };
    out.create_from(key_below(checkpoint_key(copy.contents().at), file.name), file.bytes, read);
    try {
      copy.verify(file);
    } catch (const damage_error& problem) {
      throw damage_error{fmt::format("the copy of {} failed: {}", run.locate(key), problem.what())};
    }
  }
}

}  // namespace detail

std::vector<checkpoint_info> list_checkpoints(const any_store& run) {
  std::vector<checkpoint_info> complete;
  for (const auto at : live_checkpoints(run, detail::history::of(run))) {
    complete.push_back(detail::info_of(run, at));
  }
  return complete;
}

std::optional<checkpoint_info> await_checkpoint(const any_store& run, version after,
                                                seconds timeout) {
  const auto begun = detail::clock::now();
  while (true) {
    auto all = list_checkpoints(run);
    if (!all.empty() && all.back().at > after) return std::move(all.back());
    const auto waited = detail::elapsed_since(begun);
    if (!(waited < timeout)) return std::nullopt;
    std::this_thread::sleep_for(
        std::min({waited / 8 + seconds{0.02}, seconds{5}, timeout - waited}));
  }
}

bool pin_checkpoint(const any_store& run, const std::string& key, const std::string& label) {
  return detail::try_to_pin(run, key, label);
}

bool unpin_checkpoint(const any_store& run, const std::string& key, const std::string& label) {
  const auto pin = detail::pin_key(key, label);
  if (std::ranges::count(detail::pins_on(run, key), label) == 0) return false;
  run.remove(pin);
  return true;
}

std::vector<std::string> list_pins(const any_store& run, const std::string& key) {
  return detail::pins_on(run, key);
}

checkpoint_info fork_checkpoint(const any_store& run, const std::string& key, const any_store& out,
                                flat_range skip) {
  using namespace detail;
  require_checkpoint(run, key);
  if (!out.list("").empty()) {
    throw config_error{out.locate("") + " is not empty; fork into a new directory"};
  }
  const auto contents = read_manifest(run, key);
  const auto at = contents.at;
  const auto inherited = history::of(run).skipped_in(at.generation);
  const auto skipped = with_range(inherited, skip);
  stored_checkpoint copy{out, checkpoint_key(at), contents};
  try {
    copy_files(run, key, out, copy);
    history past;
    past.add(out, {at.generation - 1, at, inherited});  // What the checkpoint was saved with.
    past.add(out, {at.generation, at, skipped});
    create_new(out, manifest_key(checkpoint_key(at)), bytes_of(encode_manifest(contents)));
  } catch (const error&) {
    out.remove(checkpoints_folder);
    throw;
  }
  return info_of(out, at);
}

std::int64_t next_generation(const any_store& run) {
  const auto begun = detail::begun_checkpoints(run);
  const auto last = begun.empty() ? 0 : begun.back().generation;
  return std::max(last, detail::history::of(run).last_generation()) + 1;
}

std::vector<std::string> verify_checkpoint(const any_store& run, const std::string& key) try {
  detail::require_checkpoint(run, key);
  detail::stored_checkpoint stored{run, key};
  std::vector<std::string> damage;
  for (const auto& file : stored.contents().files) {
    try {
      stored.verify(file);
    } catch (const damage_error& problem) {
      damage.emplace_back(problem.what());
    }
  }
  return damage;
} catch (const damage_error& in_manifest) {
  return {in_manifest.what()};
}

void export_checkpoint(const any_store& run, const std::string& key, const any_store& out,
                       std::size_t file_bytes) {
  detail::require_checkpoint(run, key);
  if (!out.list("").empty()) {
    throw config_error{out.locate("") + " is not empty; export into a new directory"};
  }
  const detail::stored_checkpoint stored{run, key};
  detail::json weight_map = detail::json::object();
  std::size_t total = 0;
  std::vector<std::string> written;
  try {
    for (const auto& file : detail::plan_export(stored.whole_tensors(), file_bytes)) {
      detail::export_file(stored, file, out);
      written.push_back(file.name);
      total += file.bytes - file.header.size();
      for (const auto& tensor : file.blocks) weight_map[tensor.name] = file.name;
    }
  } catch (const error&) {
    for (const auto& name : written) out.remove(name);
    throw;
  }
  detail::json index;
  index["metadata"]["total_size"] = total;
  index["weight_map"] = std::move(weight_map);
  detail::create_new(out, "model.safetensors.index.json",
                     detail::bytes_of(detail::to_line(index) + "\n"));
}

}  // namespace stint

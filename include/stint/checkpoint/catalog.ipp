#include <fmt/core.h>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/detail/publish.hpp>

namespace stint {
namespace detail {

inline void require_checkpoint(const any_store& folder) {
  if (folder.size(manifest_key(""))) return;
  throw config_error{folder.locate("") + " is not a complete checkpoint: it has no manifest.json"};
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
  const restore_plan plan{addresses_of(targets), from.sources(), from.path()};
  if (!plan.gaps().empty()) {
    throw damage_error{from.path() + " lacks part of " + name_some(plan.gaps())};
  }
  plan.execute(nullptr, read_ahead::on);
  create_new(out, file.name, {image.get(), file.bytes});
}

}  // namespace detail

std::vector<checkpoint_info> list_checkpoints(const any_store& run) {
  std::vector<checkpoint_info> complete;
  for (const auto at : detail::begun_checkpoints(run)) {
    if (detail::is_complete(run, at))
      complete.push_back({at, run.locate(detail::checkpoint_key(at))});
  }
  return complete;
}

std::int64_t next_generation(const any_store& run) {
  const auto begun = detail::begun_checkpoints(run);
  return begun.empty() ? 1 : begun.back().generation + 1;
}

std::vector<std::string> verify_checkpoint(const any_store& checkpoint) try {
  detail::require_checkpoint(checkpoint);
  detail::stored_checkpoint stored{checkpoint, ""};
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

void export_checkpoint(const any_store& checkpoint, const any_store& out, std::size_t file_bytes) {
  detail::require_checkpoint(checkpoint);
  if (!out.list("").empty()) {
    throw config_error{out.locate("") + " is not empty; export into a new directory"};
  }
  const detail::stored_checkpoint stored{checkpoint, ""};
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

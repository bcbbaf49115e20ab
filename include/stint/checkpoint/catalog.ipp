#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

#include <stint/checkpoint/catalog.hpp>
#include <stint/checkpoint/detail/format/stored_checkpoint.hpp>
#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/checkpoint/detail/policy/rollback.hpp>

namespace stint {
namespace detail {

inline void require_checkpoint(const any_store& run, const std::string& key) {
  if (run.size(manifest_key(key))) return;
  throw config_error{run.locate(key) + " is not a complete checkpoint: it has no manifest.json"};
}

/// Whole tensors without memory, in name order, divided among files.
inline std::vector<std::vector<block>> plan_export(const shard_map& stored,
                                                   std::size_t file_bytes) {
  std::vector<std::vector<block>> files;
  std::size_t filled = 0;
  for (const auto& [name, form] : forms_of(stored)) {
    const auto type = dtype_named(form.type).value();
    const auto shape = in_elements(form.shape, type).value_or(dims{});
    block tensor{{name, type, shape, whole_box(shape)}};
    if (files.empty() || filled + tensor.bytes() > file_bytes) files.emplace_back(), filled = 0;
    filled += tensor.bytes();
    files.back().push_back(std::move(tensor));
  }
  return files;
}

/// Gives the bytes of the tensors.
inline std::size_t export_file(stored_checkpoint& from, std::vector<block> tensors,
                               const any_store& out, const std::string& name) {
  std::ranges::sort(tensors, {}, [](const block& each) {
    return std::pair{storage_order(each.type, 0), std::string_view{each.name}};
  });
  std::vector<header_item> items;
  std::size_t bytes = 0;
  for (const auto& each : tensors) {
    items.push_back({&each.name, each.type, &each.region});
    bytes += each.bytes();
  }
  const auto header = safetensors_header(items, false);
  const auto image = map_pages(header.size() + bytes);
  auto* next = std::ranges::copy(bytes_of(header), image.get()).out;
  for (auto& each : tensors) each.data = std::exchange(next, next + each.bytes());
  complete_plan(tensors, from.sources(), from.path()).execute(nullptr);
  create_new(out, name, {image.get(), next});
  return bytes;
}

/// Copies one writer's index and files, and checks the copies.
inline void copy_shard(const any_store& run, const std::string& folder, const any_store& out,
                       const stored_checkpoint& copy, int writer) {
  const auto& whole = copy.contents();
  stored_shard original{run, folder, whole, writer};
  const auto& files = original.index().files;
  if (whole.has_index_files()) {
    out.create(index_key(checkpoint_key(whole.at), writer),
               bytes_of(read_metadata(run, index_key(folder, writer))));
  }
  auto copied = copy.shard(writer);
  for (std::size_t i = 0; i < files.size(); ++i) {
    const auto key = key_below(folder, files[i].name);
    const auto read = [&](std::uint64_t offset, std::span<std::byte> into) {
      if (run.read(key, offset, into) == into.size()) return;
      throw damage_error{run.locate(key) + " is missing or cut short"};
    };
    out.create_from(key_below(checkpoint_key(whole.at), files[i].name), files[i].bytes, read);
    try {
      copied.verify(i);
    } catch (const damage_error& problem) {
      throw damage_error{fmt::format("the copy of {} failed: {}", run.locate(key), problem.what())};
    }
  }
}

/// Calls `action` for a few writers at a time.
inline void for_each_writer(const stored_checkpoint& stored,
                            const std::function<void(int)>& action) {
  const auto writers = static_cast<std::size_t>(stored.contents().writers());
  in_parallel(writers, std::min<std::size_t>(requests_for(writers), 16),
              [&](std::size_t writer) { action(static_cast<int>(writer)); });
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
  const auto text = read_metadata(run, manifest_key(key));
  auto contents = decode_manifest(text, run.locate(manifest_key(key)));
  const auto at = contents.at;
  const auto past_of_run = history::of(run);
  past_of_run.require_for(run, at);
  const auto inherited = past_of_run.skipped_in(at.generation);
  const auto skipped = with_range(inherited, skip);
  const stored_checkpoint copy{out, checkpoint_key(at), std::move(contents)};
  try {
    for_each_writer(copy, [&](int writer) { copy_shard(run, key, out, copy, writer); });
    if (const auto changes = read_text(run, late_changes_key(key)))
      create_new(out, late_changes_key(checkpoint_key(at)), bytes_of(*changes));
    history past;
    past.add(out, {at.generation - 1, at, inherited});  // What the checkpoint was saved with.
    past.add(out, {at.generation, at, skipped});
    create_new(out, manifest_key(checkpoint_key(at)), bytes_of(text));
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
  const detail::stored_checkpoint stored{run, key};
  std::mutex mutex;
  std::set<std::string> damage;
  const auto noting_damage = [&](const std::function<void()>& action) {
    try {
      action();
    } catch (const damage_error& problem) {
      const std::scoped_lock lock{mutex};
      damage.insert(problem.what());
    }
  };
  detail::for_each_writer(stored, [&](int writer) {
    auto shard = stored.shard(writer);
    noting_damage([&] {
      for (std::size_t file = 0; file < shard.index().files.size(); ++file)
        noting_damage([&] { shard.verify(file); });
    });
  });
  return {damage.begin(), damage.end()};
} catch (const damage_error& in_manifest) {
  return {in_manifest.what()};
}

void export_checkpoint(const any_store& run, const std::string& key, const any_store& out,
                       std::size_t file_bytes) {
  detail::require_checkpoint(run, key);
  if (!out.list("").empty()) {
    throw config_error{out.locate("") + " is not empty; export into a new directory"};
  }
  detail::stored_checkpoint stored{run, key};
  const auto files = detail::plan_export(stored.contents().shards, file_bytes);
  detail::json weight_map = detail::json::object();
  std::size_t total = 0;
  std::vector<std::string> written;
  try {
    for (const auto& tensors : files) {
      const auto name =
          fmt::format("model-{:05}-of-{:05}.safetensors", written.size() + 1, files.size());
      total += detail::export_file(stored, tensors, out, name);
      written.push_back(name);
      for (const auto& each : tensors) weight_map[each.name] = name;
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

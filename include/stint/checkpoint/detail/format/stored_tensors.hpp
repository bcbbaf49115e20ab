#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/format/foreign_safetensors.hpp>
#include <stint/checkpoint/detail/format/stored_checkpoint.hpp>

// Finds and opens the tensors that `load_pretrained` reads.
namespace stint::detail {

/// Reads the tensors of a safetensors file. A set is one tensor, and its id is its offset.
class foreign_file final : public piece_reader {
 public:
  foreign_file(any_store from, std::string key) : store_{std::move(from)}, key_{std::move(key)} {}

  void read(std::span<const chunk_id> chunks, std::span<std::byte> into) override {
    const auto offset_of = [](const chunk_id& each) {
      return each.set->id + each.number * chunk_bytes;
    };
    while (!chunks.empty()) {
      const auto start = offset_of(chunks[0]);
      std::size_t bytes = 0;
      for (; !chunks.empty() && offset_of(chunks[0]) == start + bytes; chunks = chunks.subspan(1))
        bytes += chunks[0].bytes();
      read_exactly(store_, key_, start, into.first(bytes));
      into = into.subspan(bytes);
    }
  }

 private:
  any_store store_;
  std::string key_;
};

/// Opens a checkpoint, a safetensors file, an index or PyTorch's shards for `load_pretrained`, and
/// presents their tensors as sources.
class stored_tensors {
 public:
  /// `key` is the file or the index, or the folder that holds one of the four.
  stored_tensors(any_store from, std::string key) : store_{std::move(from)}, key_{std::move(key)} {
    while (key_.ends_with('/')) key_.pop_back();
    if (is_file(key_) || is_index(key_)) {
      open_file_or_index();
    } else if (store_.size(manifest_key(key_))) {
      forms_ = forms_of(checkpoint_.emplace(store_, key_).contents().shards);
    } else {
      open_folder();
    }
    for (const auto& [name, all] : pieces_) join(name, all);
  }

  const tensor_forms& forms() const { return forms_; }
  /// Has nothing for a tensor that no `dtype` can hold, or whose rows end inside a byte.
  source_finder sources() {
    if (checkpoint_) return checkpoint_->sources();
    return [this](const std::string& name, const piece& /*wanted*/, std::vector<source>& found) {
      for (auto [set, end] = sets_.equal_range(name); set != end; ++set)
        found.push_back({&set->second});
    };
  }

  std::string path() const { return store_.locate(key_); }

 private:
  using names = std::vector<std::string>;

  struct stored_piece {
    std::string key;
    header_entry entry;
  };

  static constexpr std::string_view index_suffix = ".index.json";

  static bool is_file(const std::string& key) { return key.ends_with(".safetensors"); }
  static bool is_index(const std::string& key) { return key.ends_with(".safetensors.index.json"); }
  static bool is_shard(const std::string& name) {
    return is_file(name) && name.starts_with("shard-");
  }

  static names those_of(names all, bool (*kind)(const std::string&)) {
    std::erase_if(all, std::not_fn(kind));
    return all;
  }

  /// Loading a pickle runs code, so only PyTorch can convert one.
  void refuse_if_pickle(const std::string& name) const {
    const bool is_distributed = name.ends_with(".distcp");
    const auto ends_with = [&](const char* suffix) { return name.ends_with(suffix); };
    if (!is_distributed &&
        std::ranges::none_of(std::array{".pt", ".pth", ".ckpt", ".bin"}, ends_with))
      return;
    throw config_error{fmt::format(
        "{} is {}, which stint cannot read; convert it with {}`python -c \"import torch, "
        "safetensors.torch as s; d = torch.load('model.pt', 'cpu'); d = d.get('model', d); "
        "s.save_file({{k: v.contiguous().clone() for k, v in d.items() if torch.is_tensor(v)}}, "
        "'model.safetensors')\"`",
        path(),
        is_distributed ? "a distributed checkpoint of PyTorch's pickles"
                       : "in PyTorch's pickle format",
        is_distributed ? "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER "
                         "model.pt`, and then "
                       : "")};
  }

  names names_in_folder() const try { return store_.list(key_); } catch (const storage_error&) {
    refuse_if_pickle(key_);
    throw;
  }

  void open_folder() {
    const auto all = names_in_folder();
    const auto files = those_of(all, is_file);
    const auto indexes = those_of(all, is_index);
    const auto shards = those_of(all, is_shard);
    if (files.empty() && indexes.empty()) {
      for (const auto& name : all.empty() ? names{key_} : all) refuse_if_pickle(name);
      throw config_error{path() + " has no manifest.json and no safetensors file; name a model's " +
                         "folder, or one folder under a run's checkpoints/"};
    }
    if (!shards.empty() && indexes.empty()) return open_shards(all, shards);
    const auto& choice = indexes.empty() ? files : indexes;
    if (choice.size() > 1) {
      throw config_error{fmt::format("{} has {}; name one{}", path(), name_some(choice),
                                     indexes.empty() ? ", or add the index that joins them" : "")};
    }
    key_ = key_below(key_, indexes.empty() ? files[0] : only_save_among(files, indexes[0]));
    open_file_or_index();
  }

  /// A save in one file leaves an older one's index behind, and a save in several leaves an older
  /// one's single file. Nothing says which is the newer, unless the index has lost its files.
  std::string only_save_among(const names& files, const std::string& index) const {
    auto single = index.substr(0, index.size() - index_suffix.size());
    std::set<std::string> indexed;
    for (const auto& [tensor, file] : read_safetensors_index(store_, key_below(key_, index)))
      indexed.insert(file);
    const auto other = std::ranges::find_if(files, [&](const auto& each) {
      return (each == single || is_shard(each)) && !indexed.contains(each);
    });
    if (other == files.end()) return index;
    const auto is_indexed = [&](const auto& each) { return indexed.contains(each); };
    if (*other == single && std::ranges::none_of(files, is_indexed)) return single;
    throw config_error{
        fmt::format("{} has two saves, {} and {}; name the one to load, or remove the other",
                    path(), *other, index)};
  }

  void open_shards(const names& all, const names& shards) {
    // Those are laid out alike, but only the manifest proves them whole.
    const auto place = path();
    if (std::ranges::count(all, "indexes") > 0 ||
        place.substr(place.rfind('/') + 1).starts_with("gen-"))
      throw config_error{place + " is not a complete checkpoint: it has no manifest.json"};
    for (const auto& each : all) {
      if (!is_file(each) || is_shard(each)) continue;
      throw config_error{fmt::format(
          "{} has two saves, {} and PyTorch's shards; name the file, or remove it", place, each)};
    }
    for (const auto& each : shards) add_file(key_below(key_, each));
  }

  void open_file_or_index() {
    if (!store_.size(key_)) throw config_error{"there is no " + path()};
    if (is_file(key_)) return add_file(key_, /*is_whole=*/true);
    const auto folder = key_.substr(0, key_.rfind('/') + 1);
    std::map<std::string, std::map<std::string, header_entry>> headers;
    for (const auto& [name, file] : read_safetensors_index(store_, key_)) {
      const auto key = folder + file;
      if (!headers.contains(key)) headers[key] = read_safetensors_header(store_, key);
      const auto entry = headers[key].find(name);
      if (entry == headers[key].end()) {
        throw damage_error{
            fmt::format("{} lacks '{}', which {} places there", store_.locate(key), name, path())};
      }
      pieces_[name].push_back({key, entry->second});
    }
  }

  /// A shard that is named by itself counts as a whole file.
  void add_file(const std::string& key, bool is_whole = false) {
    for (auto& [name, entry] : read_safetensors_header(store_, key)) {
      if (is_whole) std::ranges::fill(entry.offsets, 0);
      pieces_[name].push_back({key, std::move(entry)});
    }
  }

  /// The tensor reaches as far as its pieces do.
  tensor_form form_of(const std::string& name, const std::vector<stored_piece>& all) const {
    tensor_form whole{all[0].entry.type, dims(all[0].entry.shape.size())};
    double elements = 0;
    bool do_agree = true;
    for (const auto& [key, entry] : all) {
      do_agree = do_agree && entry.type == whole.type && entry.shape.size() == whole.shape.size();
      for (std::size_t d = 0; do_agree && d < whole.shape.size(); ++d)
        whole.shape[d] = std::max(whole.shape[d], entry.offsets[d] + entry.shape[d]);
      elements += static_cast<double>(volume(entry.shape));
    }
    if (do_agree && is_valid_shape(whole.shape) && elements <= double(volume(whole.shape)))
      return whole;
    throw damage_error{
        fmt::format("the pieces of '{}' in {} overlap or differ, as when a save on fewer ranks has "
                    "left an older "
                    "one's shards there",
                    name, path())};
  }

  void join(const std::string& name, const std::vector<stored_piece>& all) {
    const auto whole = forms_[name] = form_of(name, all);
    const auto type = dtype_named(as_held(whole).type);
    const auto in_held_elements = [&](const dims& values) {
      const auto held = as_held({whole.type, values});
      return type && dtype_named(held.type) == type ? in_elements(held.shape, *type) : std::nullopt;
    };
    const auto shape = in_held_elements(whole.shape);
    if (!type || !shape) return;
    const auto& group = groups_.emplace_back(tensor_group::of(*type, *shape, {name}));
    for (const auto& [key, entry] : all) {
      const auto offsets = in_held_elements(entry.offsets);
      const auto extents = in_held_elements(entry.shape);
      if (!offsets || !extents) continue;
      auto* file = &files_.try_emplace(key, store_, key).first->second;
      sets_.emplace(name, source_set{&group, {*offsets, *extents}, entry.begin, file});
    }
  }

  any_store store_;
  std::string key_;
  std::optional<stored_checkpoint> checkpoint_;
  std::map<std::string, std::vector<stored_piece>> pieces_;  ///< By their tensors' names.
  std::list<tensor_group> groups_;
  std::map<std::string, foreign_file> files_;
  std::multimap<std::string, source_set> sets_;  ///< Likewise.
  tensor_forms forms_;
};

}  // namespace stint::detail

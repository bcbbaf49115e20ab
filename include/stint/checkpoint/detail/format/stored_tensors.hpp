#pragma once

#include <fmt/core.h>

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/format/safetensors_reader.hpp>
#include <stint/checkpoint/detail/format/stored_checkpoint.hpp>

namespace stint::detail {

/// Opens a checkpoint, a safetensors file or an index for `load_pretrained`, and presents its
/// tensors as sources.
class stored_tensors {
 public:
  /// `key` is the file or the index, or the folder that holds one of the three.
  stored_tensors(any_store from, std::string key) : store_{std::move(from)}, key_{std::move(key)} {
    while (key_.ends_with('/')) key_.pop_back();
    if (!is_file(key_) && !is_index(key_)) key_ = choose_in(key_);
    if ((is_file(key_) || is_index(key_)) && !store_.size(key_))
      throw config_error{"there is no " + path()};
    if (is_file(key_)) {
      for (const auto& [name, entry] : read_safetensors_header(store_, key_))
        add(key_, name, entry);
    } else if (is_index(key_)) {
      open_index();
    } else {
      forms_ = forms_of(checkpoint_.emplace(store_, key_).whole_tensors());
    }
  }

  const tensor_forms& forms() const { return forms_; }
  /// Has nothing for a tensor whose type is not a `dtype`.
  const source_index& sources() const { return checkpoint_ ? checkpoint_->sources() : sources_; }
  std::string path() const { return store_.locate(key_); }

 private:
  static bool is_file(const std::string& key) { return key.ends_with(".safetensors"); }
  static bool is_index(const std::string& key) { return key.ends_with(".safetensors.index.json"); }

  /// Finds what to open in a folder: the folder itself if it is a checkpoint, or its one index or
  /// file.
  std::string choose_in(const std::string& folder) const {
    if (store_.size(manifest_key(folder))) return folder;
    std::vector<std::string> files;
    std::vector<std::string> indexes;
    for (const auto& name : store_.list(folder)) {
      if (is_file(name)) files.push_back(name);
      if (is_index(name)) indexes.push_back(name);
    }
    const auto& choice = indexes.empty() ? files : indexes;
    if (choice.empty()) {
      throw config_error{path() + " has no manifest.json and no safetensors file; name a model's " +
                         "folder, or one folder under a run's checkpoints/"};
    }
    if (choice[0].starts_with("shard-")) {
      throw config_error{path() + " is not a complete checkpoint: it has no manifest.json"};
    }
    if (choice.size() == 1) return key_below(folder, choice[0]);
    throw config_error{fmt::format("{} has {}; name one{}", path(), name_some(choice),
                                   indexes.empty() ? ", or add the index that joins them" : "")};
  }

  void open_index() {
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
      add(key, name, entry->second);
    }
  }

  void add(const std::string& key, const std::string& name, const header_entry& entry) {
    forms_[name] = {entry.type, entry.shape};
    const auto type = dtype_named(entry.type);
    if (!type) return;
    pieces_.push_back({name, *type, entry.shape, whole_box(entry.shape)});
    const auto read = [this, key, begin = entry.begin](std::size_t chunk, auto into) {
      read_exactly(store_, key, begin + chunk * chunk_bytes, into);
    };
    sources_.emplace(name, source{&pieces_.back(), read});
  }

  any_store store_;
  std::string key_;
  std::optional<stored_checkpoint> checkpoint_;
  std::list<piece> pieces_;
  source_index sources_;
  tensor_forms forms_;
};

}  // namespace stint::detail

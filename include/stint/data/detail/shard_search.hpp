#pragma once

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <stint/data/detail/read_pool.hpp>
#include <stint/data/detail/token_file.hpp>
#include <stint/store/store.hpp>

// Finds and opens a data set's files, for the constructor of `token_dataset`.
namespace stint::detail {

/// Returns `query(from, key)` for all the keys, run several at a time under the pool's timeout.
template <class Query>
auto query_each(const any_store& from, const std::vector<std::string>& keys, read_pool& readers,
                Query query) {
  const auto answers = std::make_shared<std::vector<decltype(query(from, keys[0]))>>(keys.size());
  readers.await(readers.start(
      keys.size(), [=](std::size_t i) { (*answers)[i] = query(from, keys[i]); },
      [=](std::size_t i) { return from.locate(keys[i]); }));
  return std::move(*answers);
}

/// In place of another one of the same length.
inline std::string with_suffix(const std::string& key, const std::string& suffix) {
  return key.substr(0, key.size() - suffix.size()) + suffix;
}

/// Megatron's indexes are left out.
inline std::vector<std::string> expand_pattern(const any_store& from, const std::string& key) {
  const auto name_start = key.rfind('/') + 1;
  if (key.find_first_of("*?", name_start) == std::string::npos) return {key};
  std::vector<std::string> matches;
  const auto names = from.list(key.substr(0, std::max<std::size_t>(name_start, 1) - 1));
  for (const auto& name : names) {
    if (::fnmatch(&key[name_start], name.c_str(), FNM_PERIOD) != 0) continue;
    if (name.ends_with(".idx") && std::ranges::binary_search(names, with_suffix(name, ".bin")))
      continue;
    matches.push_back(key.substr(0, name_start) + name);
  }
  if (matches.empty()) throw config_error{"no data file matches " + from.locate(key)};
  return matches;
}

struct matching_files {
  std::vector<std::string> keys;
  std::vector<std::size_t> ends;  ///< Of each pattern's matches among those.
};

inline matching_files expand_patterns(const any_store& from, const std::vector<std::string>& keys,
                                      read_pool& readers) {
  if (keys.empty()) throw config_error{"a data set needs at least one file"};
  matching_files all;
  std::set<std::string> seen;
  for (const auto& matches : query_each(from, keys, readers, expand_pattern)) {
    for (const auto& key : matches) {
      if (!seen.insert(key).second) {
        throw config_error{"the data file " + from.locate(key) + " is named twice"};
      }
      all.keys.push_back(key);
    }
    all.ends.push_back(all.keys.size());
  }
  return all;
}

inline bool is_folder(const any_store& from, const std::string& key) try {
  return !from.list(key).empty();
} catch (const storage_error&) {
  return false;
}

/// Another program's `.idx` is passed over if the user has set the format.
inline std::optional<megatron_index> index_beside(const any_store& from, const std::string& key,
                                                  std::uint64_t size, token_format format) {
  if (format == token_format::text) return std::nullopt;
  return megatron_index::open(from, with_suffix(key, ".idx"), size,
                              format != token_format::automatic);
}

/// Reads a file's first bytes and its size, and looks for Megatron's index beside a `.bin` that has
/// no header. Megatron's users name the two files by their common prefix, so that counts too.
inline token_file open_token_file(const any_store& from, const std::string& key,
                                  token_format format) {
  std::string head(head_bytes, '\0');
  std::optional<std::uint64_t> size;
  try {
    size = from.read(key, 0, std::as_writable_bytes(std::span{head}));
  } catch (const storage_error&) {
    if (!is_folder(from, key)) throw;
  }
  if (size) head.resize(*size);
  if (size == head_bytes) size = from.size(key);
  if (size) {
    const bool is_bare = key.ends_with(".bin") && !is_from_llmc(word_at(head, 0), word_at(head, 1));
    return describe_token_file(key, head, *size, format,
                               is_bare ? index_beside(from, key, *size, format) : std::nullopt);
  }
  if (from.size(key + ".idx") && from.size(key + ".bin"))
    return open_token_file(from, key + ".bin", format);
  throw config_error{is_folder(from, key) ? "is a folder; name its files, as in folder/*.bin"
                                          : "does not exist"};
}

/// Opens every file before it throws, so that one error names all the bad files.
inline std::vector<token_file> open_token_files(const any_store& from,
                                                const std::vector<std::string>& keys,
                                                const dataset_options& options,
                                                read_pool& readers) {
  struct outcome {
    token_file file{};
    std::string problem{};
  };
  const auto try_open = [options](const any_store& in, const std::string& key) -> outcome {
    try {
      auto file = open_token_file(in, key, options.format);
      if (file.index || options.documents != document_marks::index) return {std::move(file)};
      return {{}, "has no index of Megatron's to find documents by"};
    } catch (const config_error& problem) {
      return {{}, problem.what()};
    }
  };
  constexpr std::size_t shown = 10;
  std::vector<token_file> files;
  std::string problems;
  std::size_t bad = 0;
  for (std::size_t i = 0; auto& [file, problem] : query_each(from, keys, readers, try_open)) {
    const auto& key = keys[i++];
    if (problem.empty() && !files.empty() && file.kind != files[0].kind) {
      problem = fmt::format("holds {}, but {} holds {}", file.kind, files[0].key, files[0].kind);
    }
    if (problem.empty()) {
      files.push_back(std::move(file));
    } else if (++bad <= shown) {
      problems +=
          fmt::format("{}the data file {} {}", bad > 1 ? "; " : "", from.locate(key), problem);
    }
  }
  if (bad > shown) problems += fmt::format("; and {} more files are bad", bad - shown);
  if (bad > 0) throw config_error{problems};
  return files;
}

}  // namespace stint::detail

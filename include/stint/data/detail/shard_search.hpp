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

inline std::vector<std::string> expand_pattern(const any_store& from, const std::string& key) {
  const auto name_start = key.rfind('/') + 1;
  if (key.find_first_of("*?", name_start) == std::string::npos) return {key};
  std::vector<std::string> matches;
  for (const auto& name : from.list(key.substr(0, std::max<std::size_t>(name_start, 1) - 1))) {
    if (::fnmatch(&key[name_start], name.c_str(), FNM_PERIOD) != 0) continue;
    matches.push_back(key.substr(0, name_start) + name);
  }
  if (matches.empty()) throw config_error{"no data file matches " + from.locate(key)};
  return matches;
}

inline std::vector<std::string> expand_patterns(const any_store& from,
                                                const std::vector<std::string>& keys,
                                                read_pool& readers) {
  if (keys.empty()) throw config_error{"a data set needs at least one file"};
  std::vector<std::string> all;
  std::set<std::string> seen;
  for (const auto& matches : query_each(from, keys, readers, expand_pattern)) {
    for (const auto& key : matches) {
      if (!seen.insert(key).second) {
        throw config_error{"the data file " + from.locate(key) + " is named twice"};
      }
      all.push_back(key);
    }
  }
  return all;
}

inline bool is_folder(const any_store& from, const std::string& key) try {
  return !from.list(key).empty();
} catch (const storage_error&) {
  return false;
}

/// Reads a file's first bytes and its size: two requests, or one for a very short file.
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
  if (size) return describe_token_file(key, head, *size, format);
  throw config_error{is_folder(from, key) ? "is a folder; name its files, as in folder/*.bin"
                                          : "does not exist"};
}

/// Opens every file before it throws, so that one error names all the bad files.
inline std::vector<token_file> open_token_files(const any_store& from,
                                                const std::vector<std::string>& keys,
                                                token_format format, read_pool& readers) {
  struct outcome {
    token_file file{};
    std::string problem{};
  };
  const auto try_open = [format](const any_store& in, const std::string& key) -> outcome {
    try {
      return {open_token_file(in, key, format)};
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

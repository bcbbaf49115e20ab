#pragma once

#include <stint/store/cached.hpp>
#include <stint/store/encrypted.hpp>

#include "store_conformance.hpp"

namespace test::wrappers {

namespace fs = std::filesystem;
using stint::config_error;
using stint::damage_error;
using stint::storage_error;
using test::bytes_of;
using test::holds;
using test::noise;
using test::read_text;

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t block = 256 * kib;
inline constexpr std::size_t header = 80;
inline constexpr std::size_t chunk = 64 * kib;
inline constexpr std::size_t stride = chunk + 16;

inline std::string part_of(const stint::any_store& store, const std::string& key,
                           std::uint64_t offset, std::size_t count) {
  std::string text(count, '\0');
  text.resize(store.read(key, offset, std::as_writable_bytes(std::span{text})).value());
  return text;
}

/// A directory with none of the optional abilities, that gives URLs.
struct basic_store : stint::directory_store {
  void create_streaming() const = delete;
  void create_from() const = delete;
  std::string locate(const std::string& key) const {
    return std::string{"test:/"}.append(directory_store::locate(key));
  }
};

struct site : test::scratch_dir {
  stint::directory_store inner() const { return scratch_dir::store("run"); }

  stint::wrapping_key key(char digit = 'a') const {
    const std::string name{'k', digit};
    scratch_dir::store().replace(name, bytes_of(std::string(64, digit)));
    return stint::wrapping_key::from_file(path(name));
  }

  stint::encrypted_store encrypted(char digit = 'a') const { return {inner(), key(digit)}; }

  stint::cache_options cache(std::uint64_t capacity = 64 * block) const {
    return {.folder = path("cache"), .capacity = capacity, .block_bytes = block, .smallest = 0};
  }

  stint::cached_store cached(std::uint64_t capacity = 64 * block) const {
    return {inner(), cache(capacity)};
  }

  /// Some file systems give a new file no revision for a moment.
  std::string put(const std::string& name, std::size_t size, std::uint32_t seed = 1) const {
    auto text = noise(size, seed);
    inner().replace(name, bytes_of(text));
    settle(name);
    return text;
  }

  void settle(const std::string& name) const {
    while (!stint::file_revisions(inner())(name)) std::this_thread::sleep_for(stint::seconds{0.05});
  }

  std::vector<fs::path> blocks() const {
    std::vector<fs::path> files;
    for (const auto& each : fs::recursive_directory_iterator{path("cache")}) {
      if (each.is_regular_file() && each.path().filename() != "ledger") files.push_back(each);
    }
    return files;
  }

  std::string stored(const std::string& name) const { return read_text(inner(), name).value(); }

  void tamper(const std::string& name, const std::function<void(std::string&)>& change) const {
    auto bytes = stored(name);
    change(bytes);
    inner().replace(name, bytes_of(bytes));
  }
};

}  // namespace test::wrappers

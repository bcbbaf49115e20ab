#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include <stint/store/etcd.hpp>
#include <stint/store/open.hpp>
#include <stint/store/s3.hpp>

/// The stores that the command, the examples and the benchmarks know.
inline stint::store_openers known_stores() {
  stint::store_openers stores;
  stint::add_etcd(stores);
  stint::add_s3(stores);
  return stores;
}

inline stint::any_store open_existing(const std::string& location) {
  return stint::open_store(location, known_stores(), stint::store_check::exists);
}

/// The store that holds a file or a folder, and its key there.
inline std::pair<stint::any_store, std::string> open_parent(std::string location) {
  if (location.find("://") == std::string::npos) {
    location = std::filesystem::absolute(location.empty() ? "." : location).lexically_normal();
  }
  while (location.size() > 1 && location.ends_with('/')) location.pop_back();
  const auto name = location.rfind('/') + 1;
  return {stint::open_store(location.substr(0, name), known_stores()), location.substr(name)};
}

/// A checkpoint's run and its key there. One that lies anywhere else is a store of its own.
inline std::pair<stint::any_store, std::string> open_checkpoint(std::string location) {
  if (std::error_code problem; std::filesystem::exists(location, problem)) {
    location = std::filesystem::canonical(location);
  }
  const auto [folder, name] = open_parent(location);
  const auto [run, folder_name] = open_parent(folder.locate(""));
  if (folder_name == "checkpoints") return {run, folder_name + "/" + name};
  return {open_existing(location), ""};
}

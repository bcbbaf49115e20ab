#pragma once

#include <functional>
#include <optional>
#include <string>

#include <stint/store/store.hpp>

namespace stint {

/// The part of `options` that says where a run keeps its records, events and checkpoints.
struct store_options {
  /// Holds the generation records, the event log and the checkpoints: a path, or the URL of one of
  /// the `stores`.
  std::string run_dir{};
  /// Takes the place of `run_dir`.
  std::optional<any_store> run_store{};
  /// Another directory or URL for the folder `checkpoints`.
  std::string checkpoint_dir{};
  /// Puts a cache or encryption around the checkpoints' store, as `store_wrappers` does.
  std::function<any_store(any_store)> wrap_checkpoints{};
  /// Another directory for the generation records, or the URL of one of the `stores`.
  std::string rendezvous{};
  /// Opens the stores that are not directories, by the scheme of their URLs.
  store_openers stores{};
  /// Without one, the secret is made and kept beside the generation records.
  std::string secret_file{};
};

}  // namespace stint

#pragma once

#include <fmt/core.h>

#include <optional>
#include <set>
#include <string>
#include <utility>

#include <stint/elastic/detail/recovery/restore_attempt.hpp>

// The last tier of a restore: the newest sound checkpoint.
namespace stint::detail {

/// Collective. Hosts that meet elsewhere may each have a disk of their own under the checkpoints'
/// path. A store that fails is left to the first save.
inline void require_shared_checkpoints(control_group& ranks, const job_context& job) {
  const auto& store = job.stores.checkpoints;
  if (ranks.size() == 1 || store.locate("") == job.stores.rendezvous.locate("")) return;
  std::optional<visibility_probe> probe;
  if (ranks.is_coordinator() && scheme_of(store.locate("")).empty()) {
    ignoring_store_failure([&] { probe.emplace(store); });
  }
  const auto key = ranks.broadcast("a probe of the store", probe ? probe->key() : "");
  const auto apart = ranks.max("hosts without the store",
                               visibility_probe::is_missing(store, key) ? job.self.host() : "");
  if (apart.empty()) return;
  throw config_error{
      fmt::format("{} on {} is not the folder that the other hosts have there; "
                  "checkpoints need one that all hosts share",
                  store.locate(""), apart)};
}

/// Collective. Nothing if the run has no checkpoint, and its store is fit for the first.
inline std::optional<version> restore_from_checkpoint(restore_attempt& restore) {
  auto& ranks = restore.gen.ranks();
  const auto& job = restore.job;
  std::set<std::string> names;
  for (const auto& [id, group] : restore.shards().all.groups)
    names.insert(group.names().begin(), group.names().end());
  const load_context context{
      .run = job.stores.checkpoints,
      .device = job.device.get(),
      .exchange =
          [&](const std::string& mine) { return ranks.distinct("a checkpoint's load", mine); },
      .on_event = [&](event news) { restore.gen.announce(std::move(news)); },
      .known_names = &names,
      .identity = job.rules.fingerprint,
      .settings = job.rules.live_fingerprint,
      .allowed = job.allowed,
      .initialise = [&] { restore.set_initial_values(); },
      .past = &job.timeline.rollbacks(),
      .is_abandoned = [&](version at) { return job.timeline.is_abandoned(ranks, at); },
      .lists = ranks.is_coordinator(),
      .read_once = restore.read_once};
  if (const auto loaded = load_newest(restore.state, context)) return loaded;

  require_shared_checkpoints(ranks, job);
  try {
    require_key_if_encrypted(job.stores.checkpoints);  // A later member may have brought one.
  } catch (const storage_error& problem) {
    throw regroup{problem.what()};
  }
  return std::nullopt;
}

}  // namespace stint::detail

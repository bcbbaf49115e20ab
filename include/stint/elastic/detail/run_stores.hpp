#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/load/upgrade.hpp>
#include <stint/checkpoint/detail/policy/history.hpp>
#include <stint/core/detail/random.hpp>
#include <stint/core/environment.hpp>
#include <stint/elastic/detail/agreements.hpp>
#include <stint/elastic/store_options.hpp>
#include <stint/store/open.hpp>
#include <stint/store/store.hpp>

// Opens a job's stores, and refuses unfit ones before the job has put anything in them.
namespace stint::detail {

/// A store at a URL is not tried here, as the job's first request will do that.
inline any_store open_with_folder(const std::string& location, const store_options& setup,
                                  const char* folder) {
  if (!scheme_of(location).empty()) return open_store(location, setup.stores);
  auto root = open_store(location, setup.stores, store_check::writable);
  directory_store::writable(root.locate(folder));
  return root;
}

/// Asks the newest manifest that can be read.
inline void require_own_checkpoints(const any_store& run, const fingerprint& identity,
                                    const allowed_changes& allowed) {
  const auto past = history::of(run);
  for (auto begun = begun_checkpoints(run); !begun.empty(); begun.pop_back()) {
    if (past.abandons(begun.back())) continue;
    try {
      const auto folder = checkpoint_key(begun.back());
      return require_own(read_manifest(run, folder), run.locate(folder), identity, allowed);
    } catch (const damage_error&) {  // NOLINT(bugprone-empty-catch): the restore reports it.
    }
  }
}

/// A store that decrypts hides its data keys. A process that sees them would write plain text.
inline void require_key_if_encrypted(const any_store& checkpoints) {
  if (std::ranges::count(checkpoints.list(""), "stint-keys") == 0) return;
  throw config_error{checkpoints.locate("") +
                     " is encrypted; give its key with --key-file or --key-command"};
}

/// A link may put the checkpoints on another disk, but retention must not reach another run's.
inline void refuse_link_into_other_run(const any_store& checkpoints) {
  namespace fs = std::filesystem;
  const fs::path link = checkpoints.locate(checkpoints_folder);
  std::error_code problem;
  if (!fs::is_symlink(link, problem)) return;
  const auto target = fs::canonical(link, problem);
  const auto owner = target.parent_path();
  if (target.filename() != checkpoints_folder || !fs::exists(owner / "events", problem)) return;
  throw config_error{
      fmt::format("{} is a symbolic link to the checkpoints of the run {}, which this run would "
                  "delete; link to one checkpoint, or use `stint fork`",
                  link.string(), owner.string())};
}

/// Two runs that decide their generations in one place would take each other's records and members
/// for their own. A rendezvous therefore keeps a token of the first run directory that used it.
inline void require_own_rendezvous(const any_store& run, const any_store& rendezvous) {
  const auto first_in = [](const any_store& store, const char* key, const std::string& offer) {
    if (!store.size(key)) store.create(key, bytes_of(offer));
    return read_text(store, key).value_or(offer);
  };
  const auto token = first_in(run, "run-token", random_token());
  if (first_in(rendezvous, "belongs-to", token) == token) return;
  throw config_error{fmt::format(
      "the rendezvous {} belongs to another run directory than {}; give each run a --rendezvous "
      "of its own, and all its hosts the same --run-dir",
      rendezvous.locate(""), run.locate(""))};
}

/// A relaunch with another `checkpoint_dir`, or none, must not start the run afresh.
inline void require_same_place(const any_store& run, const any_store& checkpoints, bool is_apart) {
  constexpr const char* note = "checkpoints-are-in";
  const auto here = checkpoints.locate("");
  auto before = read_text(run, note);
  if (!before && is_apart && !begun_checkpoints(run).empty()) before = run.locate("");
  if (before && before != here && begun_checkpoints(checkpoints).empty()) {
    throw config_error{
        fmt::format("this run keeps its checkpoints in {}, and {} has none; correct "
                    "--checkpoint-dir, move them, or use a new run directory",
                    *before, here)};
  }
  if (is_apart && before != here) run.replace(note, bytes_of(here));
}

inline any_store open_checkpoints(const store_options& setup, const any_store& run,
                                  const fingerprint& identity, const allowed_changes& allowed) {
  auto opened = run;
  if (!setup.checkpoint_dir.empty()) {
    opened = open_store(setup.checkpoint_dir, setup.stores, store_check::writable);
  }
  const bool is_users_own = setup.checkpoint_dir.empty() && setup.run_store;
  if (!is_users_own && scheme_of(opened.locate("")).empty()) {
    refuse_link_into_other_run(opened);
    directory_store::writable(opened.locate(checkpoints_folder));
  }
  require_same_place(run, opened, !setup.checkpoint_dir.empty());
  if (setup.wrap_checkpoints) opened = setup.wrap_checkpoints(opened);
  require_own_checkpoints(opened, identity, allowed);
  require_key_if_encrypted(opened);
  // Last, since an encrypting store makes its data key now.
  if (is_users_own || setup.wrap_checkpoints) opened.require_writable();
  if (setup.run_store && !is_users_own) run.require_writable();
  return opened;
}

inline any_store open_rendezvous(const store_options& setup, const any_store& run) {
  if (setup.rendezvous.empty() && setup.run_store) return run;
  const auto& location = setup.rendezvous.empty() ? setup.run_dir : setup.rendezvous;
  const auto scheme = scheme_of(location);
  if (setup.secret_file.empty() && setup.stores.contains(scheme)) {
    throw config_error{"a secret is never kept in " + scheme + ", so give --secret-file"};
  }
  if (setup.rendezvous.empty()) {
    if (scheme.empty()) directory_store::writable(run.locate("generations"));
    return run;
  }
  auto apart = open_with_folder(location, setup, "generations");
  require_own_rendezvous(run, apart);
  return apart;
}

/// An empty object that exists as long as this does. Another process that cannot see it has another
/// folder under the same path.
class visibility_probe {
 public:
  explicit visibility_probe(any_store store) : store_{std::move(store)} { store_.create(key_, {}); }
  visibility_probe(const visibility_probe&) = delete;
  visibility_probe& operator=(const visibility_probe&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): only if memory runs out.
  ~visibility_probe() {
    failure_of([&] { store_.remove(key_); });
  }

  const std::string& key() const { return key_; }

  /// False if the store cannot tell.
  static bool is_missing(const any_store& store, const std::string& key) try {
    return !key.empty() && !store.size(key);
  } catch (const error&) {
    return false;
  }

 private:
  any_store store_;
  std::string key_ = "visible-" + random_token();
};

/// Only a program that wants the wrappers compiles them. Any other must not write plain text.
inline void refuse_to_ignore_wrappers(const environment& variables, store_options& into) {
  for (const std::string name : {"STINT_CACHE_DIR", "STINT_KEY_COMMAND", "STINT_KEY_FILE"}) {
    if (name != "STINT_CACHE_DIR") refuse_empty(variables, name);
    if (!variables.text(name)) continue;
    into.wrap_checkpoints = [name](const any_store& /*plain*/) -> any_store {
      throw config_error{"this program ignores " + name +
                         "; it would have to set options.wrap_checkpoints to store_wrappers{}"};
    };
  }
}

/// A job's three stores, which by default are all the run directory.
struct run_stores {
  any_store run;  ///< For events and dumps.
  any_store checkpoints;
  any_store rendezvous;
  std::vector<std::string> folders{};  ///< The locations that were named, whose disks can fill up.

  static run_stores open(const store_options& setup, const fingerprint& identity,
                         const allowed_changes& allowed) {
    const auto root =
        setup.run_store ? *setup.run_store : open_with_folder(setup.run_dir, setup, "events");
    std::vector named{setup.run_dir, setup.checkpoint_dir};
    std::erase(named, "");
    return {root, open_checkpoints(setup, root, identity, allowed), open_rendezvous(setup, root),
            named};
  }
};

/// The key with which a job's processes authenticate each other. It comes from `file` if one is
/// named, and otherwise from the run's store, where the first process to ask creates it.
inline std::string job_secret(const any_store& run, const std::string& file) {
  constexpr std::size_t shortest = 16;
  std::string secret;
  if (!file.empty()) {
    std::ifstream in{file};
    if (!in) throw config_error{"cannot read the secret file " + file + ": " + errno_text()};
    std::getline(in, secret, '\0');
  } else {
    const auto fresh = random_token() + random_token() + random_token() + random_token();
    if (!run.size("secret")) run.create("secret", bytes_of(fresh), readers::owner);
    secret = read_text(run, "secret").value_or("");
  }
  secret.erase(secret.find_last_not_of(" \t\r\n") + 1);
  if (secret.size() < shortest) {
    throw config_error{"the secret in " + (file.empty() ? run.locate("secret") : file) +
                       " must be text of at least " + std::to_string(shortest) + " characters"};
  }
  return secret;
}

}  // namespace stint::detail

#pragma once

#include <fmt/core.h>

#include <string>
#include <vector>

#include <stint/core/detail/json.hpp>
#include <stint/elastic/dump.hpp>
#include <stint/store/store.hpp>

namespace stint {

template <class Io>
void fields(Io io, thread_stack& stack) {
  io("name", stack.name);
  io("frames", stack.frames);
}

template <class Io>
void fields(Io io, rank_dump& dump) {
  io("rank", dump.rank);
  io("host", dump.host);
  io("pid", dump.pid);
  io("step", dump.step);
  io("phase", dump.phase);
  io("collectives", dump.collectives);
  io("threads", dump.threads);
  io("standard_error", dump.standard_error);
}

namespace detail {

/// The folder of one dump in the run's store: a file from each rank, and their summary. The hang
/// dumper writes it, and the operator's command reads it.
class dump_folder {
 public:
  dump_folder(any_store run, std::int64_t generation, const std::string& occasion)
      : run_{std::move(run)}, key_{fmt::format("dumps/gen-{:08}-{}", generation, occasion)} {}

  std::string path() const { return run_.locate(key_); }
  std::size_t count() const { return run_.list(key_).size(); }

  void write(const rank_dump& dump) const { store(key_of(dump.rank), write_json(dump) + "\n"); }

  /// A rank's dump. If its file is missing or damaged, the phase says so.
  rank_dump read(int rank) const try {
    return read_json<rank_dump>(read_text(run_, key_of(rank)).value_or(""));
  } catch (const json::exception&) {
    return {.rank = rank, .phase = "no dump came"};
  }

  /// Gives the summary without standard error, for the event log.
  std::string summarise(std::vector<rank_dump> ranks) const {
    store(key_ + "/summary.txt", describe(ranks));
    for (auto& each : ranks) each.standard_error.clear();
    return describe(ranks);
  }

 private:
  /// Only the owner may read a dump, since a program may print a token on standard error.
  void store(const std::string& key, const std::string& text) const {
    run_.remove(key);
    run_.create(key, bytes_of(text), readers::owner);
  }

  std::string key_of(int rank) const { return fmt::format("{}/rank-{:05}.json", key_, rank); }

  any_store run_;
  std::string key_;
};

}  // namespace detail
}  // namespace stint

#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/hash.hpp>
#include <stint/elastic/detail/builtin_component.hpp>
#include <stint/elastic/detail/roles.hpp>
#include <stint/health/detail/interfaces.hpp>
#include <stint/health/detail/quarantine.hpp>
#include <stint/health/finding.hpp>

namespace stint::detail {

/// What the ranks have failed to agree on, as one rank sees it.
struct disagreement {
  std::string subject;           ///< As a message names it.
  std::string cure{};            ///< What to do if the program is the cause.
  std::optional<finding> own{};  ///< Set on a rank that differs from the majority.
  bool has_rank_agreed = true;
  std::string symptom = "ranks that should hold the same values differ in " + subject;
  bool is_mistake = true;  ///< Whether a program that causes it has to be ended.
};

/// A wrong number spreads through a divided model, so which of its ranks made it is not known.
inline remedy remedy_for_arithmetic(const mesh& ranks) {
  const auto is_divided = [&](const axis& each) {
    return each.size > 1 && divides_model(ranks, each.name);
  };
  return std::ranges::any_of(ranks.axes(), is_divided) ? remedy::restart : remedy::evict;
}

struct wrong_result {
  finding sign;
  certainty how_sure;
};

/// Decides whether a rank's wrong result is the hardware's fault or the program's, from who has
/// had one before.
///
/// A first wrong result proves nothing. Its process is restarted, which usually gives the rank to
/// other hardware and that hardware another rank. The next wrong result shows which of the two it
/// follows. Each is kept as a *strike* in the run's markers, so that it outlasts the processes.
class suspects {
 public:
  explicit suspects(job_context& job) : job_{&job} {}

  void begin_generation(const std::vector<std::string>& markers) {
    strikes_.clear();
    for (const auto& rest : run_markers::with_prefix(markers, prefix)) {
      if (auto found = strike::parse(rest)) strikes_.push_back(std::move(*found));
    }
  }

  /// Collective. Throws `config_error` if the wrong result follows the rank, and is a mistake.
  /// Otherwise it gives what to report about this process, if that was the odd one out.
  std::optional<wrong_result> weigh(const generation_state& gen, const disagreement& found) const {
    const auto now = strike_of(gen, found.subject);
    const auto mine = found.own ? evidence_for(now, found) : evidence::none;
    const auto [strongest, rank] =
        gen.ranks().max("the evidence", std::pair{mine, found.own ? now.rank : -1});
    if (strongest == evidence::follows_rank && !found.is_mistake) {
      if (gen.view.is_coordinator()) ignoring_store_failure([&] { release_hosts(found.subject); });
      return std::nullopt;
    }
    if (strongest == evidence::never_agreed && gen.view.size == 1)
      refuse(gen, found, "as they did in an earlier process");
    if (strongest == evidence::never_agreed) {
      refuse(
          gen, found,
          fmt::format("and rank {} has never agreed with the others, also in a new process", rank));
    }
    if (strongest == evidence::follows_rank) {
      refuse(gen, found,
             fmt::format("as they did when another process was in rank {}'s place", rank));
    }
    if (!found.own) return std::nullopt;
    ignoring_store_failure([&] { job_->markers.add(now.marker()); });
    if (mine == evidence::follows_hardware || mine == evidence::follows_replica)
      return wrong_result{*found.own, certainty::proven};
    return wrong_result{{found.own->check, found.own->evidence, remedy::restart},
                        certainty::suspected};
  }

  /// Collective. Ends the job for a mistake of the program's, and clears the hosts of suspicion.
  [[noreturn]] void refuse(const generation_state& gen, const disagreement& found,
                           const std::string& why) const {
    if (gen.view.is_coordinator()) ignoring_store_failure([&] { acquit(found.subject); });
    gen.ranks().barrier("an acquittal");
    throw config_error{fmt::format("{}, {}; {}", found.symptom, why, found.cure)};
  }

  /// Whether this process's hardware has had a wrong result in that subject.
  bool has_strike(const generation_state& gen, const std::string& subject) const {
    const auto now = strike_of(gen, subject);
    return std::ranges::any_of(strikes_, [&](const strike& other) {
      return other.has_hardware_of(now) && other.subject == now.subject;
    });
  }

  /// The marker of a strike against this process, for others to add once it has left.
  std::string marker_for(const generation_state& gen, const std::string& subject) const {
    return strike_of(gen, subject).marker();
  }

  bool is_against_this_hardware(const generation_state& gen, const std::string& marker) const {
    const auto rests = run_markers::with_prefix({marker}, prefix);
    const auto found = rests.empty() ? std::nullopt : strike::parse(rests[0]);
    return found && found->has_hardware_of(strike_of(gen, {}));
  }

 private:
  static constexpr const char* prefix = "strike-";

  /// Of several ranks' evidence, the last here decides.
  enum class evidence : std::uint8_t {
    none,
    first_time,
    follows_hardware,
    never_agreed,
    follows_rank,
    follows_replica,  ///< Faulty hardware makes its replica's other ranks wrong, whoever has them.
  };

  struct strike {
    std::int64_t generation = 0;
    std::uint64_t subject = 0;  ///< A hash, since a name may be too long for a marker's.
    int rank = 0;
    bool is_last = false;
    bool is_coordinator = false;
    int local_rank = 0;
    std::string node{};  ///< Escaped.

    static std::optional<strike> parse(const std::string& text) {
      strike found;
      std::istringstream in{text};
      const auto read = [&](auto&... fields) { ((in >> fields).ignore(), ...); };
      read(found.generation, found.subject, found.rank, found.is_last, found.is_coordinator,
           found.local_rank);
      return in >> found.node ? std::optional{found} : std::nullopt;
    }

    std::string marker() const {
      return fmt::format("{}{}-{}-{}-{:d}-{:d}-{}-{}", prefix, generation, subject, rank, is_last,
                         is_coordinator, local_rank, node);
    }

    bool has_hardware_of(const strike& other) const {
      return node == other.node && local_rank == other.local_rank;
    }

    /// Whether one branch of a program could have chosen both.
    bool has_place_of(const strike& other) const {
      return subject == other.subject && (rank == other.rank || (is_last && other.is_last) ||
                                          (is_coordinator && other.is_coordinator));
    }
  };

  strike strike_of(const generation_state& gen, const std::string& subject) const {
    const auto& view = gen.view;
    return {gen.number(),
            hash_of(bytes_of(subject)),
            view.rank(),
            view.rank() == view.size - 1,
            view.is_coordinator(),
            job_->self.local_rank,
            run_markers::escaped(job_->self.node)};
  }

  /// Whether that hardware has also been wrong in another place.
  bool follows_hardware(const strike& one) const {
    return std::ranges::any_of(strikes_, [&](const strike& other) {
      return other.has_hardware_of(one) && !other.has_place_of(one);
    });
  }

  std::ptrdiff_t strikes_against(const strike& one) const {
    return std::ranges::count_if(strikes_,
                                 [&](const strike& other) { return other.has_hardware_of(one); });
  }

  evidence evidence_for(const strike& now, const disagreement& found) const {
    // If the restart has not moved the rank, all that is left to go by is whether it ever agreed.
    if (follows_hardware(now) || (strikes_against(now) > 0 && found.has_rank_agreed)) {
      return found.own->advice == remedy::restart ? evidence::follows_replica
                                                  : evidence::follows_hardware;
    }
    if (strikes_against(now) > 0) return evidence::never_agreed;
    const bool follows_rank = std::ranges::any_of(strikes_, [&](const strike& other) {
      return other.has_place_of(now) && !follows_hardware(other);
    });
    return follows_rank ? evidence::follows_rank : evidence::first_time;
  }

  /// A host whose rank could not be moved has been evicted on less than proof, so it is released.
  void release_hosts(const std::string& subject) const {
    for (const auto& each : strikes_) {
      if (follows_hardware(each)) continue;
      if (each.subject == hash_of(bytes_of(subject)) && strikes_against(each) > 1)
        job_->markers.remove(quarantine::marker_of({}) + each.node);
    }
  }

  void acquit(const std::string& subject) const {
    release_hosts(subject);
    for (const auto& each : strikes_) {
      if (!follows_hardware(each)) job_->markers.remove(each.marker());
    }
  }

  job_context* job_;
  std::vector<strike> strikes_;
};

}  // namespace stint::detail

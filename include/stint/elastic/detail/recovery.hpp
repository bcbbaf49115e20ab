#pragma once

#include <algorithm>
#include <functional>
#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/loader.hpp>
#include <stint/elastic/detail/agent.hpp>
#include <stint/elastic/detail/donation.hpp>
#include <stint/elastic/detail/holdings.hpp>
#include <stint/elastic/detail/relay.hpp>
#include <stint/elastic/restored.hpp>

namespace stint::detail {

/// Brings every member of a generation to the newest state that can still be pieced together.
///
/// Each decision is a settled round, so all survivors take it or none does. Nothing is written
/// before every rank has a plan, and nothing counts as held before every rank has carried it out.
class recovery {
 public:
  /// Without `between_devices`, all state goes through the host and the donation service.
  recovery(agent& control, donation_service& donations, tenure place, state_contents& whole,
           load_context storage, direct_fetch between_devices)
      : control_{&control},
        donations_{&donations},
        place_{std::move(place)},
        whole_{&whole},
        storage_{std::move(storage)},
        between_devices_{std::move(between_devices)} {}

  restored_from run(const std::function<void()>& initialise) {
    storage_.device->synchronize();
    whole_->note_starting_small_values();
    if (whole_->confirmed_in < place_.members->at(place_.rank).since) {
      for (auto& each : whole_->blocks) each.held = false;
      whole_->confirmed_in = 0;
    }
    donations_->offer(place_.generation(), whole_->blocks);
    const scope_exit withdraw{[&] { donations_->withdraw(); }};
    holdings_ = holdings_in(agree(write_json(holding_of(*whole_))));

    const auto [source, at] = choose_and_fetch(initialise);
    whole_->confirm(at, place_.generation());
    whole_->recall_small_values();
    return source;
  }

 private:
  tally agree(std::string answer) const {
    return control_->round(place_.generation(), round_kind::exchange, std::move(answer));
  }

  std::pair<restored_from, version> choose_and_fetch(const std::function<void()>& initialise) {
    const auto& newest = *std::ranges::max_element(holdings_, {}, &holding::at);
    require_same_replicated_tensors(newest);
    if (const auto at = newest.at; at != holding::nothing) {
      if (std::ranges::all_of(holdings_, [&](const auto& h) { return h.is_whole_at(at); })) {
        return {restored_from::own_memory, at};
      }
      if (heal(at)) return {restored_from::peers, at};
    }
    if (const auto at = load_checkpoint()) return {restored_from::checkpoint, *at};
    start_afresh(initialise);
    return {restored_from::initial_values, {place_.generation(), 0}};
  }

  /// A stranger must fail alone, before its gaps send everybody back to a checkpoint.
  void require_same_replicated_tensors(const holding& reference) const {
    std::set<std::string> mine;
    std::set<std::string> theirs;
    holding_of(*whole_).add_names_to(mine, true);
    reference.add_names_to(theirs, true);
    std::vector<std::string> different;
    std::ranges::set_symmetric_difference(mine, theirs, std::back_inserter(different));
    if (different.empty()) return;
    throw config_error{"this rank and rank " + std::to_string(reference.ranks.front()) +
                       " do not both have " + name_some(different)};
  }

  source source_at(int rank, const holding& owner, std::size_t index) const {
    const auto& who = place_.members->at(rank).who;
    const contact donor{who.id(), who.control.ip, who.state_port};
    return {&owner.entries[index],
            [this, donor, index](auto chunk, auto into) {
              donations_->fetch(donor, place_.generation(), index, chunk, into, place_.stop);
            },
            rank == place_.rank ? -1 : rank, index};
  }

  /// Those on this host if there are any.
  std::vector<int> nearest(const std::vector<int>& ranks) const {
    const auto host_of = [&](int rank) { return place_.members->at(rank).who.host; };
    std::vector<int> local;
    std::ranges::copy_if(ranks, std::back_inserter(local),
                         [&](int rank) { return host_of(rank) == host_of(place_.rank); });
    return local.empty() ? ranks : local;
  }

  void fetch(restore_plan& plan) const {
    if (between_devices_) {
      between_devices_(plan.take_direct_runs(*storage_.device), whole_->blocks,
                       [this](std::string answer) { return agree(std::move(answer)); });
    }
    plan.execute(storage_.device);
  }

  bool heal(version at) {
    source_index sources;
    for (const auto& owner : holdings_) {
      if (owner.at != at) continue;
      const auto donors = nearest(owner.ranks);
      for (std::size_t i = 0; i < owner.entries.size(); ++i) {
        if (!owner.entries[i].held) continue;
        // One link between devices is as fast as many, and each takes long to open.
        const auto turn = static_cast<std::size_t>(place_.rank) + (between_devices_ ? 0 : i);
        const int donor = donors[turn % donors.size()];
        sources.emplace(owner.entries[i].name, source_at(donor, owner, i));
      }
    }
    auto wanted = addresses_of(whole_->blocks);
    std::erase_if(wanted, [&](const block* each) { return each->held && whole_->at == at; });
    restore_plan plan{wanted, sources, "the running job"};
    if (agree(plan.gaps().empty() ? "covered" : "gap").answers.contains("gap")) return false;

    if (whole_->at != at) whole_->invalidate();
    whole_->initial = whole_->initial && wanted.empty();
    fetch(plan);
    agree("healed");
    return true;
  }

  std::optional<version> load_checkpoint() {
    std::set<std::string> names;
    for (const auto& each : holdings_) each.add_names_to(names, false);
    auto context = storage_;
    context.exchange = [this](const std::string& mine) { return agree(mine).distinct(); };
    context.known_names = &names;
    return load_newest(*whole_, context);
  }

  /// Every element comes from the lowest rank that has it, which therefore never writes to it.
  void start_afresh(const std::function<void()>& initialise) {
    if (!whole_->initial && !initialise) {
      throw error{
          "part of the state is lost and there is no checkpoint yet; to start again without "
          "a new process, pass restore a function that sets the initial values"};
    }
    whole_->invalidate();
    whole_->rewind_small_values();
    if (initialise) initialise();
    whole_->initial = true;
    whole_->remember_small_values();

    source_index sources;
    for (const auto& owner : holdings_) {
      const int donor = owner.ranks.front();
      for (std::size_t i = 0; i < owner.entries.size(); ++i) {
        const auto& part = owner.entries[i];
        sources.emplace(part.name,
                        donor == place_.rank ? source{&part, {}} : source_at(donor, owner, i));
      }
    }
    restore_plan plan{addresses_of(whole_->blocks), sources, "another rank's state"};
    agree("initialised");
    fetch(plan);
    agree("equalised");
  }

  agent* control_;
  donation_service* donations_;
  tenure place_;
  state_contents* whole_;
  load_context storage_;
  direct_fetch between_devices_;
  std::vector<holding> holdings_;
};

}  // namespace stint::detail

#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/files/merge/roster.hpp>

namespace stint::detail::files {

/// Finds out whose the files are that describe one host without naming it.
class nameless_files {
 public:
  /// All files with names are in the roster already.
  explicit nameless_files(roster& hosts)
      : roster_{&hosts}, machines_{&hosts.machines}, named_{hosts.machines.size()} {
    for (std::size_t at = 0; at < named_; ++at) index_serials(machine_at(at).whole, at);
  }

  void add(const fragment& file) {
    const sighting seen{&file};
    auto owners = indices{owner_by_path(file.file)};
    if (owners[0] == nowhere) owners[0] = owner_by_serial(seen);
    if (owners[0] == nowhere) owners = lookalikes_of(seen);
    if (owners.empty()) {
      owners.push_back(named_ + strangers_.size());
      strangers_.emplace_back();
    }
    for (const auto at : owners) machine_at(at).add({&file, 0, owners.size() > 1});
    if (owners.size() == 1) index_serials(seen.host(), owners[0]);
  }

  /// A machine that is still without a name shows the make of the named hosts that it fits. If it
  /// fits none, it is one more host, called after its file.
  void finish() {
    std::vector<const machine*> makes(named_);
    std::map<std::string, std::vector<machine*>> extra;
    for (auto& stranger : strangers_) {
      if (claim_hosts(stranger, makes)) continue;
      extra[std::filesystem::path{file_of(stranger)}.stem()].push_back(&stranger);
    }
    for (std::size_t at = 0; at < named_; ++at) {
      if (makes[at]) adopt(machine_at(at), *makes[at]);
    }
    for (const auto& [stem, namesakes] : extra) {
      for (auto* each : namesakes) {
        each->whole.name = namesakes.size() == 1 && !stem.empty() ? stem : file_of(*each);
        machines_->push_back(std::move(*each));
      }
    }
  }

 private:
  machine& machine_at(std::size_t at) {
    return at < named_ ? (*machines_)[at] : strangers_[at - named_];
  }

  static const std::string& file_of(const machine& host) { return host.sightings[0].file->file; }

  static std::vector<std::string> serials_of(const topology::host& host) {
    std::vector<std::string> serials;
    serials.reserve(host.gpus.size() + host.nics.size());
    for (const auto& gpu : host.gpus) serials.push_back(gpu.uuid);
    for (const auto& nic : host.nics) serials.push_back(nic.guid);
    std::erase(serials, "");
    return serials;
  }

  void index_serials(const topology::host& host, std::size_t at) {
    for (auto& serial : serials_of(host)) by_serial_.emplace(std::move(serial), at);
  }

  /// Nothing tells the GPUs of one from those of the other.
  static bool have_same_gpus(const topology::host& a, const topology::host& b) {
    const auto may_equal = [](const std::string& x, const std::string& y) {
      return x.empty() || y.empty() || x == y;
    };
    return std::ranges::equal(a.gpus, b.gpus, [&](const auto& x, const auto& y) {
      return may_equal(x.pci.address, y.pci.address) && may_equal(x.uuid, y.uuid);
    });
  }

  /// `n1.xml`, `n1.smi.xml` and `n1/smi.xml` are n1's.
  std::size_t owner_by_path(const std::string& file) {
    const std::filesystem::path path{file};
    for (const auto& name : {path.stem(), path.stem().stem(), path.parent_path().filename()}) {
      if (const auto at = roster_->find(name, file); at != nowhere) return at;
    }
    return nowhere;
  }

  std::size_t owner_by_serial(const sighting& seen) {
    for (const auto& serial : serials_of(seen.host())) {
      for (auto [each, end] = by_serial_.equal_range(serial); each != end; ++each) {
        const auto& other = machine_at(each->second);
        const bool may_be_it = other.whole.gpus.empty() || have_same_gpus(other.whole, seen.host());
        if (may_be_it && other.accepts(seen)) return each->second;
      }
    }
    return nowhere;
  }

  /// Nameless machines with the same GPUs, as other tools saw them.
  indices lookalikes_of(const sighting& seen) const {
    indices found;
    for (std::size_t i = 0; i < strangers_.size() && !seen.host().gpus.empty(); ++i) {
      const auto& other = strangers_[i];
      if (!other.has(seen.file->from) && have_same_gpus(other.whole, seen.host()) &&
          other.accepts(seen)) {
        found.push_back(named_ + i);
      }
    }
    return found;
  }

  sighting as_applied(sighting seen) const {
    seen.is_of_its_make = seen.is_of_its_make || named_ > 1;
    return seen;
  }

  bool fits(const machine& host, const machine& make) const {
    const auto& known = host.whole;
    const bool is_bare = known.gpus.empty() && known.numa_nodes.empty() && !known.hardware_threads;
    if (!is_bare && (known.gpus.empty() || !have_same_gpus(known, make.whole))) return false;
    return std::ranges::all_of(make.sightings, [&](const sighting& each) {
      return !host.has(each.file->from) && host.accepts(as_applied(each));
    });
  }

  bool claim_hosts(const machine& make, std::vector<const machine*>& makes) {
    bool fits_any = false;
    for (std::size_t at = 0; at < named_; ++at) {
      if (!fits(machine_at(at), make)) continue;
      if (makes[at]) {
        throw config_error{fmt::format(
            "{} and {} name no host, and either could describe {}; say whose each is, as in {}={}",
            file_of(*makes[at]), file_of(make), machine_at(at).whole.name,
            machine_at(at).whole.name, file_of(make))};
      }
      makes[at] = &make;
      fits_any = true;
    }
    return fits_any;
  }

  void adopt(machine& host, const machine& make) const {
    for (const auto& each : make.sightings) host.add(as_applied(each));
    if (named_ == 1) return;
    host.whole.unknowns.push_back(
        fmt::format("its hardware is taken from {}, which names no host", file_of(make)));
  }

  roster* roster_;
  std::vector<machine>* machines_;
  std::size_t named_;
  std::vector<machine> strangers_;
  std::unordered_multimap<std::string, std::size_t> by_serial_;
};

}  // namespace stint::detail::files

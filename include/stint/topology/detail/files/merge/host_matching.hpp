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
#include <stint/topology/detail/files/merge/host_merge.hpp>
#include <stint/topology/hostlist.hpp>

// Decides which descriptions in different files are of the same host.
namespace stint::detail::files {

/// Matches the hosts of different files by name. Case does not count, and `n1` is `n1.example.com`.
class host_index {
 public:
  std::vector<merged_host> hosts;

  void add(const fragment& file) {
    index_short_names();
    if (hosts.empty()) hosts.reserve(file.content.hosts.size());
    for (const auto& owner : file.owners) add(owner, {&file, 0, file.owners.size() > 1});
    for (std::size_t i = 0; file.owners.empty() && i < file.content.hosts.size(); ++i) {
      add(file.content.hosts[i].name, {&file, i});
    }
  }

  /// The index of a host, or `no_index`.
  std::size_t find(const std::string& name, const std::string& file) {
    index_short_names();
    return find_among_earlier(name, file);
  }

 private:
  /// An address such as 10.0.0.1 has no shorter form.
  static std::string short_form(const std::string& name) {
    const auto label = std::string_view{name}.substr(0, name.find('.'));
    return lowered(std::ranges::all_of(label, is_digit) ? name : label);
  }

  void index_short_names() {
    for (; indexed_ < hosts.size(); ++indexed_) {
      by_short_name_.emplace(short_form(hosts[indexed_].whole.name), indexed_);
    }
  }

  std::size_t find_among_earlier(const std::string& name, const std::string& file) const {
    if (const auto exact = by_name_.find(name); exact != by_name_.end()) return exact->second;
    auto found = no_index;
    for (auto [each, end] = by_short_name_.equal_range(short_form(name)); each != end; ++each) {
      const auto& other = hosts[each->second];
      const auto& full = full_name_of(other);
      if (contains(name, ".") && contains(full, ".") && lowered(name) != lowered(full)) continue;
      if (found != no_index) {
        throw config_error{fmt::format(
            "{} in {} may be {} or {} in {}; name it in full, or give the file as HOST=FILE", name,
            file, hosts[found].whole.name, other.whole.name, other.records[0].file->file)};
      }
      found = each->second;
    }
    return found;
  }

  static const std::string& full_name_of(const merged_host& host) {
    for (const auto& each : host.records) {
      if (each.file->owners.empty() && contains(each.host().name, ".")) return each.host().name;
    }
    return host.whole.name;
  }

  void add(const std::string& name, const host_record& record) {
    auto at = find_among_earlier(name, record.file->file);
    if (at == no_index) {
      at = hosts.size();
      if (at == max_hosts) {
        throw config_error{fmt::format("{}: there are more than the limit of {} hosts",
                                       record.file->file, max_hosts)};
      }
      hosts.emplace_back().whole.name = name;
    }
    by_name_.emplace(name, at);
    hosts[at].add(record);
  }

  std::unordered_map<std::string, std::size_t> by_name_;
  std::unordered_multimap<std::string, std::size_t> by_short_name_;
  std::size_t indexed_ = 0;
};

/// Finds the host of each file that describes one host without naming it.
class unnamed_files {
 public:
  /// `named` has all the files that name their hosts already.
  explicit unnamed_files(host_index& named) : index_{&named}, named_{named.hosts.size()} {
    for (std::size_t at = 0; at < named_; ++at) index_serials(host_at(at).whole, at);
  }

  void add(const fragment& file) {
    const host_record record{&file};
    auto owners = indices{owner_by_path(file.file)};
    if (owners[0] == no_index) owners[0] = owner_by_serial(record);
    if (owners[0] == no_index) owners = unnamed_with_gpus_of(record);
    if (owners.empty()) {
      owners.push_back(named_ + unnamed_.size());
      unnamed_.emplace_back();
    }
    for (const auto at : owners) host_at(at).add({&file, 0, owners.size() > 1});
    if (owners.size() == 1) index_serials(record.host(), owners[0]);
  }

  /// A host that is still unnamed becomes the hardware template of the named hosts that it fits. If
  /// it fits none, it is one more host, called after its file.
  void finish() {
    std::vector<const merged_host*> templates(named_);
    std::map<std::string, std::vector<merged_host*>> extra;
    for (auto& unnamed : unnamed_) {
      if (match_hosts(unnamed, templates)) continue;
      extra[std::filesystem::path{file_of(unnamed)}.stem()].push_back(&unnamed);
    }
    for (std::size_t at = 0; at < named_; ++at) {
      if (templates[at]) apply_template(host_at(at), *templates[at]);
    }
    for (const auto& [stem, namesakes] : extra) {
      for (auto* each : namesakes) {
        each->whole.name = namesakes.size() == 1 && !stem.empty() ? stem : file_of(*each);
        index_->hosts.push_back(std::move(*each));
      }
    }
  }

 private:
  merged_host& host_at(std::size_t at) {
    return at < named_ ? index_->hosts[at] : unnamed_[at - named_];
  }

  static const std::string& file_of(const merged_host& host) { return host.records[0].file->file; }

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

  /// Whether no address or UUID tells the GPUs of the two hosts apart.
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
      if (const auto at = index_->find(name, file); at != no_index) return at;
    }
    return no_index;
  }

  std::size_t owner_by_serial(const host_record& record) {
    for (const auto& serial : serials_of(record.host())) {
      for (auto [each, end] = by_serial_.equal_range(serial); each != end; ++each) {
        const auto& other = host_at(each->second);
        const bool may_be_it =
            other.whole.gpus.empty() || have_same_gpus(other.whole, record.host());
        if (may_be_it && other.accepts(record)) return each->second;
      }
    }
    return no_index;
  }

  /// The unnamed hosts that have the same GPUs, as other tools saw them.
  indices unnamed_with_gpus_of(const host_record& record) const {
    indices found;
    for (std::size_t i = 0; i < unnamed_.size() && !record.host().gpus.empty(); ++i) {
      const auto& other = unnamed_[i];
      if (!other.has(record.file->from) && have_same_gpus(other.whole, record.host()) &&
          other.accepts(record)) {
        found.push_back(named_ + i);
      }
    }
    return found;
  }

  host_record as_applied(host_record record) const {
    record.is_template = record.is_template || named_ > 1;
    return record;
  }

  bool fits(const merged_host& host, const merged_host& model) const {
    const auto& known = host.whole;
    const bool is_bare = known.gpus.empty() && known.numa_nodes.empty() && !known.hardware_threads;
    if (!is_bare && (known.gpus.empty() || !have_same_gpus(known, model.whole))) return false;
    return std::ranges::all_of(model.records, [&](const host_record& each) {
      return !host.has(each.file->from) && host.accepts(as_applied(each));
    });
  }

  bool match_hosts(const merged_host& model, std::vector<const merged_host*>& templates) {
    bool fits_any = false;
    for (std::size_t at = 0; at < named_; ++at) {
      if (!fits(host_at(at), model)) continue;
      if (templates[at]) {
        throw config_error{fmt::format(
            "{} and {} name no host, and either could describe {}; say whose each is, as in {}={}",
            file_of(*templates[at]), file_of(model), host_at(at).whole.name, host_at(at).whole.name,
            file_of(model))};
      }
      templates[at] = &model;
      fits_any = true;
    }
    return fits_any;
  }

  void apply_template(merged_host& host, const merged_host& model) const {
    for (const auto& each : model.records) host.add(as_applied(each));
    if (named_ == 1) return;
    host.whole.unknowns.push_back(
        fmt::format("its hardware is taken from {}, which names no host", file_of(model)));
  }

  host_index* index_;
  std::size_t named_;
  std::vector<merged_host> unnamed_;
  std::unordered_multimap<std::string, std::size_t> by_serial_;
};

inline std::vector<merged_host> hosts_in(const std::vector<fragment>& files) {
  const auto is_unnamed = [](const fragment& file) {
    const auto& hosts = file.content.hosts;
    return file.owners.empty() && hosts.size() == 1 && hosts[0].name.empty();
  };
  host_index named;
  for (const auto& file : files) {
    if (!is_unnamed(file)) named.add(file);
  }
  if (std::ranges::any_of(files, is_unnamed)) {
    unnamed_files unnamed{named};
    for (const auto& file : files) {
      if (is_unnamed(file)) unnamed.add(file);
    }
    unnamed.finish();
  }
  return std::move(named.hosts);
}

}  // namespace stint::detail::files

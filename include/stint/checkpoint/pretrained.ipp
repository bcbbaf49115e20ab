
#include <stint/checkpoint/detail/format/stored_tensors.hpp>
#include <stint/checkpoint/detail/load/converter.hpp>
#include <stint/checkpoint/pretrained.hpp>

namespace stint {
namespace detail {

/// Stored tensors under the names, and in the dtypes, that a state has for them.
class tensor_mapping {
 public:
  tensor_mapping(const state_contents& whole, const stored_tensors& stored,
                 const load_options& options)
      : stored_{&stored}, options_{&options}, unused_{stored.forms()} {
    for (auto each : whole.blocks) {
      const auto there = options.stored_name ? options.stored_name(each.name) : each.name;
      if (there.empty()) continue;
      if (wanted_.emplace(each.name, tensor_form::of(each)).second) offer(there, each);
      // Its block is the copy from the last commit.
      const auto small = whole.small_values.find(each.name);
      if (small != whole.small_values.end())
        each.data = static_cast<std::byte*>(small->second.live);
      if (sources_.contains(each.name)) targets_.push_back(std::move(each));
    }
  }

  mismatch compare() const {
    mismatch found{wanted_, offered_};
    for (const auto& [name, form] : unused_) found.extra.push_back(name);
    return found;
  }

  void load(copier& device) const {
    const restore_plan plan{addresses_of(targets_), sources_, stored_->path()};
    if (!plan.gaps().empty()) {
      throw damage_error{stored_->path() + " lacks part of " + name_some(plan.gaps())};
    }
    plan.execute(&device);
  }

 private:
  void offer(const std::string& there, const piece& here) {
    const auto found = stored_->forms().find(there);
    if (found == stored_->forms().end()) return;
    unused_.erase(there);
    const auto type = dtype_named(found->second.type);
    const bool converts = options_->convert_floats && type && converter::handles(*type) &&
                          converter::handles(here.type);
    const bool fits = found->second.shape == here.shape && (converts || type == here.type);
    offered_[here.name] = fits ? tensor_form::of(here) : found->second;
    if (!fits) return;
    const auto [first, last] = stored_->sources().equal_range(there);
    for (auto each = first; each != last; ++each) {
      sources_.emplace(here.name, converter_.as(here.type, each->second));
    }
  }

  const stored_tensors* stored_;
  const load_options* options_;
  tensor_forms unused_;
  tensor_forms wanted_;
  tensor_forms offered_;
  converter converter_;
  source_index sources_;
  std::vector<block> targets_;
};

load_report load_pretrained(const state_contents& whole, const any_store& from,
                            const std::string& key, const load_options& options, copier& device) {
  const stored_tensors stored{from, key};
  tensor_mapping tensors{whole, stored, options};  // Its converter changes as it is read from.
  auto found = tensors.compare();
  load_report report;
  if (options.allow_missing) report.missing.swap(found.missing);
  if (options.allow_extra) report.extra.swap(found.extra);
  if (options.allow_misshapen) report.misshapen.swap(found.misshapen);
  found.refuse(stored.path());
  tensors.load(device);
  return report;
}

}  // namespace detail

std::vector<tensor_info> list_tensors(const any_store& from, const std::string& key) {
  const detail::stored_tensors stored{from, key};
  std::vector<tensor_info> tensors;
  for (const auto& [name, form] : stored.forms()) tensors.push_back({name, form.type, form.shape});
  return tensors;
}

}  // namespace stint

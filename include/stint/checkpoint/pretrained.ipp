#include <stint/checkpoint/detail/format/stored_tensors.hpp>
#include <stint/checkpoint/detail/load/converter.hpp>
#include <stint/checkpoint/detail/load/restore_plan.hpp>
#include <stint/checkpoint/pretrained.hpp>

namespace stint {
namespace detail {

/// Whether a stored tensor can fill a part of the state, if need be by a conversion.
inline bool can_supply(const tensor_form& stored, const piece& here, bool convert_floats) {
  const auto type = dtype_named(stored.type);
  const bool converts =
      convert_floats && type && converter::handles(*type) && converter::handles(here.type);
  return stored.shape == in_values(here.shape, here.type) && (converts || type == here.type);
}

load_report load_pretrained(const state_contents& whole, const any_store& from,
                            const std::string& key, const load_options& options, copier& device) {
  stored_tensors stored{from, key};
  auto unused = stored.forms();
  tensor_forms wanted;
  tensor_forms offered;  // Under the state's names.
  std::map<std::string, std::string> stored_names;
  std::vector<block> targets;
  for (auto each : whole.blocks) {
    const auto there = options.stored_name ? options.stored_name(each.name) : each.name;
    if (there.empty()) continue;
    wanted.emplace(each.name, tensor_form::of(each));
    if (!stored.forms().contains(there)) continue;
    unused.erase(there);
    const auto& form = stored.forms().at(there);
    const bool is_usable = can_supply(as_held(form), each, options.convert_floats);
    offered[each.name] = is_usable ? tensor_form::of(each) : form;
    if (!is_usable) continue;
    stored_names[each.name] = there;
    // A small value's block is the copy from the last commit.
    const auto small = whole.small_values.find(each.name);
    if (small != whole.small_values.end()) each.data = static_cast<std::byte*>(small->second.live);
    targets.push_back(std::move(each));
  }

  mismatch found{wanted, offered};
  for (const auto& [name, form] : unused) found.extra.push_back(name);
  load_report report;
  if (options.allow_missing) report.missing.swap(found.missing);
  if (options.allow_extra) report.extra.swap(found.extra);
  if (options.allow_misshapen) report.misshapen.swap(found.misshapen);
  found.refuse(stored.path());
  converter conversions;
  const auto sources = [&, find = stored.sources()](const std::string& name, const piece& part,
                                                    std::vector<source>& pieces) {
    find(stored_names.at(name), part, pieces);
    for (auto& each : pieces) each = conversions.as(part.type, each);
  };
  complete_plan(targets, sources, stored.path())
      .execute(&device, options.convert_floats ? read_ahead::off : read_ahead::on);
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

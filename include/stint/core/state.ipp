#include <algorithm>

#include <stint/core/detail/regions.hpp>
#include <stint/core/state.hpp>

namespace stint {

state::state() = default;
state::~state() = default;

void state::add(const std::string& name, view data, layout where) {
  if (where.shape.empty()) where.shape = {static_cast<std::int64_t>(data.count())};
  const auto regions = detail::regions_of(name, where, data.count());
  reserve_name(name);
  auto* next = data.data();
  for (const auto& region : regions) {
    const detail::piece part{name, data.type(), where.shape, region};
    contents_.blocks.push_back({part, next, false, false, where.split_over});
    next += part.bytes();
  }
}

void state::add_small_bytes(const std::string& name, std::span<std::byte> value,
                            std::optional<dtype> type) {
  reserve_name(name);
  auto& stored = contents_.small_values[name] = {value.data(), {value.begin(), value.end()}};
  const dims shape = type ? dims{} : dims{std::ssize(value)};
  const detail::piece part{name, type.value_or(dtype::u8), shape, detail::whole_box(shape)};
  contents_.blocks.push_back({part, stored.committed.data(), true});
}

void state::remove(const std::string& name) {
  std::erase_if(contents_.blocks, [&](const auto& each) { return each.name == name; });
  contents_.small_values.erase(name);
  contents_.vectors.erase(name);
  contents_.revision += contents_.names.erase(name);
}

void state::reserve_name(const std::string& name) {
  const auto printable = [](char c) { return c >= ' ' && c <= '~'; };
  if (name.empty() || name == "__metadata__" || !std::ranges::all_of(name, printable)) {
    throw config_error{"'" + name + "' cannot name a tensor: use printable ASCII"};
  }
  if (!contents_.names.insert(name).second) {
    throw config_error{"the state already has '" + name + "'; remove it first"};
  }
  ++contents_.revision;
}

}  // namespace stint

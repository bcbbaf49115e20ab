#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <stint/checkpoint/detail/load/chunk_reader.hpp>
#include <stint/core/detail/block.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

/// Each tensor's sources, the most preferred first.
using source_index = std::multimap<std::string, source>;

/// Works out which source supplies each part of the wanted blocks, and then copies. Healing from
/// peers, resharding, loading a checkpoint and exporting one all use this plan.
class restore_plan {
 public:
  /// Writes nothing. Throws `config_error` if a source, described by `origin`, has another dtype
  /// or shape than the tensor that is wanted.
  restore_plan(const std::vector<const block*>& wanted, const source_index& sources,
               const std::string& origin) {
    for (const auto* target : wanted) cover(*target, sources, origin);
  }

  /// The tensors that the sources do not cover.
  const std::vector<std::string>& gaps() const { return gaps_; }

  /// Takes out the transfers that could go from device to device as one message.
  std::vector<direct_run> take_direct_runs(copier& device) {
    std::vector<direct_run> runs;
    std::erase_if(transfers_, [&](const transfer& each) {
      const auto* from = each.from;
      if (from->donor < 0 || each.to->on_host || !device.holds(each.to->data)) return false;
      if (!is_one_run(each.part, from->part->region, each.to->region)) return false;
      each.for_each_run([&](std::size_t offset, std::span<std::byte> to) {
        runs.push_back({from->donor, from->index, offset, to});
      });
      return true;
    });
    return runs;
  }

  /// `device` may be null if all targets are on the host.
  void execute(copier* device, read_ahead mode = read_ahead::off) const {
    if (transfers_.empty()) return;
    chunk_reader reader{device, chunks_in_order(device == nullptr || device->is_host()), mode};
    try {
      for (const auto& each : transfers_) {
        each.for_each_run([&](std::size_t offset, std::span<std::byte> to) {
          reader.copy(*each.from, offset, to, each.to->on_host);
        });
      }
    } catch (...) {
      reader.synchronize();
      throw;
    }
    reader.synchronize();
  }

 private:
  struct transfer {
    const source* from;
    const block* to;
    box part;

    /// Calls `visit` with each run's offset in the source, and its place in the target.
    void for_each_run(const std::function<void(std::size_t, std::span<std::byte>)>& visit) const {
      const auto bytes = [unit = size_of(to->type)](std::int64_t elements) {
        return static_cast<std::size_t>(elements) * unit;
      };
      detail::for_each_run(part, from->part->region, to->region,
                           [&](std::int64_t there, std::int64_t here, std::int64_t count) {
                             visit(bytes(there), {to->data + bytes(here), bytes(count)});
                           });
    }
  };

  std::vector<planned_chunk> chunks_in_order(bool is_all_on_host) const {
    std::vector<planned_chunk> order;
    for (const auto& each : transfers_) {
      each.for_each_run([&](std::size_t offset, std::span<std::byte> to) {
        for (auto number = offset / chunk_bytes; number < chunks_in(offset + to.size()); ++number) {
          const chunk_id chunk{each.from, number};
          if (!order.empty() && order.back() == chunk) continue;
          const auto start = number * chunk_bytes;
          const auto end = start + size_of_chunk(number, each.from->part->bytes());
          const bool is_inside = start >= offset && end <= offset + to.size();
          order.push_back({chunk, is_all_on_host && is_inside ? &to[start - offset] : nullptr});
        }
      });
    }
    return order;
  }

  void cover(const block& target, const source_index& sources, const std::string& origin) {
    std::vector<box> missing;
    if (target.bytes() > 0) missing.push_back(target.region);
    const auto [first, last] = sources.equal_range(target.name);
    for (auto each = first; each != last; ++each) {
      const auto& offered = each->second;
      require_same_tensor(target, *offered.part, origin);
      std::vector<box> rest;
      for (const auto& hole : missing) {
        const auto common = intersect(hole, offered.part->region);
        if (!common) {
          rest.push_back(hole);
          continue;
        }
        if (offered.read_chunk) transfers_.push_back({&offered, &target, *common});
        subtract(hole, *common, rest);
      }
      missing = std::move(rest);
      if (missing.empty()) break;
    }
    if (!missing.empty() && (gaps_.empty() || gaps_.back() != target.name)) {
      gaps_.push_back(target.name);
    }
  }

  static void require_same_tensor(const piece& here, const piece& there,
                                  const std::string& origin) {
    if (here.type == there.type && here.shape == there.shape) return;
    const auto text = [](const piece& part) {
      return std::string{name_of(part.type)} + " " + to_text(part.shape);
    };
    throw config_error{"tensor '" + here.name + "' is " + text(here) + " here but " + text(there) +
                       " in " + origin};
  }

  std::vector<transfer> transfers_;
  std::vector<std::string> gaps_;
};

/// Joins the first few items for a message, and counts the rest.
inline std::string list_some(const std::vector<std::string>& items, std::size_t shown,
                             const char* quote = "") {
  std::string text;
  for (std::size_t i = 0; i < std::min(shown, items.size()); ++i) {
    text.append(i > 0 ? ", " : "").append(quote).append(items[i]).append(quote);
  }
  if (items.size() > shown) text += " and " + std::to_string(items.size() - shown) + " more";
  return text;
}

inline std::string name_some(const std::vector<std::string>& names, std::size_t shown = 4) {
  return list_some(names, shown, "'");
}

inline std::vector<const block*> addresses_of(const std::vector<block>& blocks) {
  std::vector<const block*> addresses;
  addresses.reserve(blocks.size());
  for (const auto& each : blocks) addresses.push_back(&each);
  return addresses;
}

/// A plan that fills all the `targets`. Throws `damage_error` if the sources leave a gap.
inline restore_plan complete_plan(const std::vector<block>& targets, const source_index& sources,
                                  const std::string& origin) {
  restore_plan plan{addresses_of(targets), sources, origin};
  if (plan.gaps().empty()) return plan;
  throw damage_error{origin + " lacks part of " + name_some(plan.gaps())};
}

}  // namespace stint::detail

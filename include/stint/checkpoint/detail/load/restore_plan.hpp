#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <stint/checkpoint/detail/load/chunk_reader.hpp>
#include <stint/checkpoint/detail/load/mismatch.hpp>
#include <stint/core/detail/block_list.hpp>
#include <stint/core/error.hpp>

namespace stint::detail {

/// Bytes that are contiguous both in another rank's device memory and in this rank's, so that
/// recovery can move them as one message of the communicator.
struct direct_run {
  source from;
  std::size_t offset = 0;  ///< In that piece.
  std::span<std::byte> to{};
};

/// Works out which source supplies each part of the wanted blocks, and then copies. Healing from
/// peers, resharding, loading a checkpoint and exporting one all use this plan.
class restore_plan {
 public:
  /// Writes nothing. Throws `config_error` if a source, described by `origin`, has another dtype
  /// or shape than the tensor that is wanted.
  restore_plan(std::span<const block* const> wanted, const source_finder& find,
               const std::string& origin) {
    transfers_.reserve(wanted.size());
    std::vector<source> sources;
    for (const auto* target : wanted) {
      sources.clear();
      find(target->name, *target, sources);
      for (const auto& each : sources) require_same_tensor(*target, *each.set->group, origin);
      if (!cover(*target, sources) && (gaps_.empty() || gaps_.back() != target->name))
        gaps_.push_back(target->name);
    }
    // In the order in which a holder keeps its pieces, so that neighbours are read together.
    const auto place = [](const transfer& each) {
      const auto& set = *each.from.set;
      return std::tuple{set.holder, reinterpret_cast<std::uintptr_t>(set.reader),
                        storage_order(set.group->type, set.id), each.from.position,
                        each.part != nullptr ? index_in(set.region, each.part->offsets) : 0};
    };
    if (!std::ranges::is_sorted(transfers_, {}, place)) std::ranges::sort(transfers_, {}, place);
  }

  restore_plan(restore_plan&&) = default;
  restore_plan& operator=(restore_plan&&) = default;
  ~restore_plan() = default;

  /// The tensors that the sources do not cover.
  const std::vector<std::string>& gaps() const { return gaps_; }

  /// Those that the plan reads from, in rising order.
  std::vector<int> holders() const {
    std::vector<int> all;
    for (const auto& each : transfers_) {
      if (all.empty() || all.back() != each.from.set->holder) all.push_back(each.from.set->holder);
    }
    return all;
  }

  /// Takes out the transfers that could go from device to device as one message.
  std::vector<direct_run> take_direct_runs(copier& device) {
    std::vector<direct_run> runs;
    std::erase_if(transfers_, [&](const transfer& each) {
      const auto& from = *each.from.set;
      if (!from.reader->is_peer() || each.to->on_host || !device.holds(each.to->data)) return false;
      if (each.part != nullptr && !is_one_run(*each.part, from.region, each.to->region))
        return false;
      each.for_each_run([&](std::size_t offset, std::span<std::byte> to) {
        runs.push_back({each.from, offset, to});
      });
      return true;
    });
    return runs;
  }

  /// `device` may be null if all targets are on the host.
  void execute(copier* device, read_ahead mode = read_ahead::on) const {
    if (transfers_.empty()) return;
    chunk_reader reader{device, schedule(device == nullptr || device->is_host()), mode};
    try {
      for (const auto& each : transfers_) {
        each.for_each_run([&](std::size_t offset, std::span<std::byte> to) {
          reader.copy(each.from, offset, to, each.to->on_host);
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
    source from;
    const block* to;
    const box* part;  ///< Null if the source and the target are the same box.

    /// Calls `visit` with each run's offset in the source, and its place in the target.
    template <class Visit>
    void for_each_run(Visit visit) const {
      if (part == nullptr) return visit(0, std::span{to->data, from.set->piece_bytes});
      const auto bytes = [unit = size_of(to->type)](std::int64_t elements) {
        return static_cast<std::size_t>(elements) * unit;
      };
      detail::for_each_run(*part, from.set->region, to->region,
                           [&](std::int64_t there, std::int64_t here, std::int64_t count) {
                             visit(bytes(there), std::span{to->data + bytes(here), bytes(count)});
                           });
    }
  };

  read_schedule schedule(bool is_all_on_host) const {
    read_schedule order;
    order.chunks.reserve(transfers_.size());
    for (const auto& each : transfers_) {
      each.for_each_run([&](std::size_t offset, std::span<std::byte> to) {
        for (auto number = offset / chunk_bytes; number < chunks_in(offset + to.size()); ++number) {
          const chunk_id chunk{each.from, number};
          const auto start = number * chunk_bytes;
          const bool is_inside = start >= offset && start + chunk.bytes() <= offset + to.size();
          order.add(chunk, is_all_on_host && is_inside ? &to[start - offset] : nullptr);
        }
      });
    }
    return order;
  }

  /// Whether the sources leave nothing out.
  bool cover(const block& target, const std::vector<source>& sources) {
    if (target.bytes() == 0) return true;
    if (!sources.empty() && sources[0].set->region == target.region) {
      if (sources[0].set->reader != nullptr) transfers_.push_back({sources[0], &target, nullptr});
      return true;
    }
    std::vector<box> missing{target.region};
    for (const auto& offered : sources) {
      std::vector<box> rest;
      for (auto& hole : missing) {
        if (const auto common = intersect(hole, offered.set->region)) {
          add(offered, target, *common);
          subtract(std::move(hole), *common, rest);
        } else {
          rest.push_back(std::move(hole));
        }
      }
      missing = std::move(rest);
      if (missing.empty()) return true;
    }
    return false;
  }

  void add(const source& from, const block& to, const box& part) {
    if (from.set->reader == nullptr) return;
    const auto* whole = &from.set->region;
    transfers_.push_back({from, &to, part == *whole ? whole : &parts_.emplace_back(part)});
  }

  static void require_same_tensor(const piece& here, const tensor_group& there,
                                  const std::string& origin) {
    if (here.type == there.type && here.shape == there.shape) return;
    throw config_error{"tensor '" + here.name + "' is " + tensor_form::of(here).text() +
                       " here but " + tensor_form::of(there).text() + " in " + origin};
  }

  std::vector<transfer> transfers_;
  std::list<box> parts_;  ///< Of the transfers that take less than a whole piece.
  std::vector<std::string> gaps_;
};

/// A plan that fills all the `targets`. Throws `damage_error` if the sources leave a gap.
inline restore_plan complete_plan(const std::vector<block>& targets, const source_finder& sources,
                                  const std::string& origin) {
  restore_plan plan{addresses_of(targets), sources, origin};
  if (plan.gaps().empty()) return plan;
  throw damage_error{origin + " lacks part of " + name_some(plan.gaps())};
}

}  // namespace stint::detail

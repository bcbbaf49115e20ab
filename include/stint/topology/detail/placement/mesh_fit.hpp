#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/topology/detail/placement/located_hosts.hpp>

namespace stint::detail {

inline int whole_runs(const std::vector<int>& domain_sizes, std::int64_t run) {
  if (run < 1) {
    throw config_error{"cannot confine runs of " + std::to_string(run) + " ranks; 1 confines none"};
  }
  std::int64_t ranks = 0;
  for (const int each : domain_sizes) ranks += each / run * run;
  return static_cast<int>(ranks);
}

inline std::vector<std::vector<axis>> meshes_of(const topology::request& wanted) {
  std::vector<std::vector<axis>> meshes{wanted.axes};
  meshes.insert(meshes.end(), wanted.overlays.begin(), wanted.overlays.end());
  return meshes;
}

/// The rings of one axis: its groups, each in the order of its ranks.
struct ring_set {
  std::string name;
  int size;
  int stride;

  int span() const { return size * stride; }
  int next(int rank) const {
    return rank + (rank / stride % size + 1 < size ? 1 : 1 - size) * stride;
  }
};

/// The rings of each axis of a mesh of `size` ranks, outermost first.
inline std::vector<ring_set> rings_of(const std::vector<axis>& axes, int size) {
  std::vector<ring_set> all;
  for (int stride = size; const auto& each : axes) {
    const int count = each.size == axis::elastic ? size / fixed_size(axes) : each.size;
    all.push_back({each.name, count, stride /= count});
  }
  return all;
}

/// The ranks that a group spans, for each axis inside the elastic one, innermost first. In a mesh
/// without an elastic axis, the outermost takes its part.
inline std::vector<int> inner_spans(const std::vector<axis>& axes) {
  std::vector<int> spans;
  for (int at = count_of(axes) - 1; at > 0 && axes[at].size != axis::elastic; --at) {
    spans.push_back(axes[at].size * (spans.empty() ? 1 : spans.back()));
  }
  return spans;
}

/// The number of which every world size that fills all the meshes is a multiple.
inline std::int64_t size_step_of(const std::vector<std::vector<axis>>& meshes) {
  std::int64_t step = 1;
  for (const auto& axes : meshes) {
    double product = 1;
    for (const auto& each : axes) product *= std::max(each.size, 1);
    if (product * static_cast<double>(step) > 1e18 || product > std::numeric_limits<int>::max()) {
      throw config_error{"the fixed axes take more ranks than a job can have; make them smaller"};
    }
    step = std::lcm(step, fixed_size(axes));
  }
  return step;
}

/// Validates a request, and finds how many ranks fit the NVLink domains, by their sizes alone.
class mesh_fit {
 public:
  mesh_fit(const std::vector<topology::slot>& slots, const topology::request& wanted)
      : meshes_{meshes_of(wanted)},
        domains_{domain_sizes(slots)},
        slots_{count_of(slots)},
        spares_{wanted.spares},
        ranks_{wanted.ranks} {
    if (ranks_ < 0 || spares_ < 0) {
      throw config_error{"cannot place " + std::to_string(ranks_) + " ranks and " +
                         std::to_string(spares_) + " spares; neither may be negative"};
    }
    size_step_ = size_step_of(meshes_);
    for (const auto& axes : meshes_) {
      const bool stretches = std::ranges::count(axes, axis::elastic, &axis::size) > 0;
      if (!stretches && ranks_ == 0) ranks_ = fixed_size(axes);
    }
    // A mesh knows what else can be wrong with its axes.
    if (const auto size = ranks_ > 0 ? ranks_ : size_step_;
        size <= std::numeric_limits<int>::max()) {
      mesh{0, static_cast<int>(size), wanted.axes, wanted.overlays};
    }
  }

  /// The largest world that fits. Throws `config_error` if there is none.
  int world_size(std::int64_t confined) const {
    const int size = fitting_size(confined);
    if (size == 0) throw config_error{refusal(confined)};
    return size;
  }

  int default_confinement() const {
    std::int64_t confined = 1;
    for (const auto& axes : meshes_) {
      if (const auto spans = inner_spans(axes); !spans.empty())
        confined = std::lcm(confined, spans[0]);
    }
    const int least = world_size(confined) * 7 / 8;
    for (const auto& axes : meshes_) {
      for (const int span : inner_spans(axes)) {
        const int size = fitting_size(std::lcm(confined, span));
        if (size > 0 && size >= least) confined = std::lcm(confined, span);
      }
    }
    return static_cast<int>(confined);
  }

 private:
  int fitting_size(std::int64_t confined) const {
    const int room = std::min(whole_runs(domains_, confined), slots_ - spares_);
    if (room < size_step_) return 0;
    if (ranks_ > 0) return ranks_ <= room && ranks_ % confined == 0 ? ranks_ : 0;
    const auto step = std::lcm(size_step_, confined);
    return static_cast<int>(room / step * step);
  }

  std::string refusal(std::int64_t confined) const {
    using std::to_string;
    const auto least =
        ranks_ > 0 ? ranks_ : std::lcm(size_step_, size_step_ > slots_ ? 1 : confined);
    std::string text = ranks_ > 0 ? "the mesh needs " : "the mesh needs at least ";
    text += to_string(least) + " ranks";
    if (spares_ > 0) text += " beside " + to_string(spares_) + " spares";
    if (confined > 1) text += ", each run of " + to_string(confined) + " in one NVLink domain";
    if (least % confined != 0 && ranks_ > 0) return text + "; ask for a whole number of runs";
    text += ", but there are " + to_string(slots_) + " slots";
    if (confined == 1 || whole_runs(domains_, confined) >= least) {
      return text + "; add hosts or ask for fewer";
    }
    return text + " and only " + to_string(whole_runs(domains_, confined)) +
           " of them in whole runs (domains: " + describe_domains() +
           "); add hosts, make the inner axes smaller, or confine fewer of them";
  }

  std::string describe_domains() const {
    std::vector<int> by_size(slots_ + 1);
    for (const int each : domains_) ++by_size[each];
    std::string text;
    for (int size = slots_; size > 0; --size) {
      if (by_size[size] == 0) continue;
      if (!text.empty()) text += ", ";
      text += std::to_string(by_size[size]) + " of " + std::to_string(size) + " slots";
    }
    return text.empty() ? "none" : text;
  }

  std::vector<std::vector<axis>> meshes_;
  std::vector<int> domains_;
  int slots_;
  int spares_;
  int ranks_;                   ///< 0 for as many as fit.
  std::int64_t size_step_ = 1;  ///< Every world size is a multiple of it.
};

}  // namespace stint::detail

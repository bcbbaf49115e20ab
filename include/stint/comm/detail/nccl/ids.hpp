#pragma once

#include <nccl.h>

#include <functional>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <stint/core/detail/random.hpp>
#include <stint/core/mesh.hpp>

namespace stint::detail {

/// nvcc 13.0 crashes on a vector of NCCL's own struct, which has no name.
struct nccl_id : ncclUniqueId {};
static_assert(sizeof(nccl_id) == sizeof(ncclUniqueId));

/// Distributes the unique ids of several NCCL communicators in one exchange, for `nccl_connector`.
/// An id is the address of a bootstrap root, which serves a share of a communicator's ranks. The
/// first rank of each share makes the id.
class nccl_ids {
 public:
  /// All ranks add their communicators in one order. Those that give the same `color` share one.
  void add(int color, position place, int roots, const std::function<void(ncclUniqueId*)>& make) {
    const auto name = std::to_string(wanted_.size()) + "/" + std::to_string(color);
    wanted_.emplace_back(name, roots);
    for (int root = 0; root < roots; ++root) {
      if (position{root, roots}.share_of(place.count).begin != place.index) continue;
      nccl_id id{};
      make(&id);
      auto digits = to_hex(std::as_bytes(std::span{&id, 1}));
      digits.resize(digits.find_last_not_of('0') + 1);  // Most of an id is padding.
      for (const auto& word : {name, std::to_string(root), digits}) offer_.append(word) += ' ';
    }
  }

  /// This rank's text for the exchange.
  const std::string& offer() const { return offer_; }

  /// Each communicator's ids, from all ranks' offers.
  std::vector<std::vector<nccl_id>> found_in(const std::vector<std::string>& offers) const {
    std::map<std::string, std::map<int, std::string>> offered;
    for (const auto& text : offers) {
      std::istringstream words{text};
      std::string name;
      for (int root = 0; words >> name >> root;) words >> offered[name][root];
    }
    std::vector<std::vector<nccl_id>> all;
    for (const auto& [name, roots] : wanted_) {
      if (std::ssize(offered[name]) != roots) throw regroup{"the ranks differ in ranks_per_root"};
      auto& ids = all.emplace_back();
      for (auto& [root, digits] : offered[name]) {
        digits.resize(2 * sizeof(nccl_id), '0');
        from_hex(digits, std::as_writable_bytes(std::span{&ids.emplace_back(), 1}));
      }
    }
    return all;
  }

 private:
  std::vector<std::pair<std::string, int>> wanted_;  ///< Each communicator's name and roots.
  std::string offer_;
};

}  // namespace stint::detail

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include <stint/checkpoint/detail/save/completion.hpp>
#include <stint/checkpoint/detail/save/saver.hpp>
#include <stint/elastic/detail/builtin_component.hpp>

namespace stint::detail {

/// Merges the receipts of a save along the control tree, so that completing a checkpoint takes no
/// request to the store but the manifest's.
///
/// A writer leaves its receipt at its own node. If that was the last that the node expected, the
/// writer takes the node's merged receipt to the parent, and so on. Whoever leaves the root with it
/// has all. This goes over the RPC channel, so it waits for no step and no writer waits for
/// another. Once the generation has ended the tree may have gaps, and the writers fall back on the
/// store.
class receipt_tree final : public receipt_route {
 public:
  receipt_tree(rpc_channel& rpc, seconds timeout) : rpc_{&rpc}, timeout_{timeout} {}

  /// The tree can be used until the registration's end, which must come before the channel's.
  [[nodiscard]] registration serve() {
    auto service = std::make_shared<registration>(rpc_->serve(
        rpc_service::receipts,
        [this](std::string_view request) { return pack(deposit(unpack<receipt>(request))); }));
    return registration{[this, service] {
      closing_.request_stop();
      const std::scoped_lock lock{submit_mutex_};
    }};
  }

  /// Takes this process's node in a generation's tree, for as long as that generation exists.
  void enter(generation_state& gen) {
    set_node({gen.number(), gen.link.get(), gen.view.parent_rpc, gen.view.children.size() + 1});
    gen.until_destroyed.push_back(std::make_shared<registration>([this, number = gen.number()] {
      const std::scoped_lock lock{mutex_};
      if (node_.generation == number) node_ = {};
    }));
  }

  /// On the coordinator: whether a writer has taken all receipts of that save from the root.
  bool has_merged(version at) {
    const std::scoped_lock lock{mutex_};
    return node_.last_merged == at;
  }

  outcome submit(receipt& mine) override try {
    const std::scoped_lock lock{submit_mutex_};
    const auto generation = mine.part.at.generation;
    if (closing_.stop_requested() || !is_live(generation)) return outcome::unknown;
    auto last = deposit(std::move(mine));
    while (last.result == outcome::has_all && last.parent.id != 0) {
      last = unpack<reply>(rpc_->ask(last.parent, rpc_service::receipts, pack(last.merged),
                                     timeout_, closing_.get_token()));
    }
    mine = std::move(last.merged);
    return last.result == outcome::has_all || is_live(generation) ? last.result : outcome::unknown;
  } catch (const regroup&) {
    return outcome::unknown;
  }

 private:
  struct open_save {
    receipt merged;
    std::size_t deposits = 0;
  };

  struct node {
    std::int64_t generation = 0;
    member_link* link = nullptr;
    endpoint parent{};
    std::size_t expected = 0;  ///< Receipts for each save: the children's, and its own.
    std::map<version, open_save> saves{};
    version last_merged{};
  };

  /// `has_all` is of the node's subtree.
  struct reply {
    outcome result = outcome::unknown;
    receipt merged{};
    endpoint parent{};

    template <class Io>
    friend void fields(Io io, reply& answer) {
      io("result", answer.result);
      io("merged", answer.merged);
      io("parent", answer.parent);
    }
  };

  void set_node(node next) {
    const std::scoped_lock lock{mutex_};
    node_ = std::move(next);
  }

  bool is_live(std::int64_t generation) {
    const std::scoped_lock lock{mutex_};
    return node_.link != nullptr && node_.generation == generation && !node_.link->end();
  }

  reply deposit(receipt part) {
    const std::scoped_lock lock{mutex_};
    const auto at = part.part.at;
    if (at.generation != node_.generation) return {};
    auto& saves = node_.saves;
    auto& save = saves[at];
    if (save.deposits++ == 0) {
      save.merged = std::move(part);
    } else {
      save.merged.merge(std::move(part));
    }
    if (save.deposits == node_.expected) {
      node_.last_merged = at;
      return {outcome::has_all, std::move(saves.extract(at).mapped().merged), node_.parent};
    }
    if (saves.size() > 2) saves.erase(saves.begin());  // It has failed on some rank.
    return {outcome::passed_on};
  }

  rpc_channel* rpc_;
  seconds timeout_;
  std::stop_source closing_;
  std::mutex submit_mutex_;
  std::mutex mutex_;
  node node_;
};

}  // namespace stint::detail

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "rank_meter.hpp"

namespace scale {

/// A store's objects in memory, for one thread at a time. Equal pages are kept once: a shard with a
/// tiny payload is mostly header, and that is the same in each checkpoint.
class object_table {
 public:
  struct object {
    std::vector<std::shared_ptr<const std::string>> pages;
    std::size_t size = 0;
    moment written;

    std::size_t read(std::size_t offset, std::span<std::byte> into) const {
      std::size_t done = 0;
      while (done < into.size() && offset + done < size) {
        const auto at = offset + done;
        done += pages[at / page_bytes]->copy(reinterpret_cast<char*>(&into[done]),
                                             into.size() - done, at % page_bytes);
      }
      return done;
    }
  };

  const object* find(const std::string& key) const {
    const auto found = objects_.find(key);
    return found == objects_.end() ? nullptr : &found->second;
  }

  void put(const std::string& key, std::span<const std::byte> bytes, moment written) {
    const std::string_view text{reinterpret_cast<const char*>(bytes.data()), bytes.size()};
    object made{{}, text.size(), written};
    for (std::size_t at = 0; at < text.size(); at += page_bytes)
      made.pages.push_back(page_with(text.substr(at, page_bytes)));
    objects_[key] = std::move(made);
  }

  /// The names directly below a key, each with the time of its writing unless it is a folder.
  std::map<std::string, moment> list(const std::string& key) const {
    const auto prefix = prefix_below(key);
    std::map<std::string, moment> names;
    auto next = objects_.lower_bound(prefix);
    while (next != objects_.end() && next->first.starts_with(prefix)) {
      const auto end = next->first.find('/', prefix.size());
      const auto name = next->first.substr(prefix.size(), end - prefix.size());
      if (end == std::string::npos) {
        names[name] = next++->second.written;
      } else {
        names.try_emplace(name);
        next = objects_.lower_bound(prefix + name + char{'/' + 1});
      }
    }
    std::erase_if(names, [](const auto& each) { return each.first.starts_with('.'); });
    return names;
  }

  /// Removes a key and all below it, and gives the number of those below.
  std::size_t remove(const std::string& key) {
    const auto prefix = prefix_below(key);
    objects_.erase(key);
    std::size_t count = 0;
    auto next = objects_.lower_bound(prefix);
    for (; next != objects_.end() && next->first.starts_with(prefix); ++count)
      next = objects_.erase(next);
    return count;
  }

 private:
  static constexpr std::size_t page_bytes = 16 << 10;

  static std::string prefix_below(const std::string& key) { return key.empty() ? key : key + "/"; }

  std::shared_ptr<const std::string> page_with(std::string_view text) {
    auto& known = pages_[std::hash<std::string_view>{}(text)];
    auto page = known.lock();
    if (!page || *page != text) known = page = std::make_shared<const std::string>(text);
    return page;
  }

  std::map<std::string, object> objects_;
  std::unordered_map<std::size_t, std::weak_ptr<const std::string>> pages_;  ///< By their hash.
};

}  // namespace scale

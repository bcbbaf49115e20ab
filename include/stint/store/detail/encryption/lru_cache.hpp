#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

namespace stint::detail {

/// Keeps the most recently used values by name, such as keys and headers. Any thread may call.
template <class Value>
class lru_cache {
 public:
  using pointer = std::shared_ptr<const Value>;

  explicit lru_cache(std::size_t capacity) : capacity_{capacity} {}

  pointer find(const std::string& name) {
    const std::scoped_lock lock{mutex_};
    const auto found = entries_.find(name);
    if (found == entries_.end()) return nullptr;
    found->second.used = ++uses_;
    return found->second.value;
  }

  pointer keep(const std::string& name, Value value) {
    auto kept = std::make_shared<const Value>(std::move(value));
    const std::scoped_lock lock{mutex_};
    entries_[name] = {kept, ++uses_};
    if (entries_.size() > capacity_) {
      entries_.erase(std::ranges::min_element(entries_, {},
                                              [](const auto& each) { return each.second.used; }));
    }
    return kept;
  }

  void forget(const std::string& name) {
    const std::scoped_lock lock{mutex_};
    entries_.erase(name);
  }

 private:
  struct entry {
    pointer value;
    std::uint64_t used = 0;
  };

  std::size_t capacity_;
  std::mutex mutex_;
  std::map<std::string, entry> entries_;
  std::uint64_t uses_ = 0;
};

}  // namespace stint::detail

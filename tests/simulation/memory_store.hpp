#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <stint/core/error.hpp>
#include <stint/store/store.hpp>

namespace simulation {

enum class store_fault : std::uint8_t { none, fails, loses_reply, reports_a_retry };

/// The simulated store. Before each operation, `next_fault` may inject a fault or let another
/// process use the store.
struct memory_store {
  using key_type = const std::string&;
  using bytes_type = std::span<const std::byte>;

  std::shared_ptr<std::map<std::string, std::string>> objects =
      std::make_shared<std::map<std::string, std::string>>();
  std::function<store_fault(bool creates)> next_fault = [](bool /*creates*/) {
    return store_fault::none;
  };

  bool create(key_type key, bytes_type bytes, stint::readers /*who*/) const {
    const auto injected = begin(true);
    const bool won = objects->emplace(key, text_of(bytes)).second;
    if (injected == store_fault::loses_reply) throw stint::storage_error{"the reply was lost"};
    return won && injected != store_fault::reports_a_retry;
  }

  void replace(key_type key, bytes_type bytes) const {
    begin();
    (*objects)[key] = text_of(bytes);
  }

  void append(key_type key, bytes_type bytes) const {
    begin();
    (*objects)[key] += text_of(bytes);
  }

  std::optional<std::size_t> read(key_type key, std::uint64_t offset,
                                  std::span<std::byte> into) const {
    begin();
    const auto found = objects->find(key);
    if (found == objects->end()) return std::nullopt;
    return found->second.copy(reinterpret_cast<char*>(into.data()), into.size(), offset);
  }

  std::optional<std::uint64_t> size(key_type key) const {
    begin();
    const auto found = objects->find(key);
    return found == objects->end() ? std::nullopt : std::optional{found->second.size()};
  }

  std::vector<std::string> list(key_type folder) const {
    begin();
    std::vector<std::string> names;
    const auto prefix = folder + "/";
    for (auto each = objects->lower_bound(prefix);
         each != objects->end() && each->first.starts_with(prefix); ++each) {
      const auto end = each->first.find('/', prefix.size());
      auto name = each->first.substr(prefix.size(), end - prefix.size());
      if (names.empty() || names.back() != name) names.push_back(std::move(name));
    }
    return names;
  }

  void remove(key_type key) const {
    begin();
    std::erase_if(*objects, [&](const auto& each) { return each.first.starts_with(key); });
  }

  static std::string locate(key_type key) { return key; }

 private:
  static std::string text_of(bytes_type bytes) {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  store_fault begin(bool creates = false) const {
    const auto injected = next_fault(creates);
    if (injected == store_fault::fails) throw stint::storage_error{"the store failed"};
    return injected;
  }
};

}  // namespace simulation

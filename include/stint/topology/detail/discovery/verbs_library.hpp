#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <string>

#include <stint/topology/detail/discovery/shared_library.hpp>

namespace stint::detail {

/// The functions of libibverbs that stint uses, loaded at run time.
struct verbs_library {
  shared_library file{"libibverbs.so.1"};
  decltype(&ibv_get_device_list) list = file.find("ibv_get_device_list");
  decltype(&ibv_free_device_list) free_list = file.find("ibv_free_device_list");
  decltype(&ibv_open_device) open = file.find("ibv_open_device");
  decltype(&ibv_close_device) close = file.find("ibv_close_device");
  decltype(&ibv_query_device) query_device = file.find("ibv_query_device");
  decltype(&ibv_query_gid) query_gid = file.find("ibv_query_gid");
  int (*query_port)(ibv_context*, std::uint8_t, ibv_port_attr*) = file.find("ibv_query_port");

  bool is_complete() const {
    return list != nullptr && free_list != nullptr && open != nullptr && close != nullptr &&
           query_device != nullptr && query_port != nullptr && query_gid != nullptr;
  }

  /// The host's adapters, with null after the last. Null if they cannot be listed.
  auto devices() const {
    return std::unique_ptr<ibv_device*, decltype(free_list)>{
        is_complete() ? list(nullptr) : nullptr, free_list};
  }

  /// Null if it cannot be opened.
  std::shared_ptr<ibv_context> open_named(const std::string& name) const {
    const auto all = devices();
    for (auto** each = all.get(); all && *each != nullptr; ++each) {
      if (auto* context = (*each)->name == name ? open(*each) : nullptr) return {context, close};
    }
    return nullptr;
  }
};

}  // namespace stint::detail

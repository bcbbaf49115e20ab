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

  /// Null if it cannot be opened.
  std::shared_ptr<ibv_context> open_named(const std::string& name) const {
    auto** devices = is_complete() ? list(nullptr) : nullptr;
    if (devices == nullptr) return nullptr;
    ibv_context* context = nullptr;
    for (auto** each = devices; *each != nullptr; ++each) {
      if ((*each)->name == name) context = open(*each);
    }
    free_list(devices);
    return context != nullptr ? std::shared_ptr<ibv_context>{context, close} : nullptr;
  }
};

}  // namespace stint::detail

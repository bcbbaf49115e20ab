#pragma once

#include <fmt/core.h>
#include <poll.h>

#include <memory>
#include <string>
#include <vector>

#include <stint/health/finding.hpp>
#include <stint/topology/detail/discovery/verbs_library.hpp>

namespace stint::detail {

/// Reports an RDMA adapter's asynchronous events to the monitor. They also show faults that are
/// over before the next poll of the port.
class rdma_events {
 public:
  explicit rdma_events(const std::string& device) : context_{verbs_.open_named(device)} {}

  std::vector<finding> poll() const {
    std::vector<finding> found;
    if (!context_ || next_ == nullptr || acknowledge_ == nullptr) return found;
    pollfd pending{context_->async_fd, POLLIN, 0};
    for (ibv_async_event raised{};
         ::poll(&pending, 1, 0) > 0 && next_(context_.get(), &raised) == 0;) {
      acknowledge_(&raised);
      const auto report = [&](const char* what, remedy advice) {
        found.push_back({"rdma_event", fmt::format("{} {}", context_->device->name, what), advice});
      };
      if (raised.event_type == IBV_EVENT_DEVICE_FATAL) report("has failed", remedy::evict);
      if (raised.event_type == IBV_EVENT_PORT_ERR)
        report("lost the link of a port", remedy::ignore);
      if (raised.event_type == IBV_EVENT_PKEY_CHANGE)
        report("got other partition keys", remedy::ignore);
    }
    return found;
  }

 private:
  verbs_library verbs_;
  decltype(&ibv_get_async_event) next_ = verbs_.file.find("ibv_get_async_event");
  decltype(&ibv_ack_async_event) acknowledge_ = verbs_.file.find("ibv_ack_async_event");
  std::shared_ptr<ibv_context> context_;
};

}  // namespace stint::detail

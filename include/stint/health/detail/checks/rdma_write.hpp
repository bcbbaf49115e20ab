#pragma once

#include <fmt/core.h>

#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include <stint/core/detail/posix.hpp>
#include <stint/health/check_result.hpp>
#include <stint/health/detail/checks/known_product.hpp>
#include <stint/topology/cluster.hpp>
#include <stint/topology/detail/discovery/verbs_library.hpp>

namespace stint::detail {

/// Tests an RDMA port for the `rdma_write` check, by a write over a reliable connection to itself.
class rdma_loopback {
 public:
  static constexpr std::size_t bytes = 1 << 20;

  rdma_loopback(const verbs_library& verbs, ibv_context& context, int port)
      : verbs_{&verbs}, context_{&context}, port_{static_cast<std::uint8_t>(port)} {
    domain_ = own(call<ibv_pd*>("ibv_alloc_pd", &context), "ibv_dealloc_pd");
    region_ = own(call<ibv_mr*>("ibv_reg_mr", domain_.get(), static_cast<void*>(pages_.get()),
                                2 * bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE),
                  "ibv_dereg_mr");
    completions_ =
        own(call<ibv_cq*>("ibv_create_cq", &context, 4, nullptr, nullptr, 0), "ibv_destroy_cq");
    ibv_qp_init_attr shape{};  // NOLINT(bugprone-invalid-enum-default-initialization)
    shape.send_cq = shape.recv_cq = completions_.get();
    shape.cap = {1, 1, 1, 1, 0};
    shape.qp_type = IBV_QPT_RC;
    for (auto* end : {&writer_, &target_}) {
      *end = own(call<ibv_qp*>("ibv_create_qp", domain_.get(), &shape), "ibv_destroy_qp");
    }
    connect(*writer_, *target_);
    connect(*target_, *writer_);
  }

  /// Gives the seconds, and throws unless the bytes arrive unchanged.
  double write() const {
    fill_pattern({pages_.get(), bytes});
    const auto start = reinterpret_cast<std::uintptr_t>(pages_.get());
    ibv_sge source{start, bytes, region_->lkey};
    ibv_send_wr request{};
    request.sg_list = &source;
    request.num_sge = 1;
    request.opcode = IBV_WR_RDMA_WRITE;
    request.send_flags = IBV_SEND_SIGNALED;
    request.wr.rdma = {start + bytes, region_->rkey};
    const double time = best_of(2, [&] {
      ibv_send_wr* refused = nullptr;
      if (ibv_post_send(writer_.get(), &request, &refused) != 0) throw error{"a write was refused"};
      ibv_wc outcome{};
      for (const auto deadline = deadline_after(seconds{60});
           ibv_poll_cq(completions_.get(), 1, &outcome) < 1; std::this_thread::yield()) {
        if (clock::now() > deadline) throw error{"a write did not complete"};
      }
      if (outcome.status == IBV_WC_SUCCESS) return;
      throw error{fmt::format("a write ended with status {}", static_cast<int>(outcome.status))};
    });
    if (std::memcmp(pages_.get(), pages_.get() + bytes, bytes) != 0) {
      throw error{"a write arrived changed"};
    }
    return time;
  }

 private:
  template <class Result, class... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    Result (*const function)(Arguments...) = verbs_->file.find(name);
    if (function == nullptr) throw error{fmt::format("libibverbs lacks {}", name)};
    const auto result = function(arguments...);
    // It has failed if it gives a null pointer, or a status other than 0.
    if (static_cast<bool>(result) == std::is_pointer_v<Result>) return result;
    const auto cause = errno_text();
    throw error{fmt::format("{}: {}", name, cause)};
  }

  template <class T>
  std::shared_ptr<T> own(T* made, const char* destructor) const {
    int (*const destroy)(T*) = verbs_->file.find(destructor);
    return {made, destroy};
  }

  /// Chooses the GID. On Ethernet it is the last, since that of RoCE v2 comes after the others.
  ibv_global_route route_to_self(const ibv_port_attr& port) const {
    ibv_global_route route{};
    route.hop_limit = 1;
    const int entries = port.link_layer == IBV_LINK_LAYER_ETHERNET ? port.gid_tbl_len : 1;
    for (int index = 0; index < std::min(entries, 256); ++index) {
      ibv_gid gid{};
      if (verbs_->query_gid(context_, port_, index, &gid) != 0 || gid.global.interface_id == 0)
        continue;
      route.dgid = gid;
      route.sgid_index = static_cast<std::uint8_t>(index);
    }
    return route;
  }

  void connect(ibv_qp& own_end, const ibv_qp& other) const {
    ibv_port_attr port;
    std::memset(&port, 0, sizeof port);
    verbs_->query_port(context_, port_, &port);
    ibv_qp_attr link;
    std::memset(&link, 0, sizeof link);
    link.port_num = link.ah_attr.port_num = port_;
    link.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    link.path_mtu = port.active_mtu;
    link.dest_qp_num = other.qp_num;
    link.max_rd_atomic = link.max_dest_rd_atomic = 1;
    link.min_rnr_timer = 12;
    link.timeout = 18;
    link.retry_cnt = link.rnr_retry = 6;
    link.ah_attr.dlid = port.lid;
    link.ah_attr.is_global = port.link_layer == IBV_LINK_LAYER_ETHERNET || port.lid == 0 ? 1 : 0;
    link.ah_attr.grh = route_to_self(port);
    const auto advance = [&](ibv_qp_state state, int given) {
      link.qp_state = state;
      call<int>("ibv_modify_qp", &own_end, &link, given | IBV_QP_STATE);
    };
    advance(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    advance(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    advance(IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                             IBV_QP_MAX_QP_RD_ATOMIC);
  }

  const verbs_library* verbs_;
  ibv_context* context_;
  std::uint8_t port_;
  std::shared_ptr<std::byte> pages_ = map_pages(2 * bytes);
  std::shared_ptr<ibv_pd> domain_;
  std::shared_ptr<ibv_mr> region_;
  std::shared_ptr<ibv_cq> completions_;
  std::shared_ptr<ibv_qp> writer_;
  std::shared_ptr<ibv_qp> target_;
};

inline void check_rdma_write(check_result& result, const std::vector<topology::nic>& nics) {
  using topology::link_layer;
  const verbs_library verbs;
  for (const auto& nic : nics) {
    // EFA has no reliable connections.
    const bool connects = nic.layer == link_layer::infiniband || nic.layer == link_layer::roce;
    const auto context = connects && nic.is_active == true ? verbs.open_named(nic.name) : nullptr;
    if (!context) continue;
    try {
      const double time = rdma_loopback{verbs, *context, nic.port}.write();
      result.note(check_status::pass, fmt::format("{} writes to itself at {:.3g} Gb/s", nic.name,
                                                  8e-9 * rdma_loopback::bytes / time));
    } catch (const error& problem) {
      result.note(check_status::fail, fmt::format("{}: {}", nic.name, problem.what()));
    }
  }
  if (result.detail.empty()) result.note(check_status::skipped, "no active port can be opened");
}

}  // namespace stint::detail

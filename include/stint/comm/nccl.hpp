#pragma once

#include <nccl.h>

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/nccl_calls.hpp>
#include <stint/comm/detail/nccl_connect.hpp>
#include <stint/core/fingerprint.hpp>
#include <stint/device/buffer.hpp>
#include <stint/device/cuda.hpp>

namespace stint {

/// Collectives on GPU memory. Part of the `nccl` component.
///
/// A communicator and all that it has split off or adopted are a family: they fail together and
/// are aborted together. `docs/gpu.md` has the rules for graphs and native handles.
class nccl : public collectives<nccl, cuda::stream> {
 public:
  using device_type = cuda;

  nccl(const bootstrap& setup, const cuda& gpu) : nccl{setup, gpu, nullptr} {}

  /// Shrinks or grows the aborted `predecessor` if that is safe, and otherwise starts afresh.
  nccl(const bootstrap& setup, const cuda& gpu, std::optional<nccl> predecessor);

  /// Takes over a framework's communicator, which should be non-blocking: a call that blocks
  /// cannot be aborted. Of `limits`, only the timeouts, the stop token and the callbacks count.
  nccl(ncclComm_t own, const cuda& gpu, const bootstrap& limits = {})
      : nccl{std::make_shared<detail::nccl_family>(gpu, limits), own} {}

  /// The same, into this communicator's family.
  nccl adopt(ncclComm_t own) const { return nccl{family_, own}; }

  /// Waits, and hands the communicator over. Only the destructor may follow.
  [[nodiscard]] ncclComm_t release() {
    wait();
    ncclComm_t own = nullptr;
    family_->inside([&] { std::swap(own, handle_->comm); });
    if (own == nullptr) family_->throw_if_failed();
    return own;
  }

  /// All members of a job must have loaded the same version.
  static fingerprint library() {
    int code = 0;
    ncclGetVersion(&code);
    using std::to_string;
    return {{"NCCL version", to_string(code / 10000) + "." + to_string(code / 100 % 100) + "." +
                                 to_string(code % 100)}};
  }

  const cuda& device() const { return family_->gpu(); }

  /// "created", "shrunk" or "grown".
  std::string origin() const {
    return std::array{"created", "shrunk", "grown"}.at(static_cast<std::size_t>(origin_));
  }

  /// Ranks that pass the same `color` form a communicator, ordered by `key` and then by rank.
  nccl split(int color, int key) {
    if (color < 0) throw config_error{"the color of a split cannot be negative"};
    wait();
    return {family_,
            detail::make_child(*family_, *handle_, "ncclCommSplit", [&](auto* made, auto* config) {
              return ncclCommSplit(handle_->comm, color, key, made, config);
            })};
  }

  void wait() {
    family_->wait("a collective", [&] { return handle_->calls.refresh(); });
  }

  /// Waits for the whole family's calls and all that is on the stream, under the timeout and
  /// watching for errors. Unlike `wait()`, it covers the replays of a graph.
  void wait(cuda::stream& stream) {
    if (stream.is_capturing())
      throw config_error{"a stream cannot be waited for during its capture"};
    stream_end_.record(stream);
    family_->wait("the work on a stream",
                  [&] { return stream_end_.passed() && family_->refresh(); });
  }

  void abort() noexcept { family_->abort(); }

  /// Whether a call is under way, as far as is known. Any thread may ask.
  bool is_busy() const { return !handle_->calls.known_to_be_none(); }

  /// Collective: frees it once the peers have finished what they have begun. Only the destructor
  /// may follow. Without this it is aborted when its family ends, which can cut a slower peer
  /// short; a generation ends only when that does no harm.
  void close() {
    wait();
    family_->call(*handle_, "ncclCommFinalize", [&] { return ncclCommFinalize(handle_->comm); });
    family_->discard(handle_, ncclCommDestroy);
  }

  /// Makes an NCCL call of your own that queues work on `stream`. It is treated like any other:
  /// safe from aborts, polled, and waited for. It must make no other call on this family.
  void call_native(cuda::stream& stream, const std::function<ncclResult_t(ncclComm_t)>& call) {
    family_->call(*handle_, "a native call", [&] { return call(handle_->comm); }, &stream);
  }

  /// For a library that keeps the pointer. Another thread polls it, and frees it at a failure, so
  /// use it only inside `call_native`. Null after a failure.
  ncclComm_t native_handle() {
    ncclComm_t raw = nullptr;
    family_->inside([&] {
      handle_->exposed = true;
      raw = handle_->comm;
    });
    return raw;
  }

  /// `destroy_graphs` must destroy every CUDA graph that has captured a call of this family.
  /// It is called once: when the registration ends or, if the family ends first, by a thread of
  /// yours that is in `wait`, in a destructor or in a call of the generation's.
  [[nodiscard]] registration on_release(std::function<void()> destroy_graphs) {
    return family_->graphs().add(std::move(destroy_graphs));
  }

  /// Memory that meets NCCL's needs for `register_buffer`.
  template <element T>
  static buffer<T> allocate(const cuda& gpu, std::size_t count) {
    gpu.make_current();
    void* memory = nullptr;
    if (count > 0 && ncclMemAlloc(&memory, count * sizeof(T)) != ncclSuccess) {
      throw error{"ncclMemAlloc cannot give " + std::to_string(count * sizeof(T)) + " bytes"};
    }
    const auto free = [](std::byte* owned) { owned != nullptr ? ncclMemFree(owned) : ncclSuccess; };
    return {{static_cast<std::byte*>(memory), free}, count};
  }

  /// Lets NCCL work in place on this memory, without its own staging copies. All ranks register,
  /// or none. The registration must end before the memory is freed, and waits for pending calls.
  [[nodiscard]] registration register_buffer(view memory) {
    void* key = nullptr;
    family_->call(*handle_, "ncclCommRegister", [&] {
      ++handle_->registered;
      return ncclCommRegister(handle_->comm, memory.data(), memory.bytes(), &key);
    });
    return registration{[family = family_, member = handle_, key] {
      family->poll("a collective", [&] { return member->calls.refresh(); });
      family->call(*member, "ncclCommDeregister", [&] {
        --member->registered;
        return member->comm != nullptr ? ncclCommDeregister(member->comm, key) : ncclSuccess;
      });
      family->settle_if_failed();
    }};
  }

 private:
  friend collectives;

  using family_pointer = std::shared_ptr<detail::nccl_family>;

  nccl(const bootstrap& setup, const cuda& gpu, nccl* predecessor)
      : collectives{setup.rank, setup.size},
        family_{std::make_shared<detail::nccl_family>(gpu, setup)},
        generation_{setup.generation} {
    detail::nccl_connector::parent before;
    if (predecessor != nullptr) before = predecessor->bequeath(setup.rank);
    const bool revoked = before.comm != nullptr && predecessor->handle_->revoked;
    before.offer.can_grow = setup.may_grow && family_->library().grow != nullptr && !revoked;
    detail::nccl_connector connector{*family_, setup, before};
    origin_ = connector.way();
    hold(std::move(connector).connect());
    handle_->may_be_parent = generation_ != 0 && !family_->library().splits_share;
  }

  nccl(const family_pointer& family, ncclComm_t own) : nccl{family, admit_foreign(*family, own)} {}

  nccl(family_pointer family, detail::nccl_family::handle member)
      : collectives{0, 1}, family_{std::move(family)} {
    hold(std::move(member));
    int ordinal = device().ordinal();
    family_->call(*handle_, "asking for a communicator's rank", [&] {
      ncclCommCuDevice(handle_->comm, &ordinal);
      ncclCommCount(handle_->comm, &size_);
      return ncclCommUserRank(handle_->comm, &rank_);
    });
    family_->throw_if_failed();
    if (ordinal != device().ordinal()) {
      static_cast<void>(release());  // It is still the caller's.
      throw config_error{"the communicator is on GPU " + std::to_string(ordinal) + ", not on GPU " +
                         std::to_string(device().ordinal())};
    }
  }

  static detail::nccl_family::handle admit_foreign(detail::nccl_family& family, ncclComm_t own) {
    if (own == nullptr) throw config_error{"a null ncclComm_t cannot be adopted"};
    auto member = family.admit(own);
    family.call(*member, "a framework's communicator", [&] {
      member->exposed = true;
      return ncclSuccess;
    });
    return member;
  }

  void hold(detail::nccl_family::handle member) {
    handle_ = std::move(member);
    membership_ = registration{[family = family_, held = handle_] { family->dismiss(*held); }};
  }

  detail::nccl_connector::parent bequeath(int new_rank) {
    auto* comm = family_->bequeath(*handle_);
    if (comm == nullptr) return {};
    return {comm, {generation_, size(), rank() - new_rank}};
  }

  void enqueue(const call& request, cuda::stream& stream) {
    const auto launch = [&] {
      return detail::launch(request, size(), family_->spare_byte(), handle_->comm,
                            stream.native_handle());
    };
    family_->call(*handle_, detail::name_of(request.kind), launch, &stream);
  }

  family_pointer family_;
  detail::nccl_family::handle handle_;
  registration membership_;
  cuda::event stream_end_{device()};
  std::int64_t generation_ = 0;
  detail::succession::way origin_ = detail::succession::way::create;
};

inline nccl::nccl(const bootstrap& setup, const cuda& gpu, std::optional<nccl> predecessor)
    : nccl{setup, gpu, predecessor ? &*predecessor : nullptr} {}

static_assert(resizable<nccl>);

}  // namespace stint

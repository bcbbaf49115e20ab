#pragma once

#include <nccl.h>

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/nccl/connect.hpp>
#include <stint/core/detail/posix.hpp>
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

  /// Shrinks or grows the aborted `predecessor` if that is safe, and otherwise starts afresh. It
  /// also keeps those of its planned splits that it can.
  nccl(const bootstrap& setup, const cuda& gpu, std::optional<nccl> predecessor);

  /// Takes over a framework's communicator, which should be non-blocking: a call that blocks
  /// cannot be aborted. Of `limits`, only the timeouts, the stop token and the callbacks count.
  nccl(ncclComm_t own, const cuda& gpu, const bootstrap& limits = {})
      : nccl{std::make_shared<detail::nccl_family>(gpu, limits), own} {}

  /// Takes over a framework's communicator in the same way, as a member of this family.
  nccl adopt(ncclComm_t own) const { return nccl{family_, own}; }

  /// Has NCCL load its kernels and open the network, which a process's first communicator would
  /// otherwise keep all its ranks waiting for. A job calls it before it joins.
  static void warm_up(const cuda& gpu) { nccl{bootstrap{.tune_nccl = false}, gpu}.close(); }

  /// Waits, and hands the communicator over. Only the destructor may follow.
  [[nodiscard]] ncclComm_t release() {
    wait();
    ncclComm_t own = nullptr;
    family_->with_lock([&] { std::swap(own, handle_->comm); });
    if (own == nullptr) family_->throw_if_failed();
    return own;
  }

  const cuda& device() const { return family_->gpu(); }

  /// How the communicator was made: "created", "shrunk", "grown" or, for a group, "kept".
  std::string origin() const {
    if (handle_->is_kept) return "kept";
    return std::array{"created", "shrunk", "grown"}.at(static_cast<std::size_t>(origin_));
  }

  /// Ranks that pass the same `color` form a communicator, ordered by `key` and then by rank. It
  /// has this one's settings, unless it is a planned split.
  nccl split(int color, int key) {
    return planned_.empty() ? split(color, key, settings_) : take_planned_split(color, key);
  }

  /// The ranks of one color give the same settings.
  nccl split(int color, int key, const group_settings& settings) {
    if (color < 0) throw config_error{"the color of a split cannot be negative"};
    detail::check_group_settings(settings, "a split");
    wait();
    const auto start = [&](ncclComm_t* made, ncclConfig_t* config) {
      return ncclCommSplit(handle_->comm, color, key, made, config);
    };
    nccl part{family_, detail::make_child(*family_, *handle_, "ncclCommSplit", settings, start),
              settings};
    detail::connect_neighbours(*family_, {{part.handle_.get(), {part.rank(), part.size()}}});
    return part;
  }

  void wait() {
    family_->wait("a collective", [&] { return handle_->calls.refresh(); });
  }

  /// Waits for the whole family's calls and all that is on the stream, under the timeout and
  /// watching for errors. Unlike `wait()`, it covers a graph that was launched without `replay`.
  void wait(cuda::stream& stream) {
    if (stream.is_capturing())
      throw config_error{"a stream cannot be waited for during its capture"};
    stream_end_.record(stream);
    family_->wait("the work on a stream",
                  [&] { return stream_end_.passed() && family_->refresh(); });
  }

  void abort() noexcept { family_->abort(); }

  /// Whether a call is under way, as far as is known. Any thread may ask.
  bool is_busy() const { return handle_->has_pending_calls(); }

  /// Collective: frees it once the peers have finished what they have begun. Only the destructor
  /// may follow. Without this it is aborted when its family ends, which can cut a slower peer
  /// short; a generation ends only when that does no harm.
  void close() {
    wait();
    family_->call(*handle_, "ncclCommFinalize", [&] { return ncclCommFinalize(handle_->comm); });
    family_->with_lock([&] { family_->discard(handle_, ncclCommDestroy); });
    family_->await_discarded();
    family_->throw_if_failed();
  }

  /// Makes an NCCL call of your own that queues work on `stream`. It is treated like any other:
  /// safe from aborts, polled, and waited for. It must make no other call on this family.
  void call_native(cuda::stream& stream, const std::function<ncclResult_t(ncclComm_t)>& call) {
    launch({handle_.get(), "a native call", &stream, [call, member = handle_.get()] {
              member->history.reset();  // Nobody can tell whether its peers have got as far.
              return call(member->comm);
            }});
  }

  /// Launches the calls that `calls` makes on this family as one NCCL group, when it returns. It
  /// takes the place of `ncclGroupStart` and `ncclGroupEnd`. If `calls` throws, none is launched.
  void batch(const std::function<void()>& calls) {
    if (is_batching()) return calls();
    open_batch mine{family_.get()};
    {
      auto* outer = std::exchange(this_threads_batch(), &mine);
      const detail::scope_exit close{[&] { this_threads_batch() = outer; }};
      calls();
    }
    if (mine.calls.empty()) return;
    detail::call_hooks::timed(*this, *mine.calls[0].stream,
                              [&] { detail::launch(*family_, mine.calls); });
  }

  /// Calls `launch_graph`, which launches a graph with this family's calls on `stream`, and treats
  /// that as a call. After a failure it is skipped: NCCL can hang in a replay that follows an
  /// abort.
  void replay(cuda::stream& stream, const std::function<void()>& launch_graph) {
    if (family_->has_failed()) return;
    launch_graph();
    family_->attempt([&] { handle_->calls.note("a graph's replay", device(), stream); });
  }

  /// The `ncclComm_t`, for a library that keeps the pointer. Another thread polls the communicator
  /// and frees it at a failure, so use it only inside `call_native`. Null after a failure.
  ncclComm_t native_handle() {
    ncclComm_t raw = nullptr;
    family_->with_lock([&] {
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

  /// Memory that meets NCCL's needs for `register_buffer` and `register_window`.
  template <element T>
  static buffer<T> allocate(const cuda& gpu, std::size_t count) {
    gpu.make_current();
    void* memory = nullptr;
    if (count > 0 && ncclMemAlloc(&memory, count * sizeof(T)) != ncclSuccess) {
      throw error{"ncclMemAlloc cannot give " + std::to_string(count * sizeof(T)) + " bytes"};
    }
    const auto free = [ordinal = gpu.ordinal()](std::byte* owned) {
      const detail::outside_capture unrelated{ordinal};
      if (owned != nullptr) ncclMemFree(owned);
    };
    return {{static_cast<std::byte*>(memory), free}, count};
  }

  /// Lets NCCL work in place on this memory, where its transport can; `docs/gpu.md` says where not.
  /// All ranks register, or none. The registration must end before the memory is freed, and waits
  /// for pending calls.
  [[nodiscard]] registration register_buffer(view memory) {
    void* key = nullptr;
    family_->call(*handle_, "ncclCommRegister", [&] {
      ++handle_->registered;
      return ncclCommRegister(handle_->comm, memory.data(), memory.bytes(), &key);
    });
    return until_deregistered("ncclCommDeregister",
                              [key](ncclComm_t comm) { return ncclCommDeregister(comm, key); });
  }

  /// Collective, and blocks: makes memory from `allocate` a symmetric window. A collective whose
  /// buffers lie at the same offsets of windows on all ranks can use NCCL's fastest kernels. The
  /// registration must end before the memory is freed, and waits for pending calls.
  [[nodiscard]] registration register_window(view memory) {
    constexpr std::uintptr_t alignment = 4096;
    if (memory.bytes() == 0 || reinterpret_cast<std::uintptr_t>(memory.data()) % alignment != 0) {
      throw config_error{
          "a window must not be empty, and must start at a multiple of 4096 bytes in memory from "
          "stint::nccl::allocate"};
    }
    wait();
    family_->call(*handle_, "ncclCommWindowRegister", [&] {
      ++handle_->registered;
      return ncclCommWindowRegister(handle_->comm, memory.data(), memory.bytes(),
                                    &handle_->window_output, NCCL_WIN_COLL_SYMMETRIC);
    });
    family_->throw_if_failed();
    return until_deregistered("ncclCommWindowDeregister",
                              [window = handle_->window_output](ncclComm_t comm) {
                                return ncclCommWindowDeregister(comm, window);
                              });
  }

 private:
  friend collectives;

  using family_pointer = std::shared_ptr<detail::nccl_family>;

  struct open_batch {
    detail::nccl_family* family;
    std::vector<detail::stream_call> calls{};
  };

  nccl(const bootstrap& setup, const cuda& gpu, nccl* predecessor)
      : collectives{setup.rank, setup.size}, stream_end_{gpu}, generation_{setup.generation} {
    detail::check_group_settings(setup.settings, "the world");
    for (const auto& each : setup.splits) {
      detail::check_group_settings(each.settings, "the group '" + each.name + "'");
    }
    detail::nccl_settings settings;
    if (setup.tune_nccl) settings.export_defaults(/*needs_aborts=*/true);
    detail::nccl_connector::parent before;
    if (predecessor != nullptr) before = predecessor->release_as_parent(setup.rank);
    family_ = std::make_shared<detail::nccl_family>(
        gpu, setup, settings, predecessor != nullptr ? predecessor->family_.get() : nullptr);
    detail::nccl_connector connector{*family_, setup, before};
    origin_ = connector.way();
    const auto made = std::move(connector).connect();
    hold(made.world, setup.settings);
    handle_->may_be_parent = generation_ != 0 && family_->can_abort_one();
    for (const auto& each : setup.splits) planned_.emplace_back(each, made.splits[planned_.size()]);
  }

  nccl(const family_pointer& family, ncclComm_t own) : nccl{family, add_foreign(*family, own)} {
    is_adopted_ = true;
  }

  nccl(family_pointer family, detail::nccl_family::handle member,
       const group_settings& settings = {})
      : collectives{0, 1}, family_{std::move(family)} {
    hold(std::move(member), settings);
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

  static detail::nccl_family::handle add_foreign(detail::nccl_family& family, ncclComm_t own) {
    if (own == nullptr) throw config_error{"a null ncclComm_t cannot be adopted"};
    auto member = family.add_member(own);
    family.call(*member, "a framework's communicator", [&] {
      member->exposed = true;
      return ncclSuccess;
    });
    return member;
  }

  void hold(detail::nccl_family::handle member, const group_settings& settings) {
    handle_ = std::move(member);
    membership_ = registration{[family = family_, held = handle_] { family->detach(*held); }};
    settings_ = settings;
    if (settings.high_priority) handle_->priority.emplace(device());
  }

  /// After a failure the abort undoes the registration, and its end waits for that instead.
  registration until_deregistered(const char* name, std::function<ncclResult_t(ncclComm_t)> undo) {
    return registration{[family = family_, member = handle_, name, deregister = std::move(undo)] {
      family->poll("a collective", [&] { return member->calls.refresh(); });
      family->call(*member, name, [&] {
        --member->registered;
        return member->comm != nullptr ? deregister(member->comm) : ncclSuccess;
      });
      family->quiesce_if_failed();
    }};
  }

  nccl take_planned_split(int color, int key) {
    const auto [plan, member] = planned_.front();
    if (color != plan.color || key != plan.place.index) {
      throw config_error{"the split '" + plan.name + "' was planned with another color or key"};
    }
    planned_.pop_front();
    return {family_, member, plan.settings};
  }

  detail::nccl_connector::parent release_as_parent(int new_rank) {
    abort();
    auto* comm = family_->release_as_parent(*handle_);
    const detail::parent_offer offer{generation_, size(), rank() - new_rank};
    return {comm, comm != nullptr ? offer : detail::parent_offer{}, family_->release_groups()};
  }

  static open_batch*& this_threads_batch() {
    thread_local open_batch* batch = nullptr;
    return batch;
  }

  bool is_batching() const {
    return this_threads_batch() != nullptr && this_threads_batch()->family == family_.get();
  }

  void launch(detail::stream_call request) {
    if (is_batching()) return this_threads_batch()->calls.push_back(std::move(request));
    detail::launch(*family_, {&request, 1});
  }

  void enqueue(operation request, cuda::stream& stream) {
    // NCCL drops empty collectives, serves a lone rank at once, and may block if it is adopted.
    const bool is_empty = request.kind != call_kind::barrier && !request.has_transfers() &&
                          request.in.bytes() + request.out.bytes() == 0;
    const bool is_asynchronous = size() > 1 && !is_adopted_ && !is_empty;
    auto name = detail::name_of(request);
    auto* via = handle_->priority ? &*handle_->priority : nullptr;
    launch({handle_.get(), std::move(name), &stream,
            [queued = std::move(request), own = rank(), scratch = family_->scratch(),
             member = handle_.get(),
             on = via != nullptr ? via->native_handle() : stream.native_handle()] {
              if (member->history) member->history->note(queued);
              return detail::call_nccl(queued, own, scratch, member->comm, on);
            },
            is_asynchronous, via});
  }

  family_pointer family_;
  detail::nccl_family::handle handle_;
  registration membership_;
  cuda::event stream_end_{device()};
  std::int64_t generation_ = 0;
  bool is_adopted_ = false;
  group_settings settings_;
  std::deque<std::pair<planned_split, detail::nccl_family::handle>> planned_;
  detail::resize_plan::way origin_ = detail::resize_plan::way::create;
};

inline nccl::nccl(const bootstrap& setup, const cuda& gpu, std::optional<nccl> predecessor)
    : nccl{setup, gpu, predecessor ? &*predecessor : nullptr} {}

static_assert(resizable<nccl>);

template <>
inline detail::backend_facts detail::prepare_process<nccl>(bool tune_nccl, bool restarts) {
  nccl_settings settings;
  if (tune_nccl) settings.export_defaults(/*needs_aborts=*/!restarts);
  return {settings.shared_by_ranks(), settings.abort_hazard()};
}

}  // namespace stint

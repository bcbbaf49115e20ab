#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/first_failure.hpp>
#include <stint/comm/detail/nccl_handle.hpp>
#include <stint/core/detail/parallel_tasks.hpp>

namespace stint::detail {

/// Communicators that fail and end together. Freeing one waits for the kernels of all, so aborting
/// them one after another can deadlock.
///
/// A keeper thread polls them, since the user's threads may be blocked on the GPU. At a failure it
/// *halts* them, which ends their kernels. The next user's thread to wait then *settles* them: it
/// releases graphs, frees what is left, and waits for all that under the abort timeout.
class nccl_family {
 public:
  using handle = std::shared_ptr<nccl_handle>;

  nccl_family(const cuda& gpu, const bootstrap& setup)
      : gpu_{gpu},
        timeout_{setup.timeout},
        abort_timeout_{setup.abort_timeout},
        on_failure_{setup.on_failure},
        on_fatal_{setup.on_fatal},
        spare_byte_{gpu.allocate(1)},
        on_stop_{setup.stop, [this] { abort(); }},
        keeper_{start_thread("stint-nccl", [this] { keep_watch(); })} {}

  nccl_family(const nccl_family&) = delete;
  nccl_family& operator=(const nccl_family&) = delete;

  ~nccl_family() {
    {
      const std::scoped_lock lock{inside_};
      for (const auto& each : members_) start_abort(*each);
    }
    await_tasks();
    closing_ = true;
    wake_keeper();
    keeper_.join();
  }

  const cuda& gpu() const { return gpu_; }
  const nccl_library& library() const { return library_; }
  std::byte* spare_byte() const { return spare_byte_.get(); }

  /// A communicator that comes after a failure is aborted when the family is next settled.
  handle admit(ncclComm_t comm) {
    const std::scoped_lock lock{inside_};
    const auto& added = members_.emplace_back(std::make_shared<nccl_handle>());
    added->comm = comm;
    return added;
  }

  /// Its owner is gone. A busy relative would hold up its abort, so then it goes with the rest.
  void dismiss(const handle& member) noexcept {
    std::unique_lock lock{inside_};
    member->may_be_parent = false;
    bool all_idle = false;
    attempt([&] {
      if (!member->is_idle()) abort();
      all_idle = std::ranges::all_of(members_, [](const auto& each) { return each->is_idle(); });
    });
    const bool may_be_in_graphs = member->captured || member->exposed;
    lock.unlock();
    if (failure_) return settle();
    if (may_be_in_graphs) release_graphs();
    if (!all_idle) return;
    lock.lock();
    start_abort(*member);
    members_.remove(member);
    lock.unlock();
    await_tasks();
  }

  /// Runs `action` while no other thread is inside NCCL.
  template <class Action>
  auto locked(Action action) {
    const std::scoped_lock lock{inside_};
    return action();
  }

  /// Unless the family has failed, makes a call and polls until NCCL has taken it in. If it went
  /// onto a `stream`, `wait` waits for it.
  void call(nccl_handle& member, const std::string& name,
            const std::function<ncclResult_t()>& action, cuda::stream* stream = nullptr) {
    const std::scoped_lock turn{calling_};
    const bool captured = stream != nullptr && is_captured(*stream);
    locked([&] {
      attempt([&] {
        gpu_.make_current();
        member.in_call = true;
        member.captured = member.captured || captured;
        check_nccl(action(), name);
      });
    });
    // Whatever the call returned: a split says `ncclSuccess` while it is still in progress.
    poll(name, [&] {
      const auto state = state_of(member.comm);
      check_nccl(state, name);
      if (state == ncclInProgress) return false;
      if (stream != nullptr && !captured) member.note_call(name, gpu_, *stream);
      member.in_call = false;
      return true;
    });
  }

  /// Until `done`, which runs under the lock, or a failure, or the timeout.
  void poll(const std::string& name, const std::function<bool()>& done) {
    const auto begun = clock::now();
    for (bool finished = false; !failure_;) {
      locked([&] {
        attempt([&] {
          finished = done();
          if (!finished && elapsed_since(begun) > timeout_) throw regroup{name + " timed out"};
        });
      });
      if (finished) return;
      // A sleep overshoots by some 60 us, which matters only to a short wait.
      elapsed_since(begun) < seconds{3e-3} ? std::this_thread::yield()
                                           : std::this_thread::sleep_for(seconds{1e-5});
    }
  }

  /// Like `poll`, but it watches the whole family and throws its failure.
  void wait(const std::string& name, const std::function<bool()>& done) {
    poll(name, [&] {
      const bool finished = done();
      inspect(true);  // Afterwards, since an error may be why the work ended.
      return finished;
    });
    throw_if_failed();
  }

  void throw_if_failed() {
    settle_if_failed();
    failure_.throw_if_set();
  }

  void settle_if_failed() noexcept {
    if (failure_) settle();
  }

  void abort() noexcept { fail(std::make_exception_ptr(regroup{"the communicator was aborted"})); }

  /// The hook is never called once the registration has ended.
  registration on_release(std::function<void()> hook) {
    const auto owned = std::make_shared<std::function<void()>>(std::move(hook));
    const std::scoped_lock lock{inside_};
    std::erase_if(graph_hooks_, [](const auto& each) { return each.expired(); });
    graph_hooks_.emplace_back(owned);
    return registration{[owned] {}};
  }

  /// After a failure: gives up a communicator that is fit to be shrunk or grown, or null.
  ncclComm_t bequeath(nccl_handle& member) {
    const std::scoped_lock lock{inside_};
    const bool fit = halted_ && !failure_.is_fatal() && state_of(member.comm) == ncclSuccess;
    return fit ? std::exchange(member.comm, nullptr) : nullptr;
  }

 private:
  static constexpr seconds tick{0.01};
  static constexpr seconds moment{1e-4};

  void fail(const std::exception_ptr& problem) noexcept {
    failure_.set(problem);
    wake_keeper();
  }

  void wake_keeper() {
    const std::scoped_lock lock{nap_mutex_};
    woken_ = true;
    nap_.notify_one();
  }

  /// False once the family is being destroyed.
  bool nap(seconds longest) {
    std::unique_lock lock{nap_mutex_};
    nap_.wait_until(lock, deadline_after(longest), [&] { return std::exchange(woken_, false); });
    return !closing_;
  }

  void attempt(const std::function<void()>& action) noexcept try {
    if (!failure_) action();
  } catch (...) {
    fail(std::current_exception());
  }

  bool has_graphs() const {
    return std::ranges::any_of(graph_hooks_, [](const auto& each) { return !each.expired(); });
  }

  bool is_captured(const cuda::stream& stream) {
    bool captured = false;
    attempt([&] { captured = stream.is_capturing(); });
    if (!captured || locked([&] { return has_graphs(); })) return captured;
    throw config_error{
        "a collective is being captured, but no on_release hook would destroy the graph; NCCL "
        "cannot abort a communicator while a graph refers to it"};
  }

  /// Throws what has gone wrong. NCCL allows one thread in a communicator, so the keeper stays out
  /// of those that the user may be in.
  void inspect(bool for_user) const {
    for (const auto& each : members_) {
      if (for_user || !each->exposed) check_nccl(state_of(each->comm), "NCCL");
      const auto* last = each->pending();
      if (last != nullptr && elapsed_since(last->queued) > timeout_) {
        throw regroup{last->name + " timed out"};
      }
    }
  }

  void keep_watch() {
    const outside_capture unrelated;
    // The lock is only ever tried: a thread can be stuck inside NCCL, and holding it.
    const auto with_lock = [&](const std::function<void()>& action) {
      const std::unique_lock lock{inside_, std::try_to_lock};
      if (lock) action();
    };

    while (!failure_ && nap(tick)) with_lock([&] { attempt([&] { inspect(false); }); });
    if (!failure_) return;
    if (on_failure_) on_failure_(failure_.cause());
    const auto deadline = deadline_after(abort_timeout_);
    bool waits_for_graphs = false;
    do {
      if (!halted_) with_lock([&] { waits_for_graphs = halt(); });
      const bool stuck = !halted_ || (!waits_for_graphs && !settling_ && !tasks_.idle());
      if (stuck && clock::now() > deadline) give_up();
    } while (!failure_.is_fatal() && nap(halted_ ? tick : moment));
    if (failure_.is_fatal() && on_fatal_) on_fatal_(failure_.cause());
  }

  /// Whether the aborts cannot end before the user's graphs are released.
  bool halt() {
    const bool graphs = has_graphs();
    for (const auto& each : members_) {
      // A graph can be replayed at any time. Only an abort makes that end at once.
      each->may_be_parent = each->may_be_parent && !graphs && is_fit_parent(*each);
      if (each->may_be_parent && is_surely_idle(*each)) continue;
      if (library_.revoke != nullptr && each->comm != nullptr && !graphs && !each->in_call &&
          (each->may_be_parent || each->exposed)) {
        start(each->revoker(library_, deadline_after(abort_timeout_ / 2)));
      } else {
        start_abort(*each);
      }
    }
    halted_ = true;
    return graphs;
  }

  static bool is_fit_parent(nccl_handle& member) {
    return !member.exposed && member.registered == 0 && state_of(member.comm) == ncclSuccess;
  }

  bool is_surely_idle(nccl_handle& member) try { return member.is_idle(); } catch (const error&) {
    fail(std::current_exception());
    return false;
  }

  void settle() noexcept {
    const std::scoped_lock alone{settling_mutex_};
    while (!halted_ && !failure_.is_fatal()) std::this_thread::sleep_for(moment);
    if (failure_.is_fatal()) return;
    settling_ = true;
    release_graphs();
    if (!await_tasks()) return;
    locked([&] {
      for (const auto& each : members_) {
        if (!each->may_be_parent || !each->sound) start_abort(*each);
      }
    });
    await_tasks();
  }

  void release_graphs() {
    for (const auto& each : locked([&] { return std::exchange(graph_hooks_, {}); })) {
      had_graphs_ = true;
      if (const auto hook = each.lock()) (*hook)();
    }
  }

  void start(std::function<void()> task) {
    tasks_.start("stint-abort", [gpu = gpu_, task = std::move(task)] {
      const outside_capture unrelated;
      cudaSetDevice(gpu.ordinal());
      task();
    });
  }

  void start_abort(nccl_handle& member) {
    if (member.comm != nullptr) start(member.aborter());
  }

  bool await_tasks() {
    if (!failure_.is_fatal() && !tasks_.await(deadline_after(abort_timeout_))) give_up();
    return !failure_.is_fatal();
  }

  void give_up() {
    const std::string hint = had_graphs_ ? "; did on_release destroy every graph?" : "";
    fail(std::make_exception_ptr(fatal_error{"an NCCL abort did not return" + hint}));
  }

  nccl_library library_ = nccl_library::loaded();
  cuda gpu_;
  seconds timeout_;
  seconds abort_timeout_;
  std::function<void(const std::string&)> on_failure_;
  std::function<void(const std::string&)> on_fatal_;
  std::shared_ptr<std::byte> spare_byte_;

  std::mutex calling_;  ///< NCCL takes in one call at a time.
  std::mutex inside_;
  std::list<handle> members_;
  std::list<std::weak_ptr<std::function<void()>>> graph_hooks_;

  first_failure failure_;
  std::mutex settling_mutex_;
  std::atomic<bool> halted_ = false;
  std::atomic<bool> settling_ = false;
  std::atomic<bool> had_graphs_ = false;
  std::atomic<bool> closing_ = false;
  std::mutex nap_mutex_;
  std::condition_variable nap_;
  bool woken_ = false;
  parallel_tasks tasks_;
  std::stop_callback<std::function<void()>> on_stop_;
  std::thread keeper_;
};

}  // namespace stint::detail

#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <utility>

#include <stint/job/detail/job_impl.hpp>
#include <stint/job/generation.hpp>
#include <stint/job/standard_components.hpp>

namespace stint {

/// This process's membership of a training job, and its components. The others learn of it at its
/// first `join`, and count it as dead once it and its generations are gone. Constructing it binds
/// the process, so host memory that is first touched afterwards is near.
template <communicator Communicator>
class job {
 public:
  using device_type = typename Communicator::device_type;

  /// With the standard components.
  explicit job(const options& setup) : job{setup, components::standard(setup)} {}
  job(const options& setup, const device_type& where)
      : job{setup, where, components::standard(setup)} {}

  /// With these components alone. Each argument is a `component_list`, or a component of your own.
  template <std::convertible_to<component_list>... Parts>
    requires(sizeof...(Parts) > 0)
  job(const options& setup, Parts... parts)
      : job{setup, device_type::for_local_rank(setup.local_rank), std::move(parts)...} {}

  template <std::convertible_to<component_list>... Parts>
    requires(sizeof...(Parts) > 0)
  job(const options& setup, const device_type& where, Parts... parts)
      : device_{std::make_shared<detail::device_context<Communicator>>(
            detail::device_context<Communicator>{where})},
        impl_{setup, (component_list{} += ... += component_list(std::move(parts))),
              detail::prepare_process<Communicator>(setup.tune_nccl, setup.restart_processes),
              device_->copier, ordinal_of(where)} {}

  const device_type& device() const { return device_->device; }

  /// The GPU, NICs, CPUs and memory that are this process's part of its host.
  const topology::binding& binding() const { return impl_.binding(); }

  /// Ends this process's current generation, if it has one, and waits for the next in which it has
  /// a rank. Nothing once the job is complete. It never throws `regroup`. The first call checks
  /// the hardware, and throws `config_error` if that fails.
  std::optional<generation<Communicator>> join() {
    while (auto joined = impl_.join([&] { device_->warm_up(); })) try {
        return generation<Communicator>{std::move(joined), device_};
      } catch (const regroup&) {  // NOLINT(bugprone-empty-catch): on to the next one.
      }
    return std::nullopt;
  }

  /// Has all ranks stop at the next commit, as SIGUSR1 does. Any thread or signal handler may call.
  void preempt() { impl_.preempt(); }

  /// Puts a finding of your own, about this process, to the policy. Any thread may call.
  void report(finding sign) { impl_.report(std::move(sign)); }

  /// Calls `body` in each generation until it returns, then finishes the job.
  template <std::invocable<generation<Communicator>&> Body>
  void run(Body body) {
    while (auto current = join()) try {
        body(*current);
        current->finish();
      } catch (const regroup&) {
        current->impl_->end_for_exception();
      } catch (const fatal_error&) {
        current->impl_->end_for_exception();
        throw;
      } catch (const config_error&) {
        current->close(/*is_unwinding=*/true);
        throw;
      } catch (...) {
        current->close(/*is_unwinding=*/true, /*ends_job=*/false);
        throw;
      }
  }

 private:
  static std::optional<int> ordinal_of(const device_type& where) {
    if constexpr (requires { where.ordinal(); }) return where.ordinal();
    return std::nullopt;
  }

  std::shared_ptr<detail::device_context<Communicator>> device_;
  detail::job_impl impl_;
};

}  // namespace stint

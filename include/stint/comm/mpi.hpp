#pragma once

#include <mpi.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <stint/comm/communicator.hpp>
#include <stint/comm/detail/mpi_engine.hpp>
#include <stint/device/cpu.hpp>

namespace stint {

/// Collectives on host memory, through MPI. Part of the `mpi` component.
///
/// The program starts MPI with `MPI_THREAD_MULTIPLE`, and finalizes it. MPI ends a job that loses a
/// process, so such a job recovers by being started again, from its newest checkpoint. Construction
/// and `split` block inside MPI, where no abort reaches them.
class mpi : public collectives<mpi, cpu::stream> {
 public:
  using device_type = cpu;

  /// Collective. The ranks may be any processes of `MPI_COMM_WORLD`, in the order that `setup`
  /// gives.
  explicit mpi(const bootstrap& setup, const cpu& /*device*/ = {}) : mpi{setup, connect(setup)} {}

  /// Collective. It works on a duplicate, so `existing` stays the caller's and their messages never
  /// meet. Of `limits`, only the timeout and the stop token count.
  static mpi adopt(MPI_Comm existing, const bootstrap& limits = {}) {
    require_threads();
    if (existing == MPI_COMM_NULL) throw config_error{"MPI_COMM_NULL cannot be adopted"};
    MPI_Comm own = MPI_COMM_NULL;
    detail::check_mpi(MPI_Comm_dup(existing, &own), "MPI_Comm_dup");
    return {limits, own};
  }

  static cpu device() { return {}; }

  /// For calls of your own, while none of this communicator's is pending.
  MPI_Comm native_handle() const { return engine_->comm(); }

  /// Ranks that pass the same `color` form a communicator, ordered by `key` and then by rank.
  mpi split(int color, int key) {
    if (color < 0) throw config_error{"the color of a split cannot be negative"};
    wait();
    MPI_Comm part = MPI_COMM_NULL;
    detail::check_mpi(MPI_Comm_split(native_handle(), color, key, &part), "MPI_Comm_split");
    return {engine_->limits(), part};
  }

  void wait() { engine_->calls().wait(); }

  void abort() noexcept { engine_->calls().abort(); }

  /// Whether a call is under way. Any thread may ask.
  bool is_busy() const { return engine_->calls().is_busy(); }

 private:
  friend collectives;

  mpi(const bootstrap& limits, MPI_Comm owned)
      : collectives{query(MPI_Comm_rank, owned), query(MPI_Comm_size, owned)},
        engine_{std::make_unique<detail::mpi_engine>(owned, limits)} {}

  static int query(int (*function)(MPI_Comm, int*), MPI_Comm comm) {
    int value = 0;
    function(comm, &value);
    return value;
  }

  static void require_threads() {
    int is_started = 0;
    int level = MPI_THREAD_SINGLE;
    MPI_Initialized(&is_started);
    if (is_started != 0) MPI_Query_thread(&level);
    if (level == MPI_THREAD_MULTIPLE) return;
    throw config_error{"stint::mpi needs MPI_Init_thread with MPI_THREAD_MULTIPLE first"};
  }

  static MPI_Comm connect(const bootstrap& setup) {
    require_threads();
    std::vector<int> members{query(MPI_Comm_rank, MPI_COMM_WORLD)};
    if (const int world = query(MPI_Comm_size, MPI_COMM_WORLD); world < setup.size) {
      throw config_error{"MPI_COMM_WORLD has " + std::to_string(world) + " of the " +
                         std::to_string(setup.size) + " ranks; start them all with one mpirun"};
    }
    if (setup.size > 1) {
      const auto all = setup.exchange(std::to_string(members[0]));
      members.clear();
      for (const auto& each : all) members.push_back(std::stoi(each));
    }
    MPI_Group world_group = MPI_GROUP_NULL;
    MPI_Group chosen = MPI_GROUP_NULL;
    MPI_Comm made = MPI_COMM_NULL;
    MPI_Comm_group(MPI_COMM_WORLD, &world_group);
    MPI_Group_incl(world_group, setup.size, members.data(), &chosen);
    const int status = MPI_Comm_create_group(MPI_COMM_WORLD, chosen, 0, &made);
    MPI_Group_free(&chosen);
    MPI_Group_free(&world_group);
    detail::check_mpi(status, "MPI_Comm_create_group");
    return made;
  }

  void enqueue(operation request, cpu::stream& stream) {
    engine_->calls().enqueue(
        stream, [engine = engine_.get(), queued = std::move(request)] { engine->perform(queued); });
  }

  std::unique_ptr<detail::mpi_engine> engine_;
};

static_assert(communicator<mpi>);

}  // namespace stint

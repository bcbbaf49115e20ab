// Frozen: the component stint::mpi, as the manual of release 0.1 shows it.
#include <stint/comm/mpi.hpp>
#include <stint/stint.hpp>

#include "gives.hpp"

static_assert(stint::communicator<stint::mpi>);
static_assert(std::same_as<stint::stream_of<stint::mpi>, stint::cpu::stream>);

inline void use_mpi(MPI_Comm comm, const stint::options& options) {
  const stint::mpi adopted = stint::mpi::adopt(comm);
  gives<MPI_Comm>(adopted.native_handle());
  const stint::job<stint::mpi> job{options};
}

"""Sets torch.distributed up for each generation, and takes it down again."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group
from torch.distributed.tensor import _redistribute, debug

from stint import _host
from stint.errors import ConfigError
from stint.host_backend import Calls, HostBackend

# The job's watchdog decides when a wait has been too long.
NEVER = timedelta(days=365)
# By backend, PyTorch's settings unless the user has made them.
VARIABLES = {
    # It must neither end the process nor let a failed collective return by itself, and the making
    # of a communicator must be open to an abort.
    "nccl": {
        "TORCH_DIST_USE_NCCL2": "0",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
        "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
    },
    "stint": {"TORCH_FR_BUFFER_SIZE": "0"},  # The job has a flight recorder of its own.
}


def forget_meshes() -> None:
    """DTensor remembers its plans by meshes, which are equal whatever this rank's place in them."""
    debug._clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()


@contextlib.contextmanager
def without_peers(ranks: int) -> Iterator[None]:
    """Rank 0 of a world whose collectives do nothing, and in which no random number is used up."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        with torch.random.fork_rng(
            [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        ):
            yield
    finally:
        dist.destroy_process_group()
        forget_meshes()


class NoStore(dist.Store):
    """The host backend needs no store, and one that asks for it could not be aborted."""

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError("on the CPU, groups are of stint's backend; leave `backend=` out")

    get = wait = add = refuse

    def set(self, key: str, value: Any) -> None:
        pass


class HostGroups:
    """Process groups on the generation's own communicators."""

    current: ClassVar["HostGroups | None"] = None

    def __init__(self, generation: _host.Generation) -> None:
        self._generation, self._calls, self._store = generation, Calls(), NoStore()

    def open(self) -> None:
        if "STINT" not in dist.Backend._plugins:
            dist.Backend.register_backend("stint", self._create, extended_api=True, devices=["cpu"])
        HostGroups.current = self
        rank, size = self._generation.rank, self._generation.size
        dist.init_process_group("stint", store=self._store, rank=rank, world_size=size)

    @staticmethod
    def _create(given: Any, _: object) -> HostBackend:
        if (self := HostGroups.current) is None:
            raise ConfigError("stint's backend works only inside Job.run")
        members = list(given.global_ranks_in_group)
        is_world = members == list(range(self._generation.size))
        group = _host.Group(
            self._generation, f"torch {given.group_id}", [] if is_world else members
        )
        return HostBackend(group, self._calls, given.group_rank, given.group_size)

    def complete_calls(self) -> None:
        self._calls.complete()

    def await_echo(self) -> None:
        """Its own calls raise `Regroup`, so there is none to wait for."""

    def close(self, is_orderly: bool) -> None:
        """The buffers of calls stay for as long as this object does."""
        HostGroups.current = None
        self._calls.groups.clear()
        if dist.is_initialized():
            dist.destroy_process_group()


class Rendezvous:
    """A store for PyTorch's own backends, which rank 0 serves at the job's address."""

    def __init__(self, generation: _host.Generation, address: str) -> None:
        self.server: dist.TCPStore | None = None
        port = 0
        if generation.rank == 0:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, 0), family=family)
            port = listener.getsockname()[1]
            self.server = dist.TCPStore(
                address,
                port,
                None,
                True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        self.host, self.port = generation.broadcast(f"{address} {port}").split()

    def export(self) -> None:
        """For `init_process_group` without arguments."""
        os.environ.update(
            MASTER_ADDR=self.host, MASTER_PORT=self.port, TORCHELASTIC_USE_AGENT_STORE="True"
        )


def await_echo(generation: _host.Generation) -> None:
    """Raises `Regroup` if an error of PyTorch's was only the first sign of a rank's death."""
    deadline = time.monotonic() + 0.5
    while time.monotonic() < deadline:
        generation.throw_if_over()
        time.sleep(0.005)


class TorchGroups:
    """Process groups of one of PyTorch's own backends, which are aborted when a generation ends."""

    def __init__(
        self, generation: _host.Generation, address: str, backend: str, device: torch.device
    ) -> None:
        self._generation, self._address = generation, address
        self._backend, self._device = backend, device
        self._rendezvous: Rendezvous | None = None
        self._lock = threading.Lock()

    def open(self) -> None:
        generation = self._generation
        self._rendezvous = meeting = Rendezvous(generation, self._address)
        # The server is up by now, so a client that cannot reach it need not try for long.
        store = dist.TCPStore(meeting.host, int(meeting.port), timeout=timedelta(seconds=10))
        store.set_timeout(NEVER)
        generation.watch(f"PyTorch's {self._backend} groups", self._abort)
        dist.init_process_group(
            self._backend,
            store=store,
            rank=generation.rank,
            world_size=generation.size,
            timeout=NEVER,
        )
        generation.throw_if_over()  # An abort that came during that found no group.

    def complete_calls(self) -> None:
        """The commit waits for the stream, which waits for them."""

    def await_echo(self) -> None:
        await_echo(self._generation)

    def close(self, is_orderly: bool) -> None:
        if is_orderly:
            with contextlib.suppress(AssertionError):  # An abort may come in between.
                dist.destroy_process_group()
        self._abort()

    def _abort(self) -> None:
        """Any thread may call. Without its server, ranks that wait for a peer there wake up."""
        with self._lock:
            if self._rendezvous is not None:
                self._rendezvous.server = None
            if dist.is_initialized():
                _abort_process_group()

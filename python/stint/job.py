"""This process's membership of a training job."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from stint import _host, errors
from stint.errors import ConfigError, Interrupted, Preempted
from stint.generation import Generation
from stint.hooked import HookedGeneration
from stint.process_groups import (
    VARIABLES,
    HostGroups,
    Rendezvous,
    TorchGroups,
    await_echo,
    forget_meshes,
    without_peers,
)
from stint.signals import Signals
from stint.state import State

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# What torchrun gives its workers. They are set before the library starts its threads, which read
# the environment, so that it does not have to grow later.
PLACE_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"),
)


def native_module(device: str) -> Any:
    if device not in ("cpu", "cuda"):
        raise ConfigError(
            f"the device is 'cpu' or 'cuda', and not '{device}'; the job picks the GPU"
        )
    try:
        return importlib.import_module("stint._nccl" if device == "cuda" else "stint._host")
    except ImportError as problem:
        raise ConfigError(
            f"this stint cannot use GPUs ({problem}); install it where CUDA and NCCL are, or pass "
            "device='cpu'"
        ) from problem


class Job:
    """Start its program with `stint run`, whose flags and variables hold here as they do in C++.

    `axes` name the mesh that DTensors are sharded on, outermost first; a size of 0 takes the ranks
    that are left. `fingerprint` is what makes this run the one that it is, and a resume with
    another is refused. `legal_size` rules out numbers of ranks. `warm_up` is called before this
    process asks for a rank, while the others still train, with collectives that do nothing.
    """

    def __init__(
        self,
        *,
        device: str | None = None,
        axes: Mapping[str, int] | None = None,
        fingerprint: Mapping[str, object] | None = None,
        legal_size: Callable[[int], bool] | None = None,
        warm_up: Callable[[], object] | None = None,
        restart_processes: bool = False,
        run_dir: str | os.PathLike[str] | None = None,
        backend: str | None = None,
    ) -> None:
        errors.ExitStatuses.install()
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        module = native_module(device)
        self._backend = backend or ("nccl" if device == "cuda" else "stint")
        self._restarts = restart_processes
        settings = {"STINT_RESTART_PROCESSES": "1"} if restart_processes else {}
        if run_dir is not None:
            settings["STINT_RUN_DIR"] = os.fspath(run_dir)
        defaults = dict.fromkeys(PLACE_VARIABLES, "")
        defaults |= {} if restart_processes else VARIABLES.get(self._backend, {})
        self._variables = {name: os.environ.get(name) for name in defaults}
        os.environ.update({name: os.environ.get(name, value) for name, value in defaults.items()})

        def prepare(ranks: int) -> None:
            if warm_up is not None:
                with without_peers(ranks):
                    warm_up()
            # Each recovery collects garbage, which must not take a pass over all of PyTorch.
            gc.freeze()

        self._signals = Signals()
        try:
            self._native: _host.Job = module.Job(
                settings,
                list((axes or {"data": 0}).items()),
                {name: str(value) for name, value in (fingerprint or {}).items()},
                legal_size,
                prepare,
            )
        except BaseException:
            self._restore_process()
            raise
        self._handles_interrupts = _host.handles_interrupts()
        #: Where this process's model belongs.
        self.device = torch.device(device, self._native.gpu)
        if device == "cuda":
            torch.cuda.set_device(self.device)
        self._state = State(module, self.device, self._native.has_fixed_size)
        self._groups: HostGroups | TorchGroups | None = None
        self._ranks: dict[int, int] = {}  # This process's last rank in a world of each size.
        self._is_closed = False
        atexit.register(self._close)

    def run(
        self,
        body: Callable[Concatenate[Generation, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result | None:
        """Calls `body` in each generation, with torch.distributed set up, until it returns. Then it
        finishes the job. Gives the body's result, or None on a spare."""
        results: list[Result] = []
        exits: list[SystemExit] = []

        def in_generation(native: _host.Generation) -> None:
            results.clear()
            exits.clear()
            with self._entered(native) as generation:
                try:
                    results.append(body(generation, *args, **kwargs))
                except SystemExit as leaving:
                    if leaving.code:
                        raise
                    exits.append(leaving)  # As good as a return.

        self._require_unused()
        with self._closing():
            self._native.run(in_generation)
        if exits:
            raise exits[0]
        return results[0] if results else None

    def join(self) -> HookedGeneration:
        """Waits for a rank, and sets the variables that `init_process_group` reads under torchrun.

        A spare that is never needed exits here.
        """
        self._require_unused()
        if not self._restarts:
            raise ConfigError("join needs Job(restart_processes=True); otherwise use run")
        with self._closing(only_on_error=True):
            native = self._native.join()
        if native is None:
            sys.exit(0)
        self._export_place(native)
        self._rendezvous = Rendezvous(native, self._native.address)
        self._rendezvous.export()
        generation = HookedGeneration(native, self._state, self.device, lambda: finish())
        next_hook = sys.excepthook

        def finish() -> None:
            atexit.unregister(require_finish)
            generation._close()
            with self._closing():
                native.finish()

        def require_finish() -> None:
            problem = ConfigError(
                "the program has ended without `finish`, which saves its last step"
            )
            sys.stdout.flush()
            os._exit(_host.report(problem))

        def on_exception(
            kind: type[BaseException], problem: BaseException, trace: TracebackType | None
        ) -> None:
            atexit.unregister(require_finish)
            if isinstance(problem, RuntimeError) and not self._is_closed:
                await_echo(native)  # The process exits there if the generation is over.
            next_hook(kind, problem, trace)

        atexit.register(require_finish)
        sys.excepthook = on_exception
        return generation

    def _require_unused(self) -> None:
        if self._is_closed or self._ranks:
            raise ConfigError("a Job runs once")
        if dist.is_initialized():
            raise ConfigError("the job gives the ranks; remove the init_process_group before it")

    @contextlib.contextmanager
    def _entered(self, native: _host.Generation) -> Iterator[Generation]:
        if self._groups is not None:
            self._groups = None
            self._state.detach()
            gc.collect()  # The last model, whose wrappers have hooks on the parameters.
            self._state.reset_kept_modules()
        self._export_place(native)
        self._groups = groups = (
            TorchGroups(native, self._native.address, self._backend, self.device)
            if self._backend != "stint"
            else HostGroups(native)
        )
        generation = Generation(native, self._state, self.device, groups.complete_calls)
        is_orderly, excepthook = False, sys.excepthook
        try:
            groups.open()
            yield generation
            groups.complete_calls()
            is_orderly = True
        except Exception as problem:
            if isinstance(problem, errors.Error) or generation._has_update_failed:
                raise  # It has itself ended the generation.
            # PyTorch turns some exceptions into its own, and an abort can cause others.
            native.throw_if_over()
            if isinstance(problem, RuntimeError):
                groups.await_echo()
            raise
        finally:
            sys.excepthook = excepthook  # Each init_process_group wraps it once more.
            generation._close()
            groups.close(is_orderly)

    def _export_place(self, native: _host.Generation) -> None:
        rank, size = native.rank, native.size
        local_rank = self._native.local_rank if self._native.gpu is None else self._native.gpu
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank))
        if self._ranks.get(size, rank) != rank:
            forget_meshes()
        self._ranks[size] = rank

    @contextlib.contextmanager
    def _closing(self, only_on_error: bool = False) -> Iterator[None]:
        try:
            yield
        except BaseException as problem:
            was_interrupted = self._handles_interrupts and not _host.handles_interrupts()
            self._close()
            if isinstance(problem, Preempted) and was_interrupted:
                raise Interrupted(*problem.args) from None
            raise
        if not only_on_error:
            self._close()

    def _close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        atexit.unregister(self._close)
        self._native.close()
        gc.unfreeze()
        self._restore_process()

    def _restore_process(self) -> None:
        self._signals.release()
        for name, value in self._variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

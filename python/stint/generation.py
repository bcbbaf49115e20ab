"""What a training loop sees of one generation."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stint import _host
from stint.checks import LoaderCheck
from stint.errors import ConfigError
from stint.layout import Layouts, local_of
from stint.sampler import shares_from
from stint.state import State

Loss = torch.Tensor | float | None


def number_of(loss: Loss) -> float | None:
    if not isinstance(loss, torch.Tensor):
        return None if loss is None else float(loss)
    if loss.numel() != 1:
        raise ConfigError(f"the loss must be one number, and has the shape {tuple(loss.shape)}")
    return float(local_of(loss.detach()))


class Membership:
    """One agreed set of ranks. Its two subclasses are the two ways to commit steps."""

    def __init__(self, native: _host.Generation, state: State, device: torch.device) -> None:
        self._native, self._state = native, state
        self.device = device
        self.number = native.number
        self.rank = native.rank
        self.world_size = native.size
        #: True on one rank, which changes less often than rank 0 does. Print from it.
        self.is_coordinator = native.is_coordinator
        self._loaders = LoaderCheck()
        self._hook: torch.utils.hooks.RemovableHandle | None = None

    @property
    def step(self) -> int:
        """The number of steps committed so far."""
        return self._native.step

    @property
    def is_stopping(self) -> bool:
        """Whether Ctrl-C, an operator or the scheduler has ended the loop early."""
        return self._native.is_stopping

    def batches(self, samples: int, batch: int, seed: int = 0) -> Iterator[list[int]]:
        """This rank's indices for each step from the restored one on, as a DataLoader's
        `batch_sampler`. They follow from the step alone, so workers may read ahead."""
        self._require_restored()
        return shares_from(self.step, samples, batch, seed, self.rank, self.world_size)

    def restore(self, **objects: object) -> int:
        """Makes the objects the job's state, gives them the newest values, and gives their step.

        It takes modules, optimizers, tensors, generators, a Sampler, dicts, anything else with
        `state_dict` and `load_state_dict`, and lists of those. All ranks call it, once.
        """
        if self._hook is not None:
            raise ConfigError("restore is called once in each generation, with all of the state")
        self._hook = register_optimizer_step_pre_hook(self._before_any_step)
        with torch.no_grad():
            self._state.attach(objects, Layouts(self.rank, self._native.axes()))
            rewind = self._state.tensors.take_initialiser()

            def initialise() -> None:
                assert rewind is not None
                rewind()
                self._synchronize()

            self._synchronize()
            self._native.restore(self._state.native, initialise if rewind else None)
            self._state.load(self.step)
        return self.step

    def raise_if_over(self) -> None:
        """Call it between micro-batches, so that a fault does not cost the rest of the step."""
        self._native.throw_if_over()

    @contextlib.contextmanager
    def section(self, name: str, seconds: float) -> Iterator[None]:
        """Declares long work, such as compiling or evaluating, in which no rank counts as hung."""
        registration = self._native.section(name, seconds)
        try:
            yield
        finally:
            registration.end()

    def record(self, name: str, **fields: int | float | str) -> None:
        """Logs an event of your own, such as `validation`. It is logged once for all ranks."""
        self._native.record(name, fields)

    def _require_restored(self) -> None:
        if self._hook is None:
            raise ConfigError("call restore first in each generation")

    def _stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream if self.device.type == "cuda" else 0

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def _before_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._state.optimizers:
            self._before_update()
        elif self._state.is_trained_by(optimizer):
            raise ConfigError(
                f"a {type(optimizer).__name__} trains the model, and a fault would lose its state; "
                "give it to `restore` too"
            )

    def _before_update(self) -> None:
        raise NotImplementedError

    def _close(self) -> None:
        if self._hook is not None:
            self._hook.remove()


class Generation(Membership):
    """What `Job.run` passes to its body. Any call, and any collective, may raise `Regroup`."""

    def __init__(
        self,
        native: _host.Generation,
        state: State,
        device: torch.device,
        complete_calls: Callable[[], None],
    ) -> None:
        super().__init__(native, state, device)
        self._complete_calls = complete_calls
        self._is_updating = False
        self._has_update_failed = False

    def steps(self, total: int) -> Iterator[int]:
        """Counts from the restored step up to `total`, unless the job is told to stop first."""
        self._require_restored()
        while True:
            self._state.capture_shared()
            remain = self._native.steps_remain(total)
            self._state.load_shared()
            if not remain:
                return
            step = self.step
            yield step
            if self.step == step:
                raise ConfigError("a step has ended without `commit`; to leave it out, pass skip")

    def commit(
        self,
        *updates: Callable[[], object],
        loss: Loss = None,
        skip: bool = False,
        flops: float = 0,
        communicates: bool = False,
    ) -> bool:
        """Ends the step, and calls the `updates` on every surviving rank or on none.

        Only they may change the state's tensors. They are left out, and the result is False, if any
        rank says `skip` or gives a loss that is not finite. If they call collectives, say that it
        `communicates`, which costs a copy of the state.
        """

        def update() -> None:
            self._is_updating = True
            try:
                for each in updates:
                    each()
            except Exception:
                self._has_update_failed = True
                raise
            finally:
                self._is_updating = False
            self._complete_calls()
            self._state.capture_update()

        if not all(map(callable, updates)):
            raise ConfigError("commit takes what to call, as in commit(optimizer.step, loss=loss)")
        self._complete_calls()
        self._loaders.at_commit()
        self._state.capture_small()  # A step that is skipped has used its data too.
        report = self._state.module.Report(number_of(loss), bool(skip), float(flops))
        is_applied = self._native.commit(self._stream(), update, communicates, report)
        if not is_applied:
            self._state.forget_step()
        return is_applied

    def _before_update(self) -> None:
        if not self._is_updating:
            raise ConfigError(
                "the optimizer steps outside `commit`, so a fault could apply a step twice; call "
                "commit(optimizer.step) in its place"
            )

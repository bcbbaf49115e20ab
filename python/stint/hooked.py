"""The way in for a framework that cannot unwind, whose processes are restarted at a fault."""

import sys
from collections.abc import Callable

import torch

from stint import _host
from stint.generation import Loss, Membership, number_of
from stint.layout import local_of
from stint.state import State

NO_LAST_STEP = 2**62


class HookedGeneration(Membership):
    """What `Job.join` gives. The ranks vote when an optimizer is about to step, and the step is
    complete at `end_step`. At a fault the process exits, and its successor restores a snapshot."""

    def __init__(
        self,
        native: _host.Generation,
        state: State,
        device: torch.device,
        finish: Callable[[], None],
    ) -> None:
        super().__init__(native, state, device)
        self._finish = finish
        self._is_applied: bool | None = None  # The verdict on the step under way.

    def end_step(self, loss: Loss = None, flops: float = 0) -> None:
        """Call it last in each step. If the job has been told to stop, it does not return."""
        if self._is_applied is None:
            self._vote(skip=False)
        self._is_applied = None
        self._loaders.at_commit()
        with torch.no_grad():
            self._state.capture_update()
        report = self._state.module.Report(number_of(loss), False, float(flops))
        self._native.end_commit(self._stream(), report)
        if not self._native.steps_remain(NO_LAST_STEP):
            self.finish()
            sys.exit(0)

    def finish(self) -> None:
        """Saves the last step, and completes the job. All ranks call it."""
        self._finish()

    def _before_update(self) -> None:
        """A step is skipped by taking its gradients away, without which an optimizer rests."""
        if self._is_applied is None:
            gradients = [local_of(each) for each in self._state.gradients()]
            largest = torch.nn.utils.get_total_norm(
                [each for each in gradients if each.numel() > 0], float("inf")
            )
            self._vote(skip=not largest.isfinite().item())
        if not self._is_applied:
            self._state.drop_gradients()

    def _vote(self, skip: bool) -> None:
        report = self._state.module.Report(None, skip, 0)
        self._is_applied = self._native.begin_commit(self._stream(), report)

"""What each kill has cost a job, measured against the undisturbed steps around that kill."""

import itertools
from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

from kills.contenders import Step, steps_after

# A kill disturbs a job until it has made that many steps on all its ranks, and for at least as long
# as a new process takes to start beside it.
SETTLING_STEPS, DISTURBED_S = 3, 1.5
# On each side of a kill. More would follow the machine's drift less closely.
REFERENCE_STEPS = 20


class KillCost(NamedTuple):
    """In seconds."""

    lost: float
    interrupted: float  # The part of it that the interrupted step had run before the kill.

    @property
    def beyond(self) -> float:
        return self.lost - self.interrupted


def disturbed_by(steps: list[Step], kill: float, ranks: int, least_s: float) -> tuple[Step, Step]:
    """The last step before the kill, and the last that it has disturbed."""
    whole = [each for each in steps_after(steps, kill) if each.ranks == ranks]
    settled = (each for each in whole[SETTLING_STEPS:] if each.time > kill + least_s)
    last = next(settled, None)
    if last is None:
        raise RuntimeError("the job has not recovered from a kill")
    return [each for each in steps if each.time < kill][-1], last


def kill_costs(
    steps: list[Step], kills: Sequence[float], ranks: int, disturbed_s: float = DISTURBED_S
) -> list[KillCost]:
    spans = [disturbed_by(steps, kill, ranks, disturbed_s) for kill in kills]
    if any(end.time >= begin.time for (_, end), (begin, _) in itertools.pairwise(spans)):
        raise RuntimeError("a kill has come before the job had recovered from the last")
    undisturbed = [
        (later.time, later.time - earlier.time)
        for earlier, later in itertools.pairwise(steps)
        if (later.epoch, later.number, later.ranks) == (earlier.epoch, earlier.number + 1, ranks)
        and not any(begin.time < later.time <= end.time for begin, end in spans)
    ]
    costs = []
    for kill, (begin, end) in zip(kills, spans, strict=True):
        before = [length for time, length in undisturbed if time <= begin.time][-REFERENCE_STEPS:]
        after = [length for time, length in undisturbed if time > end.time][:REFERENCE_STEPS]
        lost = end.time - begin.time - (end.number - begin.number) * mean(before + after)
        was_committed = any(each.epoch == begin.epoch and each.time > kill for each in steps)
        # No kill gains time, whatever the noise says.
        lost = max(lost, 0)
        costs.append(KillCost(lost, 0 if was_committed else min(kill - begin.time, lost)))
    return costs

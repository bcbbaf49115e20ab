"""The library's sampler."""

import itertools
from collections.abc import Iterator

import torch.distributed as dist

from stint import _host


class Sampler:
    """Gives each rank its sample indices, in an order that depends on the seed and never on the
    ranks. Each pass is a new shuffle with every sample exactly once. Give it to `restore`."""

    def __init__(self, samples: int, seed: int = 0) -> None:
        self._order = (samples, seed)
        self._native = _host.Sampler(samples, seed)

    def next(self, batch: int, group: dist.ProcessGroup | None = None) -> list[int]:
        """This rank's share of the next global batch, which the ranks of `group` divide.

        Shares may differ in size and may be empty, so divide the loss by `batch`.
        """
        if not dist.is_initialized():
            return self._native.next(batch, 0, 1)
        return self._native.next(batch, dist.get_rank(group), dist.get_world_size(group))

    @property
    def cursor(self) -> int:
        """The samples consumed so far, over all ranks."""
        return self._native.cursor


def shares_from(
    step: int, samples: int, batch: int, seed: int, index: int, count: int
) -> Iterator[list[int]]:
    """What a Sampler would give in that step and the later ones."""
    for each in itertools.count(step):
        order = _host.Sampler(samples, seed)
        order.next(each * batch, 1, 1)  # An empty share, which only moves the cursor.
        yield order.next(batch, index, count)

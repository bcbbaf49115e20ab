"""Refuses loops that a fault would change without anybody noticing."""

import gc

from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stint.errors import ConfigError


def schedules(given: object, optimizer: Optimizer, depth: int = 2) -> bool:
    """Whether it is a scheduler of that optimizer, or a framework's wrapper around one."""
    if getattr(given, "optimizer", None) is optimizer:
        return True
    parts = given if isinstance(given, list | tuple) else getattr(given, "__dict__", {}).values()
    return depth > 0 and any(schedules(each, optimizer, depth - 1) for each in parts)


def require_scheduler(optimizer: Optimizer, given: list[object]) -> None:
    is_scheduled = "initial_lr" in optimizer.param_groups[0]
    if is_scheduled and not any(schedules(each, optimizer) for each in given):
        raise ConfigError("an optimizer has a scheduler; give that to `restore` too")


class LoaderCheck:
    """Finds a DataLoader that feeds the steps, and would repeat its batches after a fault."""

    def __init__(self) -> None:
        self._commits = 0
        self._yielded: dict[int, int] = {}

    def at_commit(self) -> None:
        self._commits += 1
        if self._commits not in (2, 3):
            return
        before, self._yielded = self._yielded, {}
        for each in gc.get_objects():
            if issubclass(type(each), _BaseDataLoaderIter) and not hasattr(each, "state_dict"):
                order = each._index_sampler
                order = order.sampler if type(order) is BatchSampler else order
                if type(order) in (SequentialSampler, DistributedSampler):
                    self._yielded[id(each)] = each._num_yielded
        if any(count > before.get(key, count) for key, count in self._yielded.items()):
            raise ConfigError(
                "the steps read a DataLoader, which would start again from its first batch after a "
                "fault; make it after `restore`, with `gen.batches` as its batch_sampler"
            )

"""The backend of torch.distributed on the CPU, over the generation's host communicators.

Unlike Gloo's, its calls end at once when the generation does, and raise `Regroup`.
"""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend

from stint import _host
from stint.errors import ConfigError
from stint.layout import elements_of

REDUCTIONS = {
    getattr(dist.ReduceOp.RedOpType, name): op for name, op in _host.Reduction.__members__.items()
}


class Calls:
    """The calls that one generation's groups have under way."""

    def __init__(self) -> None:
        self.groups: list[HostBackend] = []
        self.buffers: list[Tensor] = []  # They must outlive the calls, even those that fail.

    def start_transfers(self) -> None:
        for each in self.groups:
            each.start_transfers()

    def complete(self) -> None:
        """Waits for all calls, and puts their results in place."""
        self.start_transfers()
        for each in self.groups:
            each.complete()
        self.buffers.clear()


class Work(dist._Work):
    """The calls share one stream, so waiting for the last of them costs little more."""

    def __init__(self, calls: Calls, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._calls, self._outputs = calls, list(outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._calls.complete()
        return True

    def is_completed(self) -> bool:
        return self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """It waits, since a future's callbacks could otherwise call from another thread."""
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future


class HostBackend(Backend):
    def __init__(self, group: _host.Group, calls: Calls, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._group, self._calls = group, calls
        self._is_busy = False
        self._after: list[Callable[[], object]] = []  # These put results in place.
        self._sends: list[tuple[tuple[int, int, str], int]] = []
        self._receives: list[tuple[tuple[int, int, str], int]] = []
        self._options = Backend.Options("stint")
        calls.groups.append(self)

    @property
    def options(self) -> Backend.Options:
        return self._options

    @property
    def supports_coalescing(self) -> bool:
        return True

    def getBackendName(self) -> str:
        return "stint"

    def start_coalescing(self) -> None:
        pass

    def end_coalescing(self) -> Work:
        self.start_transfers()
        return Work(self._calls, [])

    def start_transfers(self) -> None:
        """Sends and receives start together at the next other call, so they cannot deadlock."""
        if self._sends or self._receives:
            self._is_busy = True
            self._group.send_receive(self._sends, self._receives)
            self._sends, self._receives = [], []

    def complete(self) -> None:
        if self._is_busy:
            self._group.wait()
            self._is_busy = False
        with torch.no_grad():
            while self._after:
                self._after.pop(0)()

    def _begin(self) -> _host.Group:
        """A call may copy its tensors, so the earlier ones must have written theirs."""
        self._calls.complete()
        self._is_busy = True
        return self._group

    def _end(self, outputs: Sequence[Tensor], opts: Any) -> Work:
        work = Work(self._calls, outputs)
        if not opts.asyncOp:
            work.wait()
        return work

    def _input(self, tensor: Tensor) -> tuple[int, int, str]:
        self._calls.buffers.append(tensor := tensor.contiguous())
        return elements_of(tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor)

    def _output(self, tensor: Tensor, scratch: bool = False) -> tuple[int, int, str]:
        if scratch or not tensor.is_contiguous():
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            self._after.append(lambda: tensor.copy_(copy))
            return self._input(copy)
        return self._input(tensor)

    def _joined(self, parts: Sequence[Tensor]) -> tuple[int, int, str]:
        return self._input(torch.cat([each.detach().flatten() for each in parts]))

    def _divided(self, parts: Sequence[Tensor]) -> tuple[int, int, str]:
        whole = parts[0].new_empty(sum(counts_of(parts)))
        for part, piece in zip(parts, whole.split(counts_of(parts)), strict=True):
            self._after.append(partial(part.copy_, piece.view_as(part)))
        return self._input(whole)

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work:
        for each in tensors:
            op = self._reduction(opts, each)
            self._begin().all_reduce(self._output(each), op)
        return self._end(tensors, opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        op = self._reduction(opts, tensors[0])
        self._begin().reduce(self._output(tensors[0]), opts.rootRank, op)
        return self._end(tensors, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work:
        """Through a copy, since DistributedDataParallel broadcasts into the state itself."""
        for each in tensors:
            group, is_root = self._begin(), opts.rootRank == self.rank()
            data = self._input(each.detach().clone()) if is_root else self._output(each, True)
            group.broadcast(data, opts.rootRank)
        return self._end(tensors, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        for parts, own in zip(outputs, inputs, strict=True):
            self._begin().all_gather(self._input(own), self._divided(parts), counts_of(parts))
        return self._end(outputs[0], opts)

    def all_gather_single(self, whole: Tensor, own: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([whole], [own], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        for whole, own in zip(outputs, inputs, strict=True):
            counts = [own.numel()] * self.size()
            self._begin().all_gather(self._input(own), self._output(whole), counts)
        return self._end(outputs, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        for own, parts in zip(outputs, inputs, strict=True):
            op, counts = self._reduction(opts, own), counts_of(parts)
            self._begin().reduce_scatter(self._joined(parts), self._output(own), counts, op)
        return self._end(outputs, opts)

    def reduce_scatter_single(self, own: Tensor, whole: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([own], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work:
        for own, whole in zip(outputs, inputs, strict=True):
            op, counts = self._reduction(opts, own), [own.numel()] * self.size()
            self._begin().reduce_scatter(self._input(whole), self._output(own), counts, op)
        return self._end(outputs, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work:
        self._begin().all_to_all(
            self._joined(inputs), counts_of(inputs), self._divided(outputs), counts_of(outputs)
        )
        return self._end(outputs, opts)

    def all_to_all_single(
        self, target: Tensor, source: Tensor, received: list[int], sent: list[int], opts: Any
    ) -> Work:
        def counts(tensor: Tensor, rows: list[int]) -> list[int]:
            row = math.prod(tensor.shape[1:])
            return [each * row for each in rows] or [tensor.numel() // self.size()] * self.size()

        self._begin().all_to_all(
            self._input(source),
            counts(source, sent),
            self._output(target),
            counts(target, received),
        )
        return self._end([target], opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        group, parts = self._begin(), outputs[0] if opts.rootRank == self.rank() else []
        receives = [(self._output(each), rank) for rank, each in enumerate(parts)]
        group.send_receive([(self._input(inputs[0]), opts.rootRank)], receives)
        return self._end(parts, opts)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        group, parts = self._begin(), inputs[0] if opts.rootRank == self.rank() else []
        sends = [(self._input(each), rank) for rank, each in enumerate(parts)]
        group.send_receive(sends, [(self._output(outputs[0]), opts.rootRank)])
        return self._end(outputs, opts)

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        self._sends += [(self._input(each), peer) for each in tensors]
        return Work(self._calls, tensors)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        self._receives += [(self._output(each), peer) for each in tensors]
        return Work(self._calls, tensors)

    def barrier(self, opts: Any) -> Work:
        self._begin().barrier()
        return self._end([], opts)

    @staticmethod
    def _reduction(opts: Any, tensor: Tensor) -> _host.Reduction:
        op = REDUCTIONS.get(opts.reduceOp.op)
        if op is None:
            raise ConfigError(
                f"stint's backend has SUM, AVG, MIN and MAX, but no {opts.reduceOp.op}"
            )
        is_any = tensor.dtype == torch.bool and op == _host.Reduction.SUM
        return _host.Reduction.MAX if is_any else op


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [each.numel() for each in tensors]

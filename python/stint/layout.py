"""Describes tensors to the library: their memory, and which part of the whole a rank holds."""

import math
from typing import NamedTuple

import torch
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from stint.errors import ConfigError

DTYPES = {
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.bool: "BOOL",
}


def elements_of(tensor: torch.Tensor) -> tuple[int, int, str]:
    """What the native module takes for a tensor whose memory has no gaps."""
    if tensor.dtype not in DTYPES:
        raise ConfigError(f"stint cannot hold or send {tensor.dtype}; view it as a real dtype")
    return tensor.data_ptr(), tensor.numel(), DTYPES[tensor.dtype]


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


class Layout(NamedTuple):
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    extents: tuple[int, ...]
    split_over: tuple[str, ...]


class Axis(NamedTuple):
    name: str
    size: int
    stride: int


class Layouts:
    """Turns the placements of DTensors into layouts on one generation's mesh."""

    def __init__(self, rank: int, axes: list[tuple[str, int, int]]) -> None:
        self.rank = rank
        self.axes = [Axis(*each) for each in axes]
        self._stages = tuple(each.name for each in self.axes if each.name == "pipeline")
        self._known: dict[object, Layout] = {}

    def of(self, name: str, tensor: torch.Tensor) -> Layout:
        """Whatever a stage of a pipeline holds counts as that stage's own."""
        shape = tuple(tensor.shape) or (1,)
        if not isinstance(tensor, DTensor) or tensor.ndim == 0:
            return Layout(shape, (0,) * len(shape), shape, self._stages)
        key = (shape, tensor.placements, id(tensor.device_mesh))
        if key not in self._known:
            self._known[key] = self._of_shard(name, tensor)
        return self._known[key]

    def row_of_rank(self, length: int) -> Layout:
        ranks = math.prod(each.size for each in self.axes)
        return Layout(
            (ranks, length), (self.rank, 0), (1, length), tuple(a.name for a in self.axes)
        )

    def _of_shard(self, name: str, tensor: DTensor) -> Layout:
        mesh, placements = tensor.device_mesh, tensor.placements
        if any(each.is_partial() for each in placements):
            raise ConfigError(f"'{name}' is a partial sum; redistribute it first")
        sharded = [dim for dim, each in enumerate(placements) if not each.is_replicate()]
        axes = [each for each in self.axes if self._is_along(each, mesh, sharded)]
        if math.prod(each.size for each in axes) != math.prod(map(mesh.size, sharded)):
            raise ConfigError(
                f"'{name}' is sharded over a mesh of {tuple(mesh.shape)}, which the job does not "
                'know; give Job the same axes, as in axes={"data": 0, "tensor": 2}'
            )
        extents, offsets = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
        if 0 in extents:
            offsets = (0,) * len(extents)
        names = dict.fromkeys([*(each.name for each in axes), *self._stages])
        return Layout(tuple(tensor.shape), tuple(offsets), tuple(extents), tuple(names))

    def _is_along(self, axis: Axis, mesh: DeviceMesh, dims: list[int]) -> bool:
        """Whether this rank's neighbour on the job's axis is elsewhere on those of the mesh."""
        index = self.rank // axis.stride % axis.size
        neighbour = self.rank + ((index + 1) % axis.size - index) * axis.stride
        own, other = ((mesh.mesh == rank).nonzero() for rank in (self.rank, neighbour))
        return len(other) > 0 and any(own[0, dim] != other[0, dim] for dim in dims)

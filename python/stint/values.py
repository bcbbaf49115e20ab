"""State that is no tensor of the library's, and is copied at each commit: pickles and buffers."""

import collections
import ctypes
import enum
import io
import pickle
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch

from stint.errors import ConfigError

MOST_BYTES = 64 << 10
LENGTH_BYTES = 4


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


@dataclass(frozen=True)
class PerRank:
    """Marks an object with `state_dict`, such as a loader, whose state differs between the ranks.

    Such state cannot be divided anew, so the job must have a fixed size.
    """

    source: Stateful
    most_bytes: int = MOST_BYTES


def put_into(old: Any, new: Any) -> Any:
    """Gives `old` with the value of `new` where that is possible, since others may refer to it."""
    if type(old) is not type(new) or callable(new) or isinstance(new, torch.Tensor | enum.Enum):
        return new
    if isinstance(new, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(new, list | collections.deque):
        old.clear()
        old.extend(new)
    elif isinstance(new, random.Random):
        old.setstate(new.getstate())
    elif hasattr(new, "bit_generator"):  # NumPy's.
        old.bit_generator.state = new.bit_generator.state
    elif getattr(new, "ndim", 0) > 0 and old.shape == new.shape:
        old[...] = new
    elif hasattr(new, "__dict__") and old is not new:
        put_into(vars(old), vars(new))
    else:
        return new
    return old


def tensor_from(
    data: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: str
) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape).to(device)


class Pickler(pickle.Pickler):
    """Gives equal bytes for equal values, so that ranks can compare them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.fast = True  # Otherwise it matters which objects are identical.

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        copy = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        data = ctypes.string_at(copy.data_ptr(), copy.nbytes)
        return tensor_from, (data, value.dtype, tuple(value.shape), value.device.type)


class Pickled:
    """Memory of a fixed size with a pickle in it, which the library saves and rolls back."""

    def __init__(self, name: str, size: int = MOST_BYTES) -> None:
        self.name = name
        self.memory = torch.zeros(size, dtype=torch.uint8, device="cpu")
        self._known = b""  # What the program's object was last seen as, or was set to.

    def attach(self, get: Callable[[], object], put: Callable[[Any], object]) -> None:
        self._get, self._put = get, put
        self._known = b""

    def detach(self) -> None:
        self.attach(lambda: None, lambda _: None)

    def capture(self) -> None:
        file = io.BytesIO()
        try:
            Pickler(file).dump(self._get())
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as problem:
            raise ConfigError(
                f"the state of '{self.name}' cannot be pickled: {problem}"
            ) from problem
        data = file.getvalue()
        if LENGTH_BYTES + len(data) > self.memory.numel():
            raise ConfigError(
                f"the state of '{self.name}' takes {len(data)} bytes, and the limit is "
                f"{self.memory.numel()}; give its tensors to `restore` in a dict"
            )
        record = len(data).to_bytes(LENGTH_BYTES, "little") + data.ljust(self._length(), b"\0")
        ctypes.memmove(self.memory.data_ptr(), record, len(record))
        self._known = data

    def load(self) -> None:
        """Sets the program's object, if the library has changed the memory."""
        data = ctypes.string_at(self.memory.data_ptr() + LENGTH_BYTES, self._length())
        if data != self._known:
            self._put(pickle.loads(data))
            self._known = data

    def _length(self) -> int:
        length = int.from_bytes(ctypes.string_at(self.memory.data_ptr(), LENGTH_BYTES), "little")
        return min(length, self.memory.numel() - LENGTH_BYTES)


class Buffers:
    """Copies of modules' small buffers, which a forward pass may change, as BatchNorm's does."""

    MOST_BYTES = 256 << 10  # A larger one may change only in the update.

    def __init__(self) -> None:
        self._getters: list[Callable[[], torch.Tensor]] = []
        self._copies: list[torch.Tensor] = []

    def add(self, get: Callable[[], torch.Tensor], copy: torch.Tensor) -> None:
        self._getters.append(get)
        self._copies.append(copy)

    def capture(self) -> None:
        if not self._copies:
            return
        buffers = [get().detach() for get in self._getters]
        torch._foreach_copy_(self._copies, buffers, non_blocking=True)
        if any(each.is_cuda for each in buffers):
            torch.cuda.current_stream().synchronize()

    def load(self) -> None:
        for get, copy in zip(self._getters, self._copies, strict=True):
            get().detach().copy_(copy)

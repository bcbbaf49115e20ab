"""Keeps the memory of the state's tensors from one generation to the next.

A program may build its model anew in each generation. The library must go on seeing the memory that
holds the last step, so a new tensor exchanges its storage's memory for that. Nothing is copied.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from stint import _host
from stint.errors import ConfigError
from stint.layout import Layout, elements_of, local_of


@dataclass
class Held:
    """A tensor that the library has."""

    form: tuple[object, ...]  # All that must be equal for another tensor to take its memory.
    storage: torch.UntypedStorage
    address: int
    owner: weakref.ref[torch.Tensor]


@dataclass(slots=True)
class Slot:
    """Where the program keeps a tensor, in case its update puts another one there."""

    name: str
    get: Callable[[], object]
    put: Callable[[torch.Tensor], None]
    original: torch.Tensor
    address: int


def exchange_memory(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """All tensors on each storage follow, such as the views that FSDP keeps."""
    one._swap_data_ptr_(other)  # type: ignore[attr-defined]


def in_memory_order(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
    """A tensor such as a channels-last one is stored permuted, under a name that says so."""
    local = local_of(tensor)
    if local.layout != torch.strided or local.is_meta or local.numel() > 0 == local.data_ptr():
        raise ConfigError(f"'{name}' has no dense memory of its own; materialise it first")
    if local.is_contiguous():
        return name, tensor
    order = local.dim_order()
    if local is not tensor or not tensor.permute(order).is_contiguous():
        raise ConfigError(f"'{name}' is not contiguous")
    return f"{name}@{''.join(map(str, order))}", tensor.permute(order)


class Tensors:
    def __init__(self, native: _host.State) -> None:
        self._native = native
        self._held: dict[str, Held] = {}
        self._slots: list[Slot] = []
        self._rewinds: list[Callable[[], object]] = []
        self._is_any_kept = False

    def add(
        self,
        name: str,
        get: Callable[[], torch.Tensor],
        put: Callable[[torch.Tensor], None],
        layout_of: Callable[[str, torch.Tensor], Layout],
        fill: Callable[[torch.Tensor], None] | None = None,
    ) -> str:
        """`fill` sets the initial values of a tensor that has none yet. Gives the stored name."""
        tensor = get()
        name, ordered = in_memory_order(name, tensor)
        layout, local = layout_of(name, ordered), local_of(tensor)
        storage = local.untyped_storage()
        form = (layout, local.dtype, local.device, local.storage_offset(), storage.nbytes())
        held = self._held.get(name)
        if held and held.form == form and local.data_ptr() != held.address:
            self._take_memory(storage, held, keeps_other=fill is None)
        if held and held.form == form and local.data_ptr() == held.address:
            self._is_any_kept |= held.owner() is tensor
            if fill:
                self._rewinds.append(lambda: fill(local))
        else:
            if fill:
                fill(local)
            self._native.remove(name)
            self._native.add(name, elements_of(local), *layout)
        self._held[name] = Held(form, storage, local.data_ptr(), weakref.ref(tensor))
        self._slots.append(Slot(name, get, put, tensor.detach(), local.data_ptr()))
        return name

    def _take_memory(self, storage: torch.UntypedStorage, held: Held, keeps_other: bool) -> None:
        other = held.storage
        if not other.data_ptr() <= held.address < other.data_ptr() + other.nbytes():
            return  # Another tensor in that storage has taken it.
        exchange_memory(storage, other)
        if keeps_other:
            self._rewinds.append(lambda: storage.copy_(other))

    def drop_all_but(self, names: set[str]) -> None:
        for name in self._held.keys() - names:
            self._native.remove(name)
            del self._held[name]

    def take_initialiser(self) -> Callable[[], None] | None:
        """What gives the tensors their initial values again, if the program has made them anew."""
        rewinds, self._rewinds = self._rewinds, []

        def initialise() -> None:
            for rewind in rewinds:
                rewind()

        is_any_kept, self._is_any_kept = self._is_any_kept, False
        return None if is_any_kept else initialise

    def undo_replacements(self) -> None:
        """After an update such as `p.data = p - rate * p.grad`, moves the values back in."""
        for slot in self._slots:
            tensor = slot.get()
            if not isinstance(tensor, torch.Tensor):
                raise ConfigError(f"'{slot.name}' was a tensor at `restore`, and must stay one")
            if local_of(tensor).data_ptr() == slot.address:
                continue
            if tensor.shape != slot.original.shape or tensor.dtype != slot.original.dtype:
                raise ConfigError(f"'{slot.name}' has got another shape or dtype since `restore`")
            slot.original.copy_(tensor.detach())
            slot.put(slot.original.detach())

    def forget_owners(self) -> None:
        self._slots, self._rewinds = [], []

    def shield_parameters(self) -> None:
        """Gives parameters that the program still has a scratch copy, until the next restore.

        DistributedDataParallel's constructor overwrites them with rank 0's, who may be a newcomer.
        """
        shielded: dict[int, torch.UntypedStorage] = {}
        for held in self._held.values():
            key = id(held.storage)
            if key not in shielded and isinstance(held.owner(), torch.nn.Parameter):
                shielded[key] = held.storage.clone()
                exchange_memory(shielded[key], held.storage)
        for held in self._held.values():
            held.storage = shielded.get(id(held.storage), held.storage)

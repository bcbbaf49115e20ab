"""Takes the program's objects apart into the entries of the library's state."""

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from stint import _host, checks, generators, optimizers
from stint.errors import ConfigError
from stint.layout import Layouts, elements_of
from stint.sampler import Sampler
from stint.tensors import Tensors
from stint.values import Buffers, PerRank, Pickled, Stateful, put_into

WRAPPERS = (DistributedDataParallel, OptimizedModule, ActivationWrapper)


def modules_of(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """With the prefixes of their members' names, in which wrappers leave no trace."""
    yield prefix, module
    for name, child in module.named_children():
        yield from modules_of(child, prefix if isinstance(module, WRAPPERS) else f"{prefix}{name}.")


def is_restored_in_place(value: object) -> bool:
    """Whether an item of a dict is or holds something that must not be pickled with the rest."""
    if isinstance(value, MutableMapping):
        return any(is_restored_in_place(v) or isinstance(v, torch.Tensor) for v in value.values())
    if isinstance(value, list | tuple):
        return any(map(is_restored_in_place, value))
    return isinstance(value, Stateful | torch.Generator | Sampler | PerRank)


def items_of(keyword: str, name: str, value: object) -> Iterator[tuple[str, str, object]]:
    """Each object with its keyword and a name of its own. The items of a list share a keyword."""
    if isinstance(value, list | tuple):
        for index, each in enumerate(value):
            yield from items_of(keyword, f"{name}.{index}", each)
        return
    yield keyword, name, value
    if isinstance(value, MutableMapping):
        for key, each in value.items():
            if is_restored_in_place(each):
                yield from items_of(f"{name}.{key}", f"{name}.{key}", each)


class State:
    """All that a job must not lose. It lasts for the job, and `attach` begins each generation."""

    def __init__(self, module: Any, device: torch.device, has_fixed_size: bool) -> None:
        self.native: _host.State = module.State()
        self.tensors = Tensors(self.native)
        self.module, self._device, self._has_fixed_size = module, device, has_fixed_size
        self._generators = generators.Generators()
        self._initial_states: dict[object, dict[str, optimizers.Initial]] = {}
        self._lasting: dict[str, Any] = {}  # Pickles, copies of buffers and samplers, by name.
        self._modes = weakref.WeakKeyDictionary[nn.Module, bool]()  # At their first restore.
        self.step = 0  # That was restored.
        self._begin_generation()

    def _begin_generation(self) -> None:
        self._names: set[str] = set()
        self._parameters: dict[torch.Tensor, str] = {}
        self.optimizers: dict[Optimizer, int] = {}  # With the number of entries in their state.
        self._shared: list[Pickled] = []  # Those that may also change between steps.
        self._random: list[Pickled] = []
        self._per_rank: list[Pickled] = []
        self._buffers = Buffers()
        self._scalers: list[torch.amp.GradScaler] = []

    def attach(self, objects: dict[str, object], layouts: Layouts) -> None:
        self._layouts = layouts
        items = [each for name, value in objects.items() for each in items_of(name, name, value)]
        # An optimizer's entries go by the names of its parameters.
        for keyword, name, value in sorted(items, key=lambda item: isinstance(item[2], Optimizer)):
            self._add(keyword, name, value)
        self._add_generators("stint.generators", self._generators.defaults(self._device))
        given = [value for _, _, value in items if not isinstance(value, nn.Module)]
        for optimizer in self.optimizers:
            checks.require_scheduler(optimizer, given)
        self._scalers = [each for each in given if isinstance(each, torch.amp.GradScaler)]
        self.tensors.drop_all_but(self._names)
        for name in self._lasting.keys() - self._names:
            self.native.remove(name)
            del self._lasting[name]
        self.forget_step()

    def detach(self) -> None:
        """Lets go of the program's objects, but not of the memory of their tensors."""
        for each in (*self._shared, *self._random, *self._per_rank):
            each.detach()
        self.tensors.forget_owners()
        self._begin_generation()

    def reset_kept_modules(self) -> None:
        """For those that outlive a generation, which may have ended amid an evaluation."""
        self.tensors.shield_parameters()
        for module, is_training in self._modes.items():
            module.training = is_training

    def load(self, step: int) -> None:
        """Sets the program's objects from what the library has restored."""
        self.step = step
        for each in (*self._random, *self._per_rank):
            each.load()
        self._buffers.load()
        self.load_shared()

    def load_shared(self) -> None:
        for each in self._shared:
            each.load()

    def capture_shared(self) -> None:
        for each in self._shared:
            each.capture()

    def capture_small(self) -> None:
        for each in (*self._shared, *self._random):
            each.capture()
        self._buffers.capture()

    def capture_update(self) -> None:
        self.tensors.undo_replacements()
        for optimizer, entries in self.optimizers.items():
            if sum(map(len, optimizer.state.values())) != entries:
                raise ConfigError(
                    "an optimizer has made state that `restore` did not find; add and thaw all "
                    "parameters before it"
                )
        self.capture_small()
        for each in self._per_rank:
            each.capture()

    def forget_step(self) -> None:
        """What a step has left that was not applied must not reach the next one."""
        self.drop_gradients()
        for each in filter(torch.amp.GradScaler.is_enabled, self._scalers):
            each._per_optimizer_states.clear()

    def drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def gradients(self) -> list[torch.Tensor]:
        return [each.grad for each in self._parameters if each.grad is not None]

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        groups = optimizer.param_groups
        return any(each in self._parameters for group in groups for each in group["params"])

    def _add(self, keyword: str, name: str, value: object) -> None:
        match value:
            case nn.Module():
                self._add_module("" if keyword == "model" else f"{keyword}.", value)
            case Optimizer():
                self._add_optimizer(keyword, name, value)
            case torch.Tensor():
                self._add_parameter(name, value)
            case torch.Generator():
                self._add_generators(name, {name: self._generators.of_torch(name, value)})
            case Sampler():
                self._add_sampler(f"{name}.cursor", value)
            case PerRank():
                self._add_per_rank(name, value)
            case MutableMapping():
                self._add_mapping(name, value)
            case Stateful():
                self._add_pickle(name, value.state_dict, value.load_state_dict)
            case DataLoader():
                raise ConfigError(
                    f"'{name}' is a DataLoader, which has no state; make it after `restore`, with "
                    "batch_sampler=gen.batches(len(dataset), batch)"
                )
            case _:
                raise ConfigError(
                    f"'{name}' is of the type {type(value).__name__}, which cannot be restored in "
                    "place; put it into a dict, or give it state_dict and load_state_dict"
                )

    def _claim(self, name: str) -> None:
        if name in self._names:
            raise ConfigError(f"two parts of the state are named '{name}'")
        self._names.add(name)

    def _add_item(
        self,
        name: str,
        owner: Callable[[], Any],
        key: object,
        fill: Callable[[torch.Tensor], None] | None = None,
    ) -> None:
        def put(tensor: torch.Tensor) -> None:
            owner()[key] = tensor

        self._claim(self.tensors.add(name, lambda: owner()[key], put, self._layouts.of, fill))

    def _add_parameter(self, name: str, tensor: torch.Tensor) -> None:
        if tensor not in self._parameters:  # Tied weights go by their first name.
            self._parameters[tensor] = name
            put = partial(setattr, tensor, "data")
            self._claim(self.tensors.add(name, lambda: tensor, put, self._layouts.of))

    def _add_module(self, prefix: str, root: nn.Module) -> None:
        seen = set()
        for path, module in modules_of(root, prefix):
            if module in seen:
                continue
            seen.add(module)
            self._modes.setdefault(module, module.training)
            for name, parameter in module.named_parameters(recurse=False):
                self._add_parameter(path + name, parameter)
            for name, buffer in module.named_buffers(recurse=False):
                if name in module._non_persistent_buffers_set:
                    continue
                if type(buffer) is torch.Tensor and buffer.nbytes <= Buffers.MOST_BYTES:
                    self._add_buffer(path + name, partial(getattr, module, name))
                else:
                    self._add_item(path + name, partial(getattr, module, "_buffers"), name)
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                self._add_pickle(
                    f"{path}_extra_state", module.get_extra_state, module.set_extra_state
                )

    def _add_buffer(self, name: str, get: Callable[[], torch.Tensor]) -> None:
        self._claim(name)
        if name not in self._lasting:
            copy = get().detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            self._lasting[name] = copy = copy.pin_memory() if get().is_cuda else copy
            self.native.add_small(name, elements_of(copy), copy.shape, False)
        self._buffers.add(get, self._lasting[name])

    def _add_optimizer(self, keyword: str, name: str, optimizer: Optimizer) -> None:
        others: list[tuple[str, torch.Tensor, str]] = []  # The entries that are not tensors.
        for index, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                if parameter not in self._parameters:
                    raise ConfigError(
                        f"'{name}' has a parameter that no module given to `restore` has; make "
                        "the optimizer after the model has been moved or sharded"
                    )
                fills = self._create_state(name, optimizer, index, parameter)
                for key, value in optimizer.state.get(parameter, {}).items():
                    entry = f"{keyword}.{self._parameters[parameter]}.{key}"
                    if isinstance(value, torch.Tensor):
                        owner = partial(lambda each: optimizer.state[each], parameter)
                        self._add_item(entry, owner, key, fills.get(key))
                    else:
                        others.append((entry, parameter, key))
        self.optimizers[optimizer] = sum(map(len, optimizer.state.values()))

        def get() -> object:
            values = [optimizer.state[parameter][key] for _, parameter, key in others]
            return optimizers.settings_of(optimizer), values

        def put(saved: Any) -> None:
            optimizers.apply_settings(optimizer, saved[0])
            for (_, parameter, key), value in zip(others, saved[1], strict=True):
                optimizer.state[parameter][key] = value

        self._add_pickle(f"{name}.param_groups", get, put)

    def _create_state(
        self, name: str, optimizer: Optimizer, group: int, parameter: torch.Tensor
    ) -> dict[str, Callable[[torch.Tensor], None]]:
        """Gives what fills the tensors that it has created."""
        if optimizer.state.get(parameter) or not parameter.requires_grad:
            return {}
        kind = (name, group, parameter.ndim, parameter.dtype, parameter.device)
        try:
            if kind not in self._initial_states:
                settings = optimizer.param_groups[group]
                self._initial_states[kind] = optimizers.initial_state(
                    optimizer, settings, parameter
                )
            initial = self._initial_states[kind]
            optimizer.state[parameter] = {
                k: each.allocate(parameter) for k, each in initial.items()
            }
        except (ConfigError, RuntimeError, TypeError, KeyError) as problem:
            raise ConfigError(
                f"the state of '{name}' cannot be made ahead of its first step: {problem}; create "
                "that state before `restore`"
            ) from problem
        return {key: each.fill for key, each in initial.items()}

    def _add_mapping(self, name: str, mapping: MutableMapping[Any, Any]) -> None:
        tensors = [key for key, value in mapping.items() if isinstance(value, torch.Tensor)]
        for key in tensors:
            self._add_item(f"{name}.{key}", lambda: mapping, key)
        keys = {*tensors, *(key for key, value in mapping.items() if is_restored_in_place(value))}

        def get() -> dict[Any, Any]:
            return {key: value for key, value in mapping.items() if key not in keys}

        def put(saved: dict[Any, Any]) -> None:
            before = {key: mapping.pop(key) for key in get()}
            mapping.update({key: put_into(before.get(key), value) for key, value in saved.items()})

        self._add_pickle(name, get, put)

    def _add_sampler(self, name: str, sampler: Sampler) -> None:
        self._claim(name)
        if name not in self._lasting:
            self._lasting[name] = (sampler._order, self.module.Sampler(*sampler._order))
            self._lasting[name][1].add_to(self.native, name)
        order, sampler._native = self._lasting[name]
        if order != sampler._order:
            raise ConfigError(f"'{name}' has another size or seed than in the last generation")

    def _add_pickle(
        self,
        name: str,
        get: Callable[[], object],
        put: Callable[[Any], object],
        is_shared: bool = True,
    ) -> None:
        self._claim(name)
        is_new = name not in self._lasting
        if is_new:
            self._lasting[name] = Pickled(name)
        value: Pickled = self._lasting[name]
        value.attach(get, put)
        if is_new:
            value.capture()
            self.native.add_small(name, elements_of(value.memory), value.memory.shape, is_shared)
        (self._shared if is_shared else self._random).append(value)

    def _add_generators(self, name: str, sequences: dict[str, generators.Sequence]) -> None:
        def put(positions: dict[str, tuple[int, Any]]) -> None:
            generators.go_to(sequences, positions, self.step)

        self._add_pickle(name, partial(generators.positions_of, sequences), put, is_shared=False)

    def _add_per_rank(self, name: str, marked: PerRank) -> None:
        if not self._has_fixed_size:
            raise ConfigError(
                f"'{name}' differs by rank, so the job cannot change its size; give `stint run` a "
                "--min as large as its -n, or use a stint.Sampler"
            )
        value = Pickled(name, marked.most_bytes)
        value.attach(marked.source.state_dict, marked.source.load_state_dict)
        value.capture()
        row = self._layouts.row_of_rank(marked.most_bytes)
        self._claim(self.tensors.add(name, lambda: value.memory, lambda _: None, lambda *_: row))
        self._per_rank.append(value)

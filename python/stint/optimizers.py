"""Creates an optimizer's state before its first step, since a restore needs somewhere to put it.

What to create is found by trying the optimizer on a tiny parameter, so any optimizer will do whose
tensors start with constant values.
"""

import collections
import copy
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from stint.errors import ConfigError

# The tiny parameter's extents, which tell from a tensor's shape what it follows.
EXTENTS = (2, 3, 5, 7, 11, 13, 17, 19)
# These settings choose an implementation, and may differ from a checkpoint's.
NOT_SAVED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class Initial(NamedTuple):
    """How one entry of a parameter's state begins."""

    value: Any  # For the tiny parameter.

    def allocate(self, parameter: torch.Tensor) -> Any:
        """A tensor still has to be filled."""
        if not isinstance(self.value, torch.Tensor):
            return copy.deepcopy(self.value)
        if self.value.shape == EXTENTS[: parameter.ndim] and self.value.device == parameter.device:
            return torch.empty_like(parameter, dtype=self.value.dtype, requires_grad=False)
        if self.value.numel() > 1 and type(parameter.detach()) is not torch.Tensor:
            raise ConfigError("its state is sharded in a way of its own")
        extents = dict(zip(EXTENTS, parameter.shape, strict=False))
        return self.value.new_empty([extents.get(each, each) for each in self.value.shape])

    def fill(self, tensor: torch.Tensor) -> None:
        tensor.fill_(self.value.flatten()[0].item())


class FirstValues(dict[str, Any]):
    """A parameter's state that remembers what each entry was created as."""

    def __init__(self) -> None:
        self.first: dict[str, Initial] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        self.first.setdefault(key, Initial(copy.deepcopy(value)))
        super().__setitem__(key, value)


def trial(
    optimizer: Optimizer, group: dict[str, Any], start: torch.Tensor, state: dict[str, Any]
) -> torch.Tensor:
    """Gives a copy of `start` after two steps of a twin of the optimizer, without its hooks."""
    parameter = start.clone().requires_grad_()
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    vars(twin).pop("step", None)  # A scheduler's wrapper, which would step the original.
    for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        setattr(twin, name, collections.OrderedDict())
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    twin.param_groups = [copy.deepcopy(settings) | {"params": [parameter]}]
    twin.state = collections.defaultdict(dict, {parameter: state})
    with torch.random.fork_rng([start.device] if start.is_cuda else []):
        for _ in range(2):
            parameter.grad = start.clone()
            twin.step()
    return parameter.detach()


def initial_state(
    optimizer: Optimizer, group: dict[str, Any], parameter: torch.Tensor
) -> dict[str, Initial]:
    if any(isinstance(each, Optimizer) for each in vars(optimizer).values()):
        raise ConfigError("it wraps another optimizer")
    zeros = torch.zeros(EXTENTS[: parameter.ndim], dtype=parameter.dtype, device=parameter.device)
    recorded = FirstValues()
    trial(optimizer, group, zeros, recorded)

    start = torch.linspace(1, 2, zeros.numel()).to(zeros).view_as(zeros)
    ahead = {key: each.allocate(start) for key, each in recorded.first.items()}
    for key, value in ahead.items():
        if isinstance(value, torch.Tensor):
            recorded.first[key].fill(value)
    lazy: dict[str, Any] = {}
    is_same = trial(optimizer, group, start, lazy).equal(trial(optimizer, group, start, ahead))
    tensors = [key for key, value in lazy.items() if isinstance(value, torch.Tensor)]
    if not is_same or not all(lazy[key].equal(ahead[key]) for key in tensors):
        raise ConfigError("its first step sets its state from the data")
    return recorded.first


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in sorted(group.items()) if key not in NOT_SAVED}
        for group in optimizer.param_groups
    ]


def apply_settings(optimizer: Optimizer, saved: list[dict[str, Any]]) -> None:
    if len(saved) != len(optimizer.param_groups):
        raise ConfigError(
            f"the optimizer has {len(optimizer.param_groups)} groups, and had {len(saved)}"
        )
    for group, settings in zip(optimizer.param_groups, saved, strict=True):
        for key, value in settings.items():
            if isinstance(group.get(key), torch.Tensor):
                group[key].copy_(value)  # A captured graph has its address.
            else:
                group[key] = value

"""Saves and restores random generators.

The state holds one rank's position. A rank that was seeded like that one takes it over. Any other
has a sequence of its own, and is seeded anew from its own seed and the step, so that it neither
repeats its numbers nor shares another rank's.
"""

import array
import hashlib
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


def digest_of(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(pickle.dumps(parts), digest_size=4).digest(), "little")


class Sequence(NamedTuple):
    """One generator, of any library."""

    origin: int  # Equal on ranks that have seeded it alike.
    get: Callable[[], Any]
    put: Callable[[Any], object]
    seed: Callable[[int], object]


class Generators:
    """One of these lasts as long as the job, since the program may seed only once."""

    def __init__(self) -> None:
        self._origins: dict[str, int] = {}
        self._last_seeds: dict[str, int] = {}  # Of PyTorch's generators, as a restore left them.

    def of_torch(self, name: str, generator: torch.Generator) -> Sequence:
        if generator.initial_seed() != self._last_seeds.get(name):
            self._origins[name] = generator.initial_seed()

        def seed(value: int) -> None:
            self._last_seeds[name] = generator.manual_seed(value).initial_seed()

        def put(position: torch.Tensor) -> None:
            self._last_seeds[name] = generator.set_state(position).initial_seed()

        return Sequence(self._origins[name], generator.get_state, put, seed)

    def defaults(self, device: torch.device) -> dict[str, Sequence]:
        """PyTorch's, Python's and NumPy's. The last two do not tell their seeds."""

        def get_python() -> bytes:
            return array.array("I", random.getstate()[1]).tobytes()

        def put_python(position: bytes) -> None:
            random.setstate((random.Random.VERSION, tuple(array.array("I", position)), None))

        others = {"python": (get_python, put_python, random.seed)}
        if numpy := sys.modules.get("numpy"):
            others["numpy"] = (numpy.random.get_state, numpy.random.set_state, numpy.random.seed)
        found = {"cpu": self.of_torch("cpu", torch.default_generator)}
        if device.type == "cuda":
            found["cuda"] = self.of_torch("cuda", torch.cuda.default_generators[device.index])
        for name, (get, put, seed) in others.items():
            origin = self._origins.setdefault(name, digest_of(get()))
            found[name] = Sequence(origin, get, put, seed)
        return found


def positions_of(sequences: dict[str, Sequence]) -> dict[str, tuple[int, Any]]:
    return {name: (each.origin, each.get()) for name, each in sequences.items()}


def go_to(sequences: dict[str, Sequence], positions: dict[str, tuple[int, Any]], step: int) -> None:
    for name, each in sequences.items():
        origin, position = positions.get(name, (None, None))
        if origin == each.origin:
            each.put(position)
        elif step > 0:
            each.seed(digest_of(each.origin, step))

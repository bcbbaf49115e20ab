"""Keeps distributed PyTorch training running through faults. See docs/pytorch.md."""

from stint._host import release as __version__
from stint.errors import (
    ConfigError,
    DamageError,
    Error,
    FatalError,
    Interrupted,
    NoProgressError,
    Preempted,
    Regroup,
    StorageError,
)
from stint.generation import Generation
from stint.hooked import HookedGeneration
from stint.job import Job
from stint.sampler import Sampler
from stint.values import PerRank

__all__ = [
    "ConfigError",
    "DamageError",
    "Error",
    "FatalError",
    "Generation",
    "HookedGeneration",
    "Interrupted",
    "Job",
    "NoProgressError",
    "PerRank",
    "Preempted",
    "Regroup",
    "Sampler",
    "StorageError",
    "__version__",
]

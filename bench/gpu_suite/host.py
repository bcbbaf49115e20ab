"""The host on which the GPU benchmarks run, and the form of what they find."""

import json
import subprocess
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from rows import PEER_PYTHON, PrefixedJob, Workbench
from stint_job import ON_LOOPBACK, SHARING_A_GPU, Job

GIB = 2**30
TIMEOUT_S = 120  # For any one program.

T = TypeVar("T")


class TooSmallError(Exception):
    """The host cannot hold a measure."""


@dataclass
class Finding:
    """One row's result. `ours`, `peer` and `ratio` are the cells of the manual's table."""

    method: str  # What was run. It has no measured figure.
    ours: str = ""
    peer: str = ""
    ratio: str = ""
    met: bool | None = None  # None if the target could not be tried.
    figures: dict[str, Any] = field(default_factory=dict)


def available_memory() -> int:
    """The host's, in bytes, within the limit of this container."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    free = next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable:")) << 10
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else "max"
    return free if text == "max" else min(free, int(text))


class GpuHost(Workbench):
    """Runs programs on the GPUs or, in a rehearsal, small and over the doubles of one GPU."""

    def __init__(self, scratch: Path, rounds: int, gpus: int, rehearse: bool) -> None:
        super().__init__(scratch, rounds)
        self.gpus, self.rehearse = gpus, rehearse
        self.device = "cpu" if rehearse else "cuda"  # The peers'.

    def sized(self, real: T, rehearsed: T) -> T:
        return rehearsed if self.rehearse else real

    def program(self, name: str) -> str:
        return name + self.sized("_cuda", "_doubles")

    def prefix(self, ranks: int) -> Sequence[str]:
        return SHARING_A_GPU if ranks > self.gpus else ON_LOOPBACK

    def describe(self, ranks: int) -> str:
        if ranks == 1:
            return "1 rank"
        return f"{ranks} ranks " + ("that share a GPU" if ranks > self.gpus else "with a GPU each")

    def beside_pytorch(self, found: Finding, compare: Callable[[], None]) -> Finding:
        """Lets `compare` add the peer to `found`. stint's own figure stays whatever happens."""
        probe = "import importlib.util as u, sys; sys.exit(u.find_spec('torch') is None)"
        try:
            if subprocess.run([PEER_PYTHON, "-c", probe], check=False).returncode == 0:
                compare()
            else:
                found.method += "; $STINT_PEER_PYTHON has no PyTorch"
        except Exception as problem:
            traceback.print_exc()
            found.method += f"; the peer failed: {problem}"
            found.met = False
        return found

    @cached_property
    def gpu_bytes(self) -> int:
        return int(self.samples("describe")["gpu_bytes"])

    def require(self, gpu_gib: int, host_gib: int) -> None:
        if self.rehearse:
            return
        for place, needed, found in (
            ("the GPU", gpu_gib, self.gpu_bytes),
            ("the host", host_gib, available_memory()),
        ):
            if found < needed * GIB:
                raise TooSmallError(
                    f"it needs {needed} GiB of memory on {place}, which has {found / GIB:.1f}"
                )

    def start(self, ranks: int, program: str, arguments: str) -> Job:
        command = f"{self.program(program)} {arguments}"
        return PrefixedJob(self.prefix(ranks), self.folder(), f"-n {ranks} --no-respawn", command)

    def samples(
        self, measure: str, mib: int = 0, step_s: float = 0, ranks: int = 1, repeats: int = 1
    ) -> dict[str, Any]:
        """What gpu_bench prints for `repeats` times the rounds, and its job's `snapshots` event."""
        arguments = f"{measure} {mib} {step_s} {repeats * self.rounds}"
        with self.start(ranks, "gpu_bench", arguments) as job:
            if job.wait(TIMEOUT_S) != 0:
                raise RuntimeError(f"gpu_bench {arguments} failed")
            for trouble in job.events("fault") + job.events("warning"):
                if trouble["event"] == "fault" or "snapshots" in trouble["cause"]:
                    raise RuntimeError(f"gpu_bench {arguments} met this: {trouble['cause']}")
            line = next(line for line in job.output.splitlines() if line.startswith('{"gpu"'))
            return dict(json.loads(line), snapshots=job.events("snapshots"))

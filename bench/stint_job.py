"""Drives a job from outside, through `stint run` and the event log. The tests use it too."""

import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("STINT_BUILD_DIR", ROOT / "build"))
BIN = BUILD / "bin"

Event = dict[str, Any]
T = TypeVar("T")


ON_LOOPBACK = ["env", "NCCL_NET=Socket", "NCCL_SOCKET_IFNAME=lo", "NCCL_RAS_ENABLE=0"]
# NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
SHARING_A_GPU = [
    *("sh", "-c", 'NCCL_HOSTID=process-$$ exec "$@"', "-"),
    *(*ON_LOOPBACK, "NCCL_MNNVL_ENABLE=0", "NCCL_NVLS_ENABLE=0"),
]

# For programs that listen on every interface.
ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader"),
    *("--mca", "pml", "ob1", "--mca", "oob_tcp_if_include", "lo"),
]


@functools.cache
def count_gpus() -> int:
    """As CUDA sees them. 0 if there is no driver."""
    probe = (
        "import ctypes as c; cuda, n = c.CDLL('libcuda.so.1'), c.c_int();"
        "cuda.cuInit(0); cuda.cuDeviceGetCount(c.byref(n)); print(n.value)"
    )
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, check=False)
    return int(done.stdout or 0)


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def read_events(run_dir: Path) -> list[Event]:
    """In order of time. A line that is still being written is left for the next call."""
    lines = (
        line for f in run_dir.glob("events/*.jsonl") for line in f.read_text().split("\n")[:-1]
    )
    return sorted(map(json.loads, lines), key=lambda event: event["time"])


def stint_json(*arguments: object) -> Any:
    command = [str(BIN / "stint"), *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command, timeout=120))


class Job:
    """`stint run OPTIONS --run-dir DIR -- PROGRAM`. Leaving its `with` block kills it."""

    programs = BIN  # Where the launcher and the program are.

    def __init__(
        self,
        run_dir: Path,
        options: str,
        program: str,
        env: Mapping[str, object] | None = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        self.run_dir = run_dir
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        launcher = str(self.programs / "stint")
        command = [launcher, "run", *options.split(), "--run-dir", str(run_dir), "--"]
        self.launcher = subprocess.Popen(
            [*wrapper, *command, *self.command_for(program)],
            env=os.environ | {key: str(value) for key, value in (env or {}).items()},
            stdout=self._log,
            stderr=self._log,
        )

    def command_for(self, program: str) -> list[str]:
        name, *arguments = shlex.split(program)
        return [str(self.programs / name), *arguments]

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.kill_everything()
        if error is not None:
            print(self.output)
            self._keep_records()

    def _keep_records(self) -> None:
        """Copies the events, dumps and crashes to $STINT_FAILED_RUNS, if that names a folder."""
        if place := os.environ.get("STINT_FAILED_RUNS"):
            for each in (self.run_dir / name for name in ("events", "dumps", "crashes")):
                if each.is_dir():
                    shutil.copytree(each, Path(place, str(self.launcher.pid), each.name))

    @property
    def output(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def events(self, name: str) -> list[Event]:
        return [event for event in read_events(self.run_dir) if event["event"] == name]

    def processes(self) -> list[int]:
        pid = self.launcher.pid
        with contextlib.suppress(OSError):
            return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
        return []

    def wait_for(self, probe: Callable[[], T | None], timeout: float = 120) -> T:
        deadline = time.monotonic() + timeout
        while True:
            over = self.launcher.poll() is not None or time.monotonic() > deadline
            if found := probe():
                return found
            if over:
                raise TimeoutError("the job ended, or the time ran out, before that happened")
            time.sleep(0.01)

    def wait_for_training(self, ranks: int, step: int = 1, after: int = 0) -> Event:
        """The `generation` event of a live one later than `after`, once it has made `step`."""

        def probe() -> Event | None:
            events = read_events(self.run_dir)
            newest = next((e for e in reversed(events) if e["event"] == "generation"), None)
            if not newest or len(newest["members"]) != ranks or newest["generation"] <= after:
                return None
            number = newest["generation"]
            steps = (
                e["step"] for e in events if e["event"] == "step" and e["generation"] == number
            )
            return newest if max(steps, default=0) >= step else None

        return self.wait_for(probe)

    def wait(self, timeout: float = 120) -> int:
        return self.launcher.wait(timeout)

    def kill_everything(self) -> None:
        """The launcher's processes die with it."""
        workers = self.processes() if self.launcher.poll() is None else []
        self.launcher.send_signal(signal.SIGKILL)
        self.launcher.wait()
        deadline = time.monotonic() + 30
        while any(map(is_running, workers)):
            if time.monotonic() > deadline:
                raise TimeoutError("a process outlived its launcher")
            time.sleep(0.005)

"""One paced job under stint or a peer, as a stopwatch outside it sees it."""

import contextlib
import json
import os
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rows import PEER_PYTHON, PEERS, PrefixedJob
from stint_job import BIN

RANKS = 8
MICRO_BATCHES = 10


class Workload(NamedTuple):
    """What each contender runs."""

    ranks: int = RANKS
    step_s: float = 0.1
    state_mib: int = 64
    program: str = "paced_job"  # stint's.
    device: str = "cpu"  # The peers'.
    prefix: Sequence[str] = ()  # The command through which each rank is started.
    programs: Path = BIN  # The build of stint.


ON_THE_CPU = Workload()


class Step(NamedTuple):
    time: float
    number: int
    ranks: int
    epoch: int  # It changes when the membership does.


def steps_after(steps: list[Step], fault: float) -> list[Step]:
    """The steps of the memberships that have followed a fault at that time."""
    broken = [each for each in steps if each.time < fault][-1].epoch
    return [each for each in steps if each.time > fault and each.epoch != broken]


class Tail:
    """The JSON lines of some files. Each is read once, which leaves the cores to the job."""

    def __init__(self, folder: Path, pattern: str) -> None:
        self.folder, self.pattern = folder, pattern
        self.offsets: dict[Path, int] = {}
        self.seen: list[dict[str, Any]] = []

    def lines(self) -> list[dict[str, Any]]:
        for path in self.folder.glob(self.pattern):
            with path.open("rb") as file:
                file.seek(self.offsets.get(path, 0))
                whole, end, _ = file.read().rpartition(b"\n")
            self.offsets[path] = self.offsets.get(path, 0) + len(whole + end)
            self.seen += map(json.loads, whole.splitlines())
        self.seen.sort(key=lambda line: line["time"])
        return self.seen


class Contender(contextlib.ExitStack, ABC):
    launcher: subprocess.Popen[bytes]  # The job ends with it.

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.work = work

    @abstractmethod
    def steps(self) -> list[Step]: ...

    @abstractmethod
    def victim(self, turn: int) -> int:
        """The process to kill. In even turns, it is the coordinator if that may die."""

    def wait(self, seconds: float) -> None:
        time.sleep(max(seconds, 0))


class Stint(Contender):
    """`options` are for `stint run`, and `flags` for paced_job."""

    def __init__(
        self,
        folder: Path,
        work: Workload = ON_THE_CPU,
        options: str = "",
        flags: str = "",
        env: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(work)
        flags += f" --steps 1000000 --step-ms {work.step_s * 1e3} --state-mib {work.state_mib}"
        options += f" -n {work.ranks}"
        # A variable, since an earlier version has no such flag.
        env = {"PACED_JOB_MICRO_BATCHES": MICRO_BATCHES, **(env or {})}
        self.folder, self.began = folder, time.time()
        job = PrefixedJob(
            work.prefix, folder, options, f"{work.program} {flags}", env, work.programs
        )
        self.launcher = self.enter_context(job).launcher
        self.log = Tail(folder, "events/*.jsonl")

    def generations(self) -> list[dict[str, Any]]:
        return [each for each in self.log.lines() if each["event"] == "generation"]

    def steps(self) -> list[Step]:
        sizes = {each["generation"]: len(each["members"]) for each in self.generations()}
        return [
            Step(each["time"], each["step"], sizes.get(each["generation"], 0), each["generation"])
            for each in self.log.seen
            if each["event"] == "step"
        ]

    def victim(self, turn: int) -> int:
        newest = self.generations()[-1]
        member = newest["members"][turn % len(newest["members"])]
        return int(member["pid"] if turn % 2 else newest["coordinator_pid"])


class Peer(Contender):
    def __init__(self, folder: Path, work: Workload) -> None:
        super().__init__(work)
        self.log = Tail(folder, "steps")
        self.output = self.enter_context((folder / "output").open("w"))
        self.push(lambda _, error, __: print((folder / "output").read_text()) if error else None)
        with socket.create_server(("127.0.0.1", 0)) as holder:
            self.address = f"127.0.0.1:{holder.getsockname()[1]}"

    def start(self, *command: object, **variables: object) -> subprocess.Popen[bytes]:
        env = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "TORCHFT_LIGHTHOUSE": f"http://{self.address}",
        }
        env |= {name: str(value) for name, value in variables.items()}
        words = list(map(str, command))
        process = subprocess.Popen(words, env=env, stdout=self.output, stderr=self.output)
        self.enter_context(process)
        self.callback(process.terminate)
        return process

    def steps(self) -> list[Step]:
        """Each as the first rank to make it has logged it."""
        first: dict[tuple[int, int], Step] = {}
        for each in self.log.lines():
            step = Step(each["time"], each["step"], each["ranks"], each["epoch"])
            first.setdefault((step.epoch, step.number), step)
        return list(first.values())


class Torchrun(Peer):
    """Its agent is spared, since the job would end with it."""

    def __init__(self, folder: Path, work: Workload = ON_THE_CPU) -> None:
        super().__init__(folder, work)
        options = (
            f"--nnodes=1 --nproc-per-node={work.ranks} --max-restarts=1000 --rdzv-backend=c10d "
            f"--rdzv-endpoint={self.address} --rdzv-conf=is_host=1 --local-addr=127.0.0.1"
        )
        torchrun = [PEER_PYTHON, "-m", "torch.distributed.run", "--no-python", *options.split()]
        worker = [*work.prefix, PEER_PYTHON, PEERS / "paced_peer.py", folder]
        self.launcher = self.start(*torchrun, *worker, work.step_s, work.state_mib, work.device)

    def victim(self, turn: int) -> int:
        children = Path(f"/proc/{self.launcher.pid}/task/{self.launcher.pid}/children")
        while len(workers := children.read_text().split()) < self.work.ranks:
            time.sleep(0.01)
        return int(workers[turn % self.work.ranks if turn % 2 else 0])

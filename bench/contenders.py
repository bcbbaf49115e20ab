"""One paced job under stint, torchrun and torchft, as a stopwatch outside it sees it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from stint_job import ROOT, Job

RANKS, STEP_S, STATE_MIB = 8, 0.1, 64


class Step(NamedTuple):
    time: float
    number: int
    ranks: int
    epoch: int  # It changes when the membership does.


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
    @abstractmethod
    def steps(self) -> list[Step]: ...

    @abstractmethod
    def victim(self, turn: int) -> int:
        """The process to kill. In even turns, it is the coordinator if that may die."""

    def wait(self, seconds: float) -> None:
        time.sleep(max(seconds, 0))


class Stint(Contender):
    def __init__(self, folder: Path, flags: str = "") -> None:
        super().__init__()
        program = f"paced_job --steps 1000000 --step-ms {STEP_S * 1e3} --state-mib {STATE_MIB}"
        self.folder, self.began = folder, time.time()
        self.enter_context(Job(folder, f"-n {RANKS}", f"{program} {flags}"))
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
        return int(
            newest["members"][turn % RANKS]["pid"] if turn % 2 else newest["coordinator_pid"]
        )


class Peer(Contender):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.log = Tail(folder, "steps")
        self.output = self.enter_context((folder / "output").open("w"))
        self.worker: list[object] = [
            ROOT / "bench/peers/paced_peer.py",
            type(self).__name__.lower(),
        ]
        self.worker += [folder, RANKS, STEP_S, STATE_MIB]
        with socket.create_server(("127.0.0.1", 0)) as holder:
            self.address = f"127.0.0.1:{holder.getsockname()[1]}"

    def start(self, *command: object) -> subprocess.Popen[bytes]:
        env = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "TORCHFT_LIGHTHOUSE": f"http://{self.address}",
        }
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

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        options = (
            f"--nnodes=1 --nproc-per-node={RANKS} --max-restarts=1000 --rdzv-backend=c10d "
            f"--rdzv-endpoint={self.address} --rdzv-conf=is_host=1 --local-addr=127.0.0.1"
        )
        torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split()]
        self.agent = self.start(*torchrun, *self.worker)

    def victim(self, turn: int) -> int:
        children = Path(f"/proc/{self.agent.pid}/task/{self.agent.pid}/children")
        while len(workers := children.read_text().split()) < RANKS:
            time.sleep(0.01)
        return int(workers[turn % RANKS if turn % 2 else 0])


class Torchft(Peer):
    """Its lighthouse is spared, and a replica that dies is started again at once."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        options = (
            f"--bind {self.address} --min_replicas 1 --quorum_tick_ms 10 --join_timeout_ms 500 "
            "--heartbeat_timeout_ms 500"
        )
        self.start(Path(sys.executable).with_name("torchft_lighthouse"), *options.split())
        self.replicas = [self.start(sys.executable, *self.worker, rank) for rank in range(RANKS)]

    def victim(self, turn: int) -> int:
        return self.replicas[turn % RANKS].pid

    def wait(self, seconds: float) -> None:
        end = time.time() + seconds
        while (left := end - time.time()) > 0:
            for rank, replica in enumerate(self.replicas):
                if replica.poll() is not None:
                    self.replicas[rank] = self.start(sys.executable, *self.worker, rank)
            time.sleep(min(left, 0.05))

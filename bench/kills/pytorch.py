"""stint's Python package beside torchft, NVRx and PyTorch's own, with one script on every side."""

import itertools
import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median

from kills.contenders import Peer, Workload
from kills.costs import kill_costs
from kills.goodput import KILLS, kill_in_step, next_step, seconds_a_step, standard_error
from rows import PEER_PYTHON, PEERS, Row, Workbench, spread
from stint_job import BIN, BUILD

WORK = Workload(ranks=4)
PERIOD_S = 10
# A kill disturbs a job until the replacement has imported PyTorch and joined.
DISTURBED_S = 7
FROZEN_TIMEOUT_S = 2
PACKAGE = {"PYTHONPATH": str(BUILD / "package")}


class Script(Peer):
    """pytorch_job.py under one of the systems."""

    name: str

    def __init__(self, folder: Path, timeout: float, *flags: str) -> None:
        super().__init__(folder, WORK)
        self.folder, self.timeout = folder, timeout
        self.command = [PEER_PYTHON, PEERS / "pytorch_job.py", self.name.lower(), folder, *flags]
        self.command += [f"--ranks={WORK.ranks}", f"--step={WORK.step_s}", f"--timeout={timeout}"]
        self.processes: list[subprocess.Popen[bytes]] = []
        self.launch()

    def launch(self) -> None:
        raise NotImplementedError

    def tend(self) -> None:
        """Does a launcher's work. A process that has not been reaped would still seem alive."""
        for each in self.processes:
            each.poll()

    def wait(self, seconds: float) -> None:
        end = time.time() + seconds
        while (left := end - time.time()) > 0:
            self.tend()
            time.sleep(min(left, 0.01))

    def start_rank(self, rank: int, processes: int) -> subprocess.Popen[bytes]:
        place = place_of(rank, processes, self.address)
        return self.start(*self.command, TORCH_CPP_LOG_LEVEL="ERROR", **place)

    def victim(self, turn: int) -> int:
        rank = turn % WORK.ranks
        return int(next(e["pid"] for e in reversed(self.log.lines()) if e["rank"] == rank))


def place_of(rank: int, processes: int, address: str) -> dict[str, object]:
    host, port = address.split(":")
    return {"RANK": rank, "WORLD_SIZE": processes, "MASTER_ADDR": host, "MASTER_PORT": port}


class Plain(Script):
    name = "plain"

    def launch(self) -> None:
        for rank in range(WORK.ranks):
            self.start_rank(rank, WORK.ranks)


class StintPackage(Script):
    name = "stint"
    spares = "--spares 1"

    def launch(self) -> None:
        options = f"-n {WORK.ranks} {self.spares} --heartbeat-timeout {self.timeout}"
        run = [BIN / "stint", "run", *options.split(), "--run-dir", self.folder / "run"]
        self.start(*run, "--", *self.command, **PACKAGE)


class StintWithoutRestarts(StintPackage):
    """As NVRx has to, it starts with a spare for each fault."""

    spares = f"--spares {KILLS} --no-respawn"


class Torchft(Script):
    """Its lighthouse is spared, and a replica that dies is started again at once."""

    name = "torchft"

    def launch(self) -> None:
        milliseconds = round(1e3 * self.timeout)
        options = (
            f"--bind {self.address} --min_replicas {WORK.ranks} --quorum_tick_ms 10 "
            f"--join_timeout_ms {milliseconds} --heartbeat_timeout_ms {milliseconds}"
        )
        self.start(Path(PEER_PYTHON).with_name("torchft_lighthouse"), *options.split())
        self.processes = [self.start_rank(rank, 1) for rank in range(WORK.ranks + 1)]

    def tend(self) -> None:
        for rank, replica in enumerate(self.processes):
            if replica.poll() is not None:
                self.processes[rank] = self.start_rank(rank, 1)


class Nvrx(Script):
    """It takes no new process, so it starts with a spare for each fault. Rank 0 has its store."""

    name = "NVRx"

    def launch(self) -> None:
        count = WORK.ranks + KILLS
        self.processes = [self.start_rank(rank, count) for rank in range(count)]

    def victim(self, turn: int) -> int:
        return super().victim(1 + turn % (WORK.ranks - 1))


# The peers can wait out a timeout after a kill, so theirs are short. stint's is its default.
TIMEOUTS_FOR_KILLS: dict[type[Script], float] = {
    StintPackage: 10,
    Torchft: 0.5,
    StintWithoutRestarts: 10,
    Nvrx: 1,
}


def calm_pace(job: Script, seconds: float) -> float:
    next_step(job, is_whole=True)
    job.wait(3)  # For the spares to start.
    first = next_step(job)
    job.wait(seconds)
    return seconds_a_step(first, next_step(job))


def losses(job: Script, how: signal.Signals) -> list[float]:
    """The seconds that each fault has cost. A frozen process is killed once the job is past it."""
    with job:
        pace, faults = calm_pace(job, 3), list[float]()
        period = PERIOD_S + (job.timeout + 1 if how == signal.SIGSTOP else 0)
        for turn in range(KILLS):
            victim = job.victim(turn)
            faults.append(kill_in_step(job, turn, pace, how))
            if how == signal.SIGSTOP:
                job.wait(job.timeout)
                next_step(job)
                if Path(f"/proc/{victim}").exists():
                    os.kill(victim, signal.SIGKILL)
            job.wait(faults[-1] + period - time.time())
        disturbed = period - PERIOD_S + DISTURBED_S
        return [each.lost for each in kill_costs(job.steps(), faults, WORK.ranks, disturbed)]


def beside(measure: str, lost: dict[type[Script], list[float]]) -> Iterator[Row]:
    def shown(kind: type[Script]) -> str:
        return f"{1e3 * mean(lost[kind]):,.0f} ms ± {1e3 * standard_error(lost[kind]):.0f}"

    for ours, theirs, how in (
        (StintPackage, Torchft, "processes restarted"),
        (StintWithoutRestarts, Nvrx, "spares started ahead"),
    ):
        ratio = mean(lost[ours]) / mean(lost[theirs])
        cells = shown(ours), f"{theirs.name}: {shown(theirs)}", f"{ratio:.2f}"
        yield Row(f"{measure}, {how}", *cells, "at most 0.5", ratio <= 0.5)


def pytorch_kills(bench: Workbench) -> Iterator[Row]:
    lost = {
        kind: losses(kind(bench.folder(), timeout), signal.SIGKILL)
        for kind, timeout in TIMEOUTS_FOR_KILLS.items()
    }
    yield from beside("Time lost for each kill", lost)
    sharded = losses(StintPackage(bench.folder(), 10, "--fsdp"), signal.SIGKILL)

    def goodput(samples: list[float]) -> float:
        return 1 - mean(samples) / PERIOD_S

    for name, samples, peer in (
        ("DDP, processes restarted", lost[StintPackage], Torchft),
        ("DDP, spares started ahead", lost[StintWithoutRestarts], Nvrx),
        ("FSDP2, processes restarted", sharded, None),
    ):
        yield Row(
            f"Goodput, a kill every {PERIOD_S} s, {name}",
            f"{goodput(samples):.1%} ± {100 * standard_error(samples) / PERIOD_S:.1f}",
            f"{peer.name}: {goodput(lost[peer]):.1%}" if peer else "",
            target="98.5%",
            met=goodput(samples) >= 0.985,
        )


def pytorch_frozen(bench: Workbench) -> Iterator[Row]:
    def beyond_timeout(kind: type[Script]) -> list[float]:
        lost = losses(kind(bench.folder(), FROZEN_TIMEOUT_S), signal.SIGSTOP)
        return [each - FROZEN_TIMEOUT_S for each in lost]

    lost = {kind: beyond_timeout(kind) for kind in TIMEOUTS_FOR_KILLS}
    yield from beside(f"A frozen rank, beyond the timeout of {FROZEN_TIMEOUT_S} s", lost)


def pytorch_step(bench: Workbench) -> Iterator[Row]:
    def pace(kind: type[Script]) -> float:
        with kind(bench.folder(), 10) as job:
            return calm_pace(job, 8)

    rounds = [(pace(StintPackage), pace(Plain)) for _ in range(bench.rounds)]
    ours, theirs = (list(each) for each in zip(*rounds, strict=True))
    cost = median(ours) / median(theirs) - 1
    peer = "DDP on Gloo: " + spread(theirs, "ms", 1e3, 1)
    yield Row(
        "A step without faults",
        spread(ours, "ms", 1e3, 1),
        peer,
        f"{cost:+.1%}",
        "under 1%",
        cost < 0.01,
    )


def pytorch_saves(bench: Workbench) -> Iterator[Row]:
    def times(system: str, action: str, ranks: int, folder: Path, **variables: str) -> list[float]:
        script = [str(PEERS / "pytorch_saves.py"), system, action, str(folder)]
        if system == "stint":
            options = f"-n {ranks} --checkpoint-every 6 --run-dir {folder}"
            command = [str(BIN / "stint"), "run", *options.split(), "--", PEER_PYTHON, *script]
        else:
            options = f"--standalone --local-addr=127.0.0.1 --nproc-per-node={ranks}"
            command = [PEER_PYTHON, "-m", "torch.distributed.run", *options.split(), *script]
        env = os.environ | PACKAGE | {"GLOO_SOCKET_IFNAME": "lo"} | variables
        evict_from_cache(folder)
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"{system} has failed:\n{done.stderr}")
        return list(json.loads(done.stdout.splitlines()[-1]))

    def loads(system: str, **variables: str) -> list[float]:
        rounds = (
            times(system, "load", 2, folders[system], **variables) for _ in range(bench.rounds)
        )
        return list(itertools.chain(*rounds))

    folders = {system: bench.folder() for system in ("stint", "dcp")}
    stalls = [times(system, "save", 3, folder) for system, folder in folders.items()]
    their_loads = loads("dcp")
    for measure, ours, theirs, most in (
        ("A save's stall, 576 MiB on 3 ranks", stalls[0], stalls[1], 0.1),
        ("Its load on 2 ranks", loads("stint", STINT_SNAPSHOTS="0"), their_loads, 0.5),
        ("The same, with the first snapshot", loads("stint"), their_loads, None),
    ):
        ratio = median(ours) / median(theirs)
        cells = spread(ours, "ms", 1e3), "DCP: " + spread(theirs, "ms", 1e3), f"{ratio:.2f}"
        yield Row(measure, *cells, f"at most {most}" if most else "", not most or ratio <= most)


def evict_from_cache(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

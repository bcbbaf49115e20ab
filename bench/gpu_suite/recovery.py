"""From a kill to the next committed step on NCCL: on GPUs beside torchrun, or simulated."""

import itertools
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from gpu_suite.host import TIMEOUT_S, Finding, GpuHost
from kills.contenders import Contender, Step, Stint, Torchrun, Workload, steps_after
from rows import spread
from stint_job import Event

PARTS = "detection", "abort", "regrouping", "communicator", "restore", "first step"
# What the doubles charge, in ms, unless the environment says otherwise. docs/performance.md has
# the sources.
COSTS = {
    "DOUBLES_KERNELS_MS": 1220,
    "DOUBLES_CREATE_MS": 1530,
    "DOUBLES_CONNECT_MS": 2000,
    "DOUBLES_FIRST_SEND_MS": 210,
    "DOUBLES_ABORT_MS": 750,
    "DOUBLES_CONTEXT_MS": 500,
}


@dataclass
class Recovery:
    """Seconds from a kill."""

    next_step: float
    all_ranks: float | None  # To the first step of all the wanted ranks, if they came back.
    parts: dict[str, float]  # They add up to `next_step`.
    origin: str  # Of the communicator that made the next step.


def await_steps(job: Contender, ranks: int, count: int = 1, fault: float = 0) -> list[Step]:
    """The steps since the start or since a fault, once `count` of them have had that many ranks."""
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline and job.launcher.poll() is None:
        steps = steps_after(job.steps(), fault) if fault else job.steps()
        if sum(each.ranks >= ranks for each in steps) >= count:
            return steps
        job.wait(0.05)
    raise RuntimeError(f"{type(job).__name__} made no step with {ranks} ranks")


def kill(pid: int) -> float:
    moment = time.time()
    os.kill(pid, signal.SIGKILL)
    return moment


def parts_of(events: list[Event], killed: float, step: Step) -> dict[str, float]:
    """As the coordinator went through them. A generation that made no step counts as regrouping."""
    unwound = next(e for e in events if e["event"] == "unwound" and e["finished"] > killed)
    restore = next(e for e in events if e["event"] == "restore" and e["generation"] == step.epoch)
    restored = restore["time"]
    moments = [killed, unwound["noticed"], unwound["finished"], restored - restore["seated_s"]]
    moments += [restored - restore["seconds"], restored, step.time]
    return {name: b - a for name, (a, b) in zip(PARTS, itertools.pairwise(moments), strict=True)}


def inner_rank(generation: Event) -> int:
    """The pid of a low rank that is not the coordinator. Its loss renumbers others."""
    pids = (each["pid"] for each in generation["members"])
    return int(next(pid for pid in pids if pid != generation["coordinator_pid"]))


def last_rank(generation: Event) -> int:
    """Its pid. Its loss leaves all others their numbers, so that NCCL can shrink."""
    return int(generation["members"][-1]["pid"])


def recover(job: Stint, victim: Callable[[Event], int], is_replaced: bool = True) -> Recovery:
    """Kills one rank of a job that trains with all of them, and waits until it has settled."""
    ranks = job.work.ranks
    killed = kill(victim(job.generations()[-1]))
    steps = await_steps(job, ranks if is_replaced else 1, 3, killed)
    events = job.log.lines()
    made = next(
        e for e in events if e["event"] == "communicator" and e["generation"] == steps[0].epoch
    )
    return Recovery(
        steps[0].time - killed,
        next((each.time - killed for each in steps if each.ranks == ranks), None),
        parts_of(events, killed, steps[0]),
        made["origin"],
    )


def median_parts(recoveries: list[Recovery]) -> dict[str, float]:
    return {name: median(each.parts[name] for each in recoveries) for name in PARTS}


def in_words(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {seconds:.2f}" for name, seconds in parts.items())


def restarts_of_torchrun(folder: Path, work: Workload, kills: int) -> list[float]:
    pauses = []
    with Torchrun(folder, work) as job:
        await_steps(job, work.ranks, 25)  # So that it has a checkpoint to load.
        for _ in range(kills):
            killed = kill(job.log.lines()[-1]["pid"])
            pauses.append(await_steps(job, work.ranks, 3, killed)[0].time - killed)
    return pauses


def recovery(host: GpuHost) -> Finding:
    host.require(gpu_gib=8, host_gib=12)
    ranks, step_s, mib = host.sized((max(3, host.gpus), 0.1, 64), (2, 0.01, 1))
    work = Workload(ranks, step_s, mib, host.program("paced_job"), host.device, host.prefix(ranks))
    kills = max(1, host.rounds // 2)
    with Stint(host.folder(), work, flags="--log-unwinding") as job:
        await_steps(job, ranks, 3)
        recoveries = [recover(job, inner_rank) for _ in range(kills)]
    ours, parts = [each.next_step for each in recoveries], median_parts(recoveries)
    whole = [each.all_ranks for each in recoveries if each.all_ranks]
    found = Finding(
        f"{host.describe(ranks)}, steps of {step_s} s and {mib} MiB of state; stint steps on "
        "without the dead rank until its replacement joins, and torchrun restarts all",
        f"{spread(ours, 's', digits=2)}: {in_words(parts)}; all ranks after {median(whole):.2f} s",
        figures={"stint_s": ours, "parts_s": parts, "all_ranks_s": whole},
    )

    def compare() -> None:
        theirs = restarts_of_torchrun(host.folder(), work, kills)
        ratio = median(ours) / median(theirs)
        found.peer = "torchrun: " + spread(theirs, "s", digits=2)
        found.ratio, found.met = f"{ratio:.2f}", ratio <= 0.5
        found.figures |= {"peer_s": theirs, "ratio": ratio}

    return host.beside_pytorch(found, compare)


class Case(NamedTuple):
    """A recovery to simulate."""

    title: str
    options: str  # For `stint run`.
    victim: Callable[[Event], int] = inner_rank
    ranks: int = 4
    flags: str = ""  # For paced_job.


ONE_AXIS = {
    "spare": Case("A spare takes the seat", "--spares 1 --no-respawn"),
    "replacement": Case("A replacement is started", ""),
    "shrink": Case("The last rank is lost for good", "--no-respawn", last_rank),
}
CASES = ONE_AXIS | {
    f"{name}_3d": case._replace(title=f"{case.title}, 2x2x2", ranks=8, flags="--inner-axes 2 2")
    for name, case in ONE_AXIS.items()
}


def simulated_costs() -> dict[str, int]:
    return {name: int(os.environ.get(name, cost)) for name, cost in COSTS.items()}


def simulate(case: Case, folder: Path) -> Recovery:
    work = Workload(case.ranks, 0.1, 1, "paced_job_doubles")
    env = simulated_costs() | {"DOUBLES_GPUS": case.ranks + 1}
    with Stint(folder, work, case.options, f"{case.flags} --log-unwinding", env) as job:
        await_steps(job, case.ranks, 3)
        return recover(job, case.victim, is_replaced=case.victim is not last_rank)

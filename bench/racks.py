"""What knowing the topology gains on two emulated racks with a slow link between them."""

import itertools
import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from hosts import TwoRacks
from rows import Row, Workbench, spread
from stint_job import ROOT, Event

HOSTS = 4
OPTIONS = f"-n {HOSTS} --min {HOSTS} --processes 1"
INTERLEAVED, IN_ORDER = (1, 2, 1, 2), (1, 1, 2, 2)

# The links are slow because the ranks are: what counts is the ratio of the two.
TARGET_MEGABITS = 500
MEGABITS = (200, TARGET_MEGABITS, 10_000)
ALL_REDUCE_MEGABITS = 1000

BATCH, CONTEXT, TIMED_STEPS = 32, 64, 10
TRAINER = (
    f"train_gpt --data {ROOT}/LICENSE --steps 1000000 --batch {BATCH} --context {CONTEXT}"
    " --tensor-parallel 2"
)


@dataclass
class Pace:
    tokens_per_second: float
    bytes_per_step: float


def rate_text(megabits: int) -> str:
    return f"{megabits} Mbit/s" if megabits < 1000 else f"{megabits / 1000:g} Gbit/s"


def require_order(cluster: TwoRacks, order: str) -> None:
    """A figure counts only from one generation, whose ranks are in the order that was asked for."""
    generations = cluster.jobs["host1"].events("generation")
    if len(generations) != 1:
        raise RuntimeError(f"the job had {len(generations)} generations")
    hosts = [each["host"] for each in sorted(generations[0]["members"], key=lambda m: m["rank"])]
    racks = [cluster.racks[name] for name in hosts]
    pairs_share_racks = racks[0::2] == racks[1::2]
    if not (pairs_share_racks if order == "topology" else hosts == sorted(cluster.hosts)):
        raise RuntimeError(f"the ranks are on {hosts}, which is not {order} order")


def pace_at(cluster: TwoRacks, megabits: int) -> Pace:
    job = cluster.jobs["host1"]
    cluster.limit_link(megabits)
    start, bytes_before = time.time(), cluster.bytes_between_racks()

    def enough_steps() -> list[Event] | None:
        time.sleep(0.25)  # Reading the log takes time from the job's cores.
        steps = [each for each in job.events("step") if each["time"] > start]
        return steps if len(steps) > TIMED_STEPS else None

    times = [each["time"] for each in job.wait_for(enough_steps)]
    bytes_per_second = (cluster.bytes_between_racks() - bytes_before) / (time.time() - start)
    durations = [b - a for a, b in itertools.pairwise(times)]
    return Pace(
        BATCH * CONTEXT / median(durations), bytes_per_second * sum(durations) / len(durations)
    )


def placement(bench: Workbench) -> Iterator[Row]:
    def paces(order: str) -> dict[int, Pace]:
        run_dir = Path(tempfile.mkdtemp(dir=bench.scratch))
        env = {"STINT_PLACEMENT": order}
        with TwoRacks(INTERLEAVED, max(MEGABITS), run_dir, OPTIONS, TRAINER, env) as cluster:
            cluster.jobs["host1"].wait_for_training(HOSTS, step=3)
            found = {megabits: pace_at(cluster, megabits) for megabits in MEGABITS}
            require_order(cluster, order)
        return found

    def text(samples: list[Pace]) -> str:
        crossing = median(each.bytes_per_step for each in samples) / 1e6
        speed = spread([each.tokens_per_second for each in samples], "")
        return f"{speed}, {crossing:.0f} MB a step between racks"

    rounds = [(paces("topology"), paces("hostname")) for _ in range(min(bench.rounds, 3))]
    for megabits in MEGABITS:
        ours, theirs = ([each[order][megabits] for each in rounds] for order in (0, 1))
        fast, slow = (median(each.tokens_per_second for each in runs) for runs in (ours, theirs))
        has_target = megabits == TARGET_MEGABITS
        yield Row(
            f"`train_gpt` tokens/s, two racks joined at {rate_text(megabits)}",
            text(ours),
            "Hostname order: " + text(theirs),
            f"{fast / slow:.2f}",
            "at least 1.2" if has_target else "",
            not has_target or fast / slow >= 1.2,
        )


def hierarchy(bench: Workbench) -> Iterator[Row]:
    """Hosts that are not told their racks use the flat algorithm, here on the best of rings."""

    def run(told: bool) -> tuple[dict[str, float], int]:
        run_dir = Path(tempfile.mkdtemp(dir=bench.scratch))
        env = {"STINT_PLACEMENT": "hostname"}
        program = "collectives_bench all_reduce"
        with TwoRacks(
            IN_ORDER, ALL_REDUCE_MEGABITS, run_dir, OPTIONS, program, env, told
        ) as cluster:
            if any(job.wait() != 0 for job in cluster.jobs.values()):
                raise RuntimeError(f"{program} failed")
            require_order(cluster, "hostname")
            (line,) = (each for each in cluster.output.splitlines() if each.startswith("{"))
            batches = json.loads(line)["all_reduce"]
            return {size: median(batches[size]) for size in batches}, cluster.bytes_between_racks()

    (ours, our_bytes), (flat, flat_bytes) = run(told=True), run(told=False)
    for size, name in zip(ours, ("4 KiB", "64 KiB", "1 MiB", "64 MiB"), strict=True):
        yield Row(
            f"All-reduce of {name}, two racks joined at {rate_text(ALL_REDUCE_MEGABITS)}",
            f"{ours[size] * 1e3:,.2f} ms",
            f"Racks unknown: {flat[size] * 1e3:,.2f} ms",
            f"{flat[size] / ours[size]:.2f}",
        )
    yield Row(
        "Bytes between the racks in those all-reduces",
        f"{our_bytes / 1e6:,.0f} MB",
        f"Racks unknown: {flat_bytes / 1e6:,.0f} MB",
        f"{flat_bytes / our_bytes:.2f}",
    )

"""Seeded trials of blame: slows one rank or one link of a job, and sees what the job names.

    python3 bench/blame.py [--trials N] [--seed S] [--kinds KIND...] [--healthy-minutes M]

Each trial is a job of `paced_job` on four to six hosts, which are network namespaces whose paths
are all limited to one rate. It needs root. The kinds of trial are:

    rank     one host computes 1.3 to 2 times as long, from the start
    link     one path that the job's ring uses becomes ten times slower
    host     all paths towards one host do, and the job has a spare
    healthy  nothing happens, and nobody may be named

A trial is right if the job's findings name what was slowed, and nothing else.
"""

import argparse
import contextlib
import itertools
import random
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from hosts import Cluster, can_make_hosts
from stint_job import Event, Job

KINDS = ["rank", "link", "host", "healthy"]
TARGET = 0.95
STEP_MS, MEGABITS = 50, 200
PROGRAM = "paced_job --steps 100000000 --state-mib 1 --gradient-kib 256"
# In steps: before the fault, until a job that has named nobody has failed, and for a pace.
WARM_UP, PATIENCE, WINDOW = 30, 200, 10


class ShapedCluster(Cluster):
    """`step_ms` has the compute time of the hosts that differ."""

    def __init__(self, count: int, ranks: int, run_dir: Path, step_ms: dict[str, float]) -> None:
        self.step_ms = step_ms
        super().__init__(count, run_dir, f"-n {ranks} --processes 1", "", {"STINT_CHECKS": "none"})

    def launch(self, name: str) -> None:
        if not self.jobs:
            for one, other in itertools.combinations(self.hosts, 2):
                self.limit_path(one, other, MEGABITS)
        self.program = f"{PROGRAM} --step-ms {self.step_ms.get(name, STEP_MS)}"
        super().launch(name)


@dataclass
class Outcome:
    expected: set[str]
    named: set[str]
    recovery: int | None = None  # Steps from the fault until the old pace is back.


def names(job: Job) -> set[str]:
    def name_of(finding: Event) -> str:
        if finding["check"] == "straggler":
            return f"the rank of {finding['host']}"
        if "paths of" in finding["evidence"]:
            return f"the links of {finding['host']}"
        return "the link " + "-".join(sorted([finding["host"], finding["peer"]]))

    return {name_of(f) for f in job.events("finding") if f["check"] in ("straggler", "link")}


def steps_to_recover(steps: list[Event], fault: int) -> int | None:
    """Until WINDOW steps in a row have a median that is within 5% of the pace before the fault."""
    times = [after["time"] - before["time"] for before, after in itertools.pairwise(steps)]
    usual = statistics.median(times[fault - 2 * WINDOW : fault - 1])
    for end in range(fault + WINDOW + 2, len(times) + 1):
        if TARGET * statistics.median(times[end - WINDOW : end]) <= usual:
            return end - fault
    return None


def slow_down(kind: str, cluster: Cluster, ring: list[str], chance: random.Random) -> str:
    at = chance.randrange(len(ring))
    if kind == "host":
        cluster.limit_port(ring[at], MEGABITS / 10)
        return f"the links of {ring[at]}"
    cluster.limit_path(ring[at], ring[at - 1], MEGABITS / 10)
    return "the link " + "-".join(sorted([ring[at], ring[at - 1]]))


def trial(kind: str, chance: random.Random, run_dir: Path, healthy_s: float) -> Outcome:
    ranks = chance.randint(4, 5)
    step_ms = {}
    if kind == "rank":
        step_ms[f"host{chance.randint(1, ranks)}"] = STEP_MS * chance.uniform(1.3, 2)
    expected = {f"the rank of {host}" for host in step_ms}
    with ShapedCluster(ranks + (kind == "host"), ranks, run_dir, step_ms) as cluster:
        job = cluster.jobs["host1"]

        def made() -> int:
            return len(job.events("step"))

        generation = job.wait_for_training(ranks, step=WARM_UP + chance.randrange(10))
        fault = made()
        slows_links = kind in ("link", "host")
        if slows_links:
            ring = [member["host"] for member in generation["members"]]
            expected.add(slow_down(kind, cluster, ring, chance))

        if kind == "healthy":
            time.sleep(healthy_s)
            job.wait_for_training(ranks, step=made() + 1)

        def is_over() -> bool:
            has_recovered = not slows_links or steps_to_recover(job.events("step"), fault)
            return bool(names(job) and has_recovered) or made() > fault + PATIENCE

        with contextlib.suppress(TimeoutError):
            job.wait_for(is_over, timeout=300)
        recovery = steps_to_recover(job.events("step"), fault) if slows_links else None
        return Outcome(expected, names(job), recovery)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=20, help="of each kind")
    parser.add_argument("--seed", type=int, default=1, help="of the first trial")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--healthy-minutes", type=float, default=0, help="of each healthy trial")
    given = parser.parse_args()
    if not can_make_hosts() or not shutil.which("tc"):
        print("skipped: the hosts need root, nftables and tc")
        return 77

    is_met = True
    for kind in given.kinds:
        right = 0
        for seed in range(given.seed, given.seed + given.trials):
            with tempfile.TemporaryDirectory() as folder:
                chance = random.Random(f"{kind} {seed}")
                outcome = trial(kind, chance, Path(folder), 60 * given.healthy_minutes)
            right += outcome.named == outcome.expected
            line = (
                f"{kind} {seed}: slowed {sorted(outcome.expected)}, named {sorted(outcome.named)}"
            )
            if kind in ("link", "host"):
                back = f"after {outcome.recovery} steps" if outcome.recovery else "never"
                line += f"; back at {TARGET:.0%} of its pace {back}"
            print(line, flush=True)
        share = right / max(given.trials, 1)
        print(f"{kind}: {right} of {given.trials} named rightly, {share:.0%} (target {TARGET:.0%})")
        is_met = is_met and share >= TARGET
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())

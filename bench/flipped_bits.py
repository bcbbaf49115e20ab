"""Flips one bit in each of many seeded runs, and prints the share that stint names rightly.

A trial is right if the run ends with the state of one without faults, and has one finding, which
names the rank and, for a bit of the state, the tensor. With --cost it measures the checksums.
"""

import argparse
import itertools
import random
import sys
import tempfile
from pathlib import Path
from statistics import median

from stint_job import Job

TARGET = 0.95
CHECKS = {"memory": "checksum", "loss_once": "spike"}


def size_of(given: argparse.Namespace) -> dict[str, object]:
    return {"STATE_MIB": given.state_mib, "STEP_MS": given.step_ms, "STINT_STRAGGLER_FACTOR": 0}


def trial(given: argparse.Namespace, fault: str, seed: int) -> bool:
    chance = random.Random(seed)
    rank = chance.randrange(given.ranks)
    # A spike can be told only from 32 earlier steps.
    step = chance.randrange(8, 16) + (32 if fault == "loss_once" else 0)
    with tempfile.TemporaryDirectory() as name:
        env = size_of(given) | {"FAULT": fault, "FAULT_RANK": rank, "FAULT_AT": step, "SEED": seed}
        env |= {"STEPS": step + 3, "ONCE_DIR": Path(name, "once")}
        options = f"-n {given.ranks} --min {given.ranks}"
        with Job(Path(name, "run"), options, "corrupted_job", env) as job:
            status = job.wait(600)
            found = job.events("finding")
    named = [(each["rank"], each["check"]) for each in found]
    is_right = status == 0 and named == [(rank, CHECKS[fault])]
    is_right = is_right and (fault != "memory" or "'moments'" in found[0]["evidence"])
    outcome = "right" if is_right else f"WRONG: status {status}, findings {named}"
    print(f"{fault}, seed {seed}, rank {rank}, after step {step}: {outcome}", flush=True)
    return is_right


def median_step(given: argparse.Namespace, more: dict[str, object]) -> float:
    with tempfile.TemporaryDirectory() as name:
        env = size_of(given) | {"STEPS": 60} | more
        options = f"-n {given.ranks} --min {given.ranks}"
        with Job(Path(name), options, "corrupted_job", env) as job:
            if job.wait(600) != 0:
                raise RuntimeError("a run without faults has failed")
            times = [each["elapsed_s"] for each in job.events("step")][10:]
    return float(median(later - earlier for earlier, later in itertools.pairwise(times)))


def print_cost(given: argparse.Namespace) -> None:
    costs = []
    for _ in range(given.trials):
        on, off = median_step(given, {}), median_step(given, {"STINT_CHECKSUM_BUDGET": 0})
        print(f"a step takes {on * 1e3:.2f} ms with checksums, {off * 1e3:.2f} without", flush=True)
        costs.append(on / off - 1)
    print(f"they cost {median(costs):+.2%} ({min(costs):+.2%} to {max(costs):+.2%})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=40, help="of each fault")
    parser.add_argument("--seed", type=int, default=1, help="the first trial's")
    parser.add_argument("--faults", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--state-mib", type=float, default=64)
    parser.add_argument("--step-ms", type=float, default=100)
    parser.add_argument("--cost", action="store_true", help="time pairs of runs without faults")
    given = parser.parse_args()
    if given.cost:
        print_cost(given)
        return 0
    seeds = range(given.seed, given.seed + given.trials)
    right = {fault: sum(trial(given, fault, seed) for seed in seeds) for fault in given.faults}
    for fault, count in right.items():
        share = count / given.trials
        print(f"{fault}: {count} of {given.trials} named rightly, {share:.0%}; target {TARGET:.0%}")
    return 0 if min(right.values()) >= TARGET * given.trials else 1


if __name__ == "__main__":
    sys.exit(main())

"""Strikes a job on three hosts with seeded faults, and fails at a wrong result, hang or leak."""

import argparse
import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median

from hosts import Cluster, can_make_hosts
from stint_job import BIN, BUILD, ROOT, Event, Job, read_events

HOSTS, RANKS = 3, 6
ENDLESS = "--steps 100000000"
PROGRAMS = {
    "paced": f"paced_job {ENDLESS} --step-ms 5 --state-mib 3 --sharded --checkpoint-every 50",
    "gpt": f"train_gpt {ENDLESS} --data {ROOT}/LICENSE --layers 1 --width 16 --context 16 --batch 7"
    " --checkpoint-every 20 --validate-every 0 --exact --zero",
}
# How often so many servers failed at one moment in StepFun's InfiniteHBD trace (Apache-2.0).
BURSTS = {1: 499, 2: 20, 3: 5, 4: 2, 6: 1, 8: 2}
SIGNS_OF_A_BUG = re.compile(r"error: |Sanitizer|runtime error|killed by signal (?!9\b)|giving up")


class Progress:
    """Follows the event log without reading any of it twice."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "events"
        self.read: Counter[str] = Counter()
        self.generation: Event = {"generation": 0, "members": []}
        self.steps: Counter[int] = Counter()

    def update(self) -> None:
        recent = f"{self.generation['generation']:08}"
        for name in os.listdir(self.folder) if self.folder.exists() else []:
            if name < recent:
                continue
            with (self.folder / name).open("rb") as file:
                file.seek(self.read[name])
                lines, newline, _ = file.read().rpartition(b"\n")
            self.read[name] += len(lines + newline)
            for event in map(json.loads, lines.splitlines()):
                if event["event"] == "step":
                    self.steps[event["generation"]] += 1
                elif event["event"] == "generation":
                    self.generation = max(self.generation, event, key=lambda e: e["generation"])

    def await_full_strength(self, processes: Callable[[], list[int]], timeout: float) -> None:
        deadline, goal = time.monotonic() + timeout, Counter[int]()
        while time.monotonic() < deadline:
            self.update()
            number = self.generation["generation"]
            made = self.steps[number]
            members = sorted(each["pid"] for each in self.generation["members"])
            is_whole = len(members) == RANKS and members == sorted(processes())
            if is_whole and made >= goal.setdefault(number, made + 3):
                return
            time.sleep(0.02)
        raise TimeoutError(f"the job has not trained on all ranks for {timeout:g} s")


def usage_of(pid: int) -> dict[str, int]:
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": int(status["Threads"]),
        "private KiB": int(status["RssAnon"].split()[0]),
    }


class Chaos:
    def __init__(self, cluster: Cluster, seed: int, timeout: float) -> None:
        self.cluster, self.timeout = cluster, timeout
        self.chance = random.Random(seed)
        self.progress = Progress(cluster.run_dir)
        self.struck: Counter[str] = Counter()
        self.usage: list[dict[str, int]] = []
        self.recover()
        # It is frozen and cut off like any other, but never killed, so that a leak would add up.
        self.witness = cluster.jobs["host1"].processes()[0]

    def processes(self) -> list[int]:
        return [pid for job in self.cluster.jobs.values() for pid in job.processes()]

    def recover(self) -> None:
        try:
            self.progress.await_full_strength(self.processes, 60 + 60 * self.timeout)
        finally:
            if found := SIGNS_OF_A_BUG.search(output := self.cluster.output):
                raise AssertionError(output[found.start() :][:3000])

    def strike(self, pid: int, how: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, how)

    def kill(self) -> Callable[[], None] | None:
        victims = [pid for pid in self.processes() if pid != self.witness]
        if victims:
            self.strike(self.chance.choice(victims), signal.SIGKILL)
        return None

    def freeze(self) -> Callable[[], None]:
        pid = self.chance.choice(self.processes())
        self.strike(pid, signal.SIGSTOP)
        return lambda: self.strike(pid, signal.SIGCONT) if pid in self.processes() else None

    def partition(self) -> Callable[[], None]:
        self.cluster.partition([self.chance.choice(list(self.cluster.hosts))])
        return lambda: self.cluster.partition([])

    def lose_host(self) -> Callable[[], None]:
        name = self.chance.choice(list(self.cluster.hosts)[1:])
        self.cluster.cut_power(name)

        def repair() -> None:
            self.cluster.partition([])
            if self.cluster.jobs[name].launcher.poll() is not None:
                self.cluster.launch(name)

        return repair

    def burst(self, most: int) -> None:
        """A third of the bursts are followed by another fault, during the recovery."""
        size = self.chance.choices(list(BURSTS), list(BURSTS.values()))[0]
        gaps = [0.0] * size + [self.chance.uniform(0, 0.1)] * (self.chance.random() < 1 / 3)
        kinds = [self.kill, self.freeze, self.partition, self.lose_host]
        repairs = []
        for gap in gaps[:most]:
            time.sleep(gap)
            fault = self.chance.choices(kinds, [11, 4, 3, 2])[0]
            self.struck[fault.__name__] += 1
            if repair := fault():
                repairs.append(repair)
        for repair in repairs:
            time.sleep(self.chance.uniform(0.1, 2.5) * self.timeout / len(repairs))
            repair()

    def run(self, faults: int) -> None:
        while (left := faults - self.struck.total()) > 0:
            self.burst(left)
            self.recover()
            self.usage.append(usage_of(self.witness))


def check_growth(usage: list[dict[str, int]], with_memory: bool) -> None:
    """Links outlive generations, so a process may come to have three with each peer.

    A coordinator has one more thread, and 5 MiB more. Medians leave out what is held briefly.
    """
    slack = {"descriptors": 3 * RANKS, "threads": 1, "private KiB": 8192}
    third = max(1, len(usage) // 3)
    for name, allowed in slack.items():
        early, late = (
            median(each[name] for each in part) for part in (usage[:third], usage[-third:])
        )
        print(f"{name}: {early:g} in the first third, and {late:g} in the last")
        if late > early + allowed and (with_memory or name != "private KiB"):
            raise AssertionError(f"the {name} have grown")


def last_checkpoint(run_dir: Path, step: int | None = None) -> tuple[int, dict[str, bytes]]:
    """Its step, and its whole tensors."""
    listed = subprocess.check_output([BIN / "stint", "checkpoint", "list", run_dir, "--json"])
    found = [each for each in json.loads(listed) if step in (None, each["step"])][-1]
    out = run_dir / "exported"
    subprocess.check_output([BIN / "stint", "checkpoint", "export", found["path"], out])
    return found["step"], {file.name: file.read_bytes() for file in out.iterdir()}


def compare_with_a_calm_run(run_dir: Path, calm_dir: Path) -> None:
    step, weights = last_checkpoint(run_dir)
    program = PROGRAMS["gpt"].replace("--checkpoint-every 20", f"--checkpoint-every {step}")
    with Job(calm_dir, "-n 1", program.removesuffix(" --zero")) as job:
        job.wait_for(lambda: list(calm_dir.glob("checkpoints/*/manifest.json")), 3600)
    if last_checkpoint(calm_dir, step)[1] != weights:
        raise AssertionError(f"the weights at step {step} are not those of an undisturbed run")
    print(f"the weights at step {step} are those of one undisturbed rank")


def main() -> int:
    parser = argparse.ArgumentParser(prog="bench/run-chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1, help="chooses the faults, but not the races")
    parser.add_argument("--program", choices=PROGRAMS, default="gpt")
    parser.add_argument("--heartbeat-timeout", type=float, default=0.6)
    parser.add_argument("--scratch", type=Path, default=BUILD, help="a failed run stays here")
    parser.add_argument("--sanitized", action="store_true", help="a sanitizer's memory may grow")
    given = parser.parse_args()
    if not can_make_hosts():
        parser.error("it needs root, and nftables")

    # Otherwise each of glibc's arenas comes to keep a freed buffer, which looks like a leak.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 * 1024)
    folder = Path(tempfile.mkdtemp(prefix="chaos-", dir=given.scratch))
    print(f"the run is in {folder}", flush=True)
    timeout = given.heartbeat_timeout
    options = f"-n {RANKS} --processes {RANKS // HOSTS} --heartbeat-timeout {timeout}"
    with Cluster(HOSTS, folder / "run", options, PROGRAMS[given.program]) as cluster:
        chaos = Chaos(cluster, given.seed, timeout)
        chaos.run(given.faults)
        cluster.jobs["host1"].wait_for(lambda: list(folder.glob("run/checkpoints/*/manifest.json")))
    events = read_events(folder / "run")
    print("faults:", dict(chaos.struck))
    print("restores:", dict(Counter(e["source"] for e in events if e["event"] == "restore")))
    check_growth(chaos.usage, not given.sanitized)
    if given.program == "gpt":
        compare_with_a_calm_run(folder / "run", folder / "calm")
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())

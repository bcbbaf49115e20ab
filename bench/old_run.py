"""Measures the commands that read a run's log, on a synthetic log of a million steps."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from rows import HEADING, Row, Workbench, spread
from stint_job import BIN, BUILD

PAGE_BYTES = 4 << 20
MOST_MIB = 100


class SyntheticLog:
    """Writes the events of a job that is launched three times and has a fault now and then. Every
    fifth fault takes the coordinator and goes back to a checkpoint. The steps are a second long."""

    def __init__(self, run_dir: Path, ranks: int) -> None:
        self.folder = run_dir / "events"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.ranks, self.generation, self.now = ranks, 0, 1.75e9
        self.step = self.saved = self.pages = self.first_pid = 0
        self.started = self.restored = self.now
        self.random = random.Random(1)
        self.writer = self.token()
        self.lines: list[str] = []

    def write(self, steps: int, generations: int) -> None:
        for index in range(generations):
            is_launch = index % -(-generations // 3) == 0
            if is_launch:
                self.launch()
            else:
                self.fault(takes_coordinator=index % 5 == 0)
            self.train(until=steps * (index + 1) // generations, is_launch=is_launch)

    def token(self) -> str:
        return f"{self.random.getrandbits(64):016x}"

    def log(self, name: str, **fields: object) -> None:
        event = {"event": name, "generation": self.generation, "time": self.now} | fields
        self.lines.append(json.dumps(event, separators=(",", ":"), sort_keys=True) + "\n")

    def end_page(self, generation: int, writer: str) -> None:
        name = f"{generation:08}-{writer}.{self.pages:06}.jsonl"
        (self.folder / name).write_text("".join(self.lines))
        self.lines, self.pages = [], self.pages + 1

    def member(self, rank: int) -> dict[str, object]:
        return {"rank": rank, "host": f"node{rank // 4:04}", "pid": self.first_pid + rank}

    def launch(self) -> None:
        self.now += 60
        self.started, self.step, self.writer = self.now, self.saved, self.token()
        self.first_pid += self.ranks
        for rank in range(self.ranks):
            self.log("admission", generation=0, status="admitted", **self.member(rank))
            self.end_page(0, self.token())
        self.now += 20

    def fault(self, takes_coordinator: bool) -> None:
        self.now += 0.5
        culprit = 0 if takes_coordinator else self.random.randrange(self.ranks)
        self.log("fault", cause="process died", culprits=[self.member(culprit)])
        self.step = self.saved if takes_coordinator else max(self.saved, self.step - 3)
        if takes_coordinator:
            self.writer = self.token()

    def train(self, until: int, is_launch: bool) -> None:
        self.generation += 1
        self.now += 0.25
        members = [self.member(rank) for rank in range(self.ranks)]
        size = {"wanted": self.ranks}
        self.log("generation", members=members, host="node0000", started=self.started, **size)
        self.now += 2
        link = {"previous": self.generation - 1, "since_previous_s": self.now - self.restored}
        self.log(
            "restore",
            step=self.step,
            source="checkpoint" if self.step == self.saved else "snapshot",
            **size | {"ranks": self.ranks, "seconds": 2.0, "seated_s": 2.0, "peak_flops": 2.5e15},
            **({} if is_launch else link),
        )
        self.restored = self.now
        while self.step < until:
            self.make_step()
            if len(self.lines) * 200 > PAGE_BYTES:
                self.end_page(self.generation, self.writer)
        self.end_page(self.generation, self.writer)

    def make_step(self) -> None:
        self.step += 1
        self.now += 0.95 + 0.1 * self.random.random()
        self.log(
            "step",
            step=self.step,
            elapsed_s=round(self.now - self.restored, 6),
            loss=2 + self.random.random(),
            flops=1e15 * self.ranks,
            compute_s=round(0.8 + 0.05 * self.random.random(), 6),
            waiting_s=round(0.02 * self.random.random(), 6),
            blocked_s=round(0.001 * self.random.random(), 6),
        )
        if self.step % 300 == 0:
            self.log("checkpoint", step=self.step, status="staged", blocked_s=0.01)
        if self.step % 300 == 20 and self.step > 300:
            self.saved = self.step - 20
            self.log("checkpoint", step=self.saved, status="durable", seconds=20.0)
        if self.step % 1000 == 0:
            self.log("validation", step=self.step, loss=2 + self.random.random())


def cost_of(program: str, *arguments: object) -> tuple[float, float]:
    """The seconds of processor time and the peak MiB of one call."""
    with tempfile.NamedTemporaryFile("r") as usage:
        timed = ["time", "--format=%U %S %M", f"--output={usage.name}", BIN / program, *arguments]
        subprocess.run(list(map(str, timed)), stdout=subprocess.DEVNULL, check=True)
        user, system, kib = map(float, usage.read().split())
    return user + system, kib / 1024


def old_run(bench: Workbench, steps: int = 1_000_000, ranks: int = 4608) -> Iterator[Row]:
    def row(measure: str, *command: object, seconds: float = 0, program: str = "stint") -> Row:
        times, peaks = zip(*(cost_of(program, *command) for _ in range(bench.rounds)), strict=True)
        return Row(
            measure,
            f"{spread(list(times), 's', digits=2)}, {max(peaks):.0f} MiB",
            target=f"at most {f'{seconds} s and ' if seconds else ''}{MOST_MIB} MiB",
            met=max(peaks) <= MOST_MIB and (not seconds or median(times) <= seconds),
        )

    # `stint status` needs the generation records of a real job.
    run = bench.finished_job("-n 1", "paced_job --steps 1 --step-ms 0 --state-mib 0.01").run_dir
    shutil.rmtree(run / "events")
    SyntheticLog(run, ranks).write(steps, generations=60)
    yield row(f"`stint report` after {steps:,} steps", "report", run, seconds=3)
    for flag in "--html", "--trace", "--csv":
        yield row(f"With `{flag}`", "report", run, flag, "/dev/null")
    yield row("With `--json --series`", "report", run, "--json", "--series")
    yield row("`stint plan --from-run`", "plan", "--gpus=64", "--mtbf-days=9", "--from-run", run)
    yield row("`stint status` without a summary", "status", run)
    for _ in range(2):  # The second finds that the launches' files have stopped growing.
        cost_of("log_summary_bench", run, 120)
    yield row("`stint status`", "status", run, seconds=0.1)
    yield row("The job's update of the summary", run, 0, program="log_summary_bench")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=4608)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path, default=BUILD)
    given = parser.parse_args()

    print(HEADING, flush=True)
    all_met = True
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        for row in old_run(Workbench(Path(scratch), given.rounds), given.steps, given.ranks):
            print(row, flush=True)
            all_met &= row.met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())

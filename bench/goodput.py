"""Goodput under kills beside the peers, timed from outside, and what a job costs without faults."""

import json
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mean, median

from contenders import RANKS, Contender, Step, Stint, Torchft, Torchrun, steps_after
from rows import Row, Workbench, spread
from stint_job import Job, stint_json

KILLS, CALM_S = 5, 15


def next_step(job: Contender, is_whole: bool = False) -> Step:
    """The first from now on. With `is_whole`, once ten in a row have had all ranks."""
    since = time.time()
    while time.time() < since + 300:
        later = [each for each in job.steps() if each.time > since]
        if later and not is_whole:
            return later[0]
        if [each.ranks for each in later[-10:]] == [RANKS] * 10:
            return later[-1]
        job.wait(0.3)
    raise TimeoutError(f"{type(job).__name__} makes no progress")


def seconds_a_step(first: Step, last: Step) -> float:
    return (
        (last.time - first.time) / (last.number - first.number)
        if last.number > first.number
        else float("inf")
    )


def calm_pace(job: Contender) -> float:
    first = next_step(job, is_whole=True)
    job.wait(CALM_S)
    return seconds_a_step(first, next_step(job))


@dataclass
class Result:
    paces: list[float] = field(default_factory=list)  # Before and after each series of kills.
    series: dict[int, list[float]] = field(default_factory=dict)  # By the seconds between kills.
    pauses: list[float] = field(default_factory=list)  # From a kill to the next committed step.

    def goodput(self, period: int) -> float:
        return median(self.series[period])

    def shown(self, period: int) -> str:
        low, high = min(self.series[period]), max(self.series[period])
        return f"{self.goodput(period):.1%}" + (f" ({low:.1%} to {high:.1%})" if low < high else "")


def contest(job: Contender, *periods: int) -> Result:
    with job:
        result = Result([calm_pace(job)])
        for period in periods:
            first, kills = next_step(job), []
            for turn in range(KILLS):
                job.wait(first.time + (turn + 0.5) * period - time.time())
                os.kill(job.victim(turn), signal.SIGKILL)
                kills.append(time.time())
            job.wait(first.time + KILLS * period - time.time())
            faulty = seconds_a_step(first, next_step(job))
            result.paces.append(calm_pace(job))
            result.series.setdefault(period, []).append(mean(result.paces[-2:]) / faulty)
        steps = job.steps()
    result.pauses = [steps_after(steps, moment)[0].time - moment for moment in kills]
    return result


def agreement(measure: str, figure: float, stopwatch: float, points: int) -> Row:
    gap = 100 * abs(figure - stopwatch)
    return Row(
        measure,
        f"{figure:.1%}",
        f"stopwatch: {stopwatch:.1%}",
        f"{gap:.1f} points apart",
        f"at most {points}",
        gap <= points,
    )


def ledger_row(job: Stint, result: Result) -> Row:
    last = job.steps()[-1]
    stopwatch = last.number * mean(result.paces) / (last.time - job.began)
    return agreement(
        "The ledger's goodput over that run",
        stint_json("report", job.folder)["goodput"],
        stopwatch,
        1,
    )


def plan_row(costs_from: Stint, period: int, measured: float) -> Row:
    kills = [
        {"node_id": turn, "event_time": (turn + 0.5) * period / 86_400, "event_type": kind}
        for turn in range(KILLS)
        for kind in ("fault_start", "fault_end")
    ]
    trace = costs_from.folder / "trace.json"
    trace.write_text(json.dumps(kills))
    flags = f"--gpus={RANKS} --gpus-per-host=1 --trace-hosts={RANKS} --spares=0 --save=0"
    days = f"--trace-days={KILLS * period / 86_400}"
    found = stint_json(
        "plan", *flags.split(), days, "--faults", trace, "--from-run", costs_from.folder
    )
    return agreement(f"`stint plan` for a kill every {period} s", found["goodput"], measured, 2)


def goodput(bench: Workbench) -> Iterator[Row]:
    folder = bench.folder
    short = [10] * bench.rounds  # The machine's drift can outweigh the kills of one such series.
    job = Stint(folder())
    ours = contest(job, *short, 60)
    yield ledger_row(job, ours)
    trial = Stint(folder())
    contest(trial, 3)
    yield plan_row(trial, 10, ours.goodput(10))
    sharded = contest(Stint(folder(), flags="--sharded"), *short)
    yield Row(
        "Goodput, `--sharded`, a kill every 10 s",
        sharded.shown(10),
        target="94%",
        met=sharded.goodput(10) >= 0.94,
    )
    peers = {kind.__name__.lower(): contest(kind(folder()), 10, 60) for kind in (Torchft, Torchrun)}
    for period, target in ((60, 0.995), (10, 0.97)):
        theirs = {name: each.goodput(period) for name, each in peers.items()}
        yield Row(
            f"Goodput, a kill every {period} s",
            ours.shown(period),
            ", ".join(f"{name}: {share:.1%}" for name, share in theirs.items()),
            target=f"{target:.1%}, and above both",
            met=ours.goodput(period) >= max(target, *theirs.values()),
        )
    for name, least in (("torchft", 1), ("torchrun", 50)):
        ratio = median(peers[name].pauses) / median(ours.pauses)
        yield Row(
            "Kill to next committed step",
            spread(ours.pauses, "ms", 1e3),
            f"{name}: " + spread(peers[name].pauses, "ms", 1e3),
            f"{ratio:.1f} times sooner",
            f"more than {least}",
            ratio > least,
        )
    yield Row(
        "A step without faults",
        spread(ours.paces, "ms", 1e3, 1),
        ", ".join(f"{name}: {spread(each.paces, 'ms', 1e3, 1)}" for name, each in peers.items()),
    )


def loop_step(bench: Workbench, ranks: int, arguments: str, env: dict[str, int]) -> float:
    with Job(bench.folder(), f"-n {ranks}", f"bare_loop {arguments}", env) as job:
        job.wait()
        return float(job.output.splitlines()[-1])


def commit(bench: Workbench) -> Iterator[Row]:
    """Steps without work show a commit's cost, with its checks, free of a long step's noise."""
    rounds = [
        [loop_step(bench, 2, f"{way} 20000 0", {}) for way in ("job", "bare")]
        for _ in range(bench.rounds)
    ]
    ours, theirs = (list(each) for each in zip(*rounds, strict=True))
    share = (median(ours) - median(theirs)) / 0.1
    yield Row(
        "A step without work, 2 ranks",
        spread(ours, "ms", 1e3, 3),
        "bare loop: " + spread(theirs, "ms", 1e3, 3),
        f"{share:+.2%} of 100 ms",
        "under 0.5%",
        share < 0.005,
    )


def overhead(bench: Workbench) -> Iterator[Row]:
    unwatched = {"STINT_MONITOR_INTERVAL": 0, "STINT_STRAGGLER_FACTOR": 0}

    def mean_step(way: str, env: dict[str, int]) -> float:
        return loop_step(bench, RANKS, f"{way} 60 100", env)

    rounds = [
        (mean_step("job", {}), mean_step("bare", {}), mean_step("job", unwatched))
        for _ in range(bench.rounds)
    ]
    ours, *others = (list(each) for each in zip(*rounds, strict=True))
    for (measure, name), theirs in zip(
        [("`job`", "bare loop"), ("monitoring", "without it")], others, strict=True
    ):
        cost = median(ours) / median(theirs) - 1
        yield Row(
            f"Cost of {measure}, {RANKS} ranks",
            spread(ours, "ms", 1e3, 2),
            f"{name}: " + spread(theirs, "ms", 1e3, 2),
            f"{cost:+.2%}",
            "under 1%",
            cost < 0.01,
        )

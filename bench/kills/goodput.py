"""Goodput under kills, timed from outside, and what a job costs without faults."""

import itertools
import json
import math
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median, stdev

from kills.contenders import RANKS, Contender, Step, Stint, Workload, steps_after
from kills.costs import KillCost, kill_costs
from rows import Row, Workbench, spread
from stint_job import Job, stint_json

KILLS, CALM_S = 5, 15


def next_step(job: Contender, is_whole: bool = False) -> Step:
    """The first from now on. With `is_whole`, once ten in a row have had all ranks."""
    since = time.time()
    while time.time() < since + 120:
        later = [each for each in job.steps() if each.time > since]
        if later and not is_whole:
            return later[0]
        if [each.ranks for each in later[-10:]] == [job.work.ranks] * 10:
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
    kills: dict[int, list[float]] = field(default_factory=dict)  # By the seconds between them.
    steps: list[Step] = field(default_factory=list)

    def costs(self, period: int | None = None) -> list[KillCost]:
        """Of all kills, or of those that were so far apart."""
        kills = sorted(itertools.chain(*self.kills.values()))
        costs = dict(zip(kills, kill_costs(self.steps, kills, RANKS), strict=True))
        return [costs[kill] for kill in (self.kills[period] if period else kills)]

    def goodput(self, period: int) -> float:
        return 1 - mean(each.lost for each in self.costs(period)) / period

    def shown(self, period: int) -> str:
        error = standard_error([each.lost / period for each in self.costs(period)])
        return f"{self.goodput(period):.2%} ± {100 * error:.2f}"


def standard_error(samples: list[float]) -> float:
    return float(stdev(samples) / len(samples) ** 0.5)


def kill_in_step(job: Contender, turn: int, pace: float, how: int = signal.SIGKILL) -> float:
    """Gives the time. A series' kills are spread evenly over a step, as random ones would be."""
    victim, last = job.victim(turn), job.steps()[-1]
    ahead = math.ceil((time.time() - last.time) / pace) + (turn + 0.5) / KILLS
    job.wait(last.time + ahead * pace - time.time())
    moment = time.time()
    os.kill(victim, how)
    return moment


def contest(job: Contender, *periods: int) -> Result:
    with job:
        result = Result([calm_pace(job)])
        for period in periods:
            first, kills = next_step(job), result.kills.setdefault(period, [])
            for turn in range(KILLS):
                job.wait(first.time + (turn + 0.5) * period - time.time())
                kills.append(kill_in_step(job, turn, result.paces[-1]))
            job.wait(first.time + KILLS * period - time.time())
            result.paces.append(calm_pace(job))
        result.steps = job.steps()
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
    """The stopwatch follows the machine's drift, which the ledger counts as slow steps."""
    first, last = result.steps[0], result.steps[-1]
    lost = first.time - result.paces[0] - job.began + sum(each.lost for each in result.costs())
    report = stint_json("report", job.folder)
    return agreement(
        "The ledger's goodput over that run, with its slow steps",
        report["goodput"] + report["badput"]["slow_steps"] / report["allocated"],
        1 - lost / (last.time - job.began),
        1,
    )


def loss_row(ours: Result, baseline: Result | None) -> Row:
    def shown(samples: list[float]) -> str:
        return f"{1e3 * mean(samples):.0f} ms ± {1e3 * standard_error(samples):.0f}"

    measure = "Time lost for each kill, beyond the interrupted step"
    lost = [each.beyond for each in ours.costs(10)]
    if baseline is None:
        return Row(measure, shown(lost), target="not judged without STINT_BASELINE_BUILD")
    before = [each.beyond for each in baseline.costs(10)]
    return Row(
        measure,
        shown(lost),
        "baseline: " + shown(before),
        f"{mean(lost) / mean(before):.2f} times",
        "at most a third",
        mean(lost) <= mean(before) / 3,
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
    short = [10] * bench.rounds
    job = Stint(folder())
    ours = contest(job, *short)
    yield ledger_row(job, ours)
    build = os.environ.get("STINT_BASELINE_BUILD")  # Of the version to compare with.
    baseline = Workload(programs=Path(build, "bin").resolve()) if build else None
    yield loss_row(ours, contest(Stint(folder(), baseline), *short) if baseline else None)
    trial = Stint(folder())
    contest(trial, 3)
    yield plan_row(trial, 10, ours.goodput(10))
    for name, options, flags, target in (
        ("", "", "", 0.99),
        (", with a spare", "--spares 1", "", 0.992),
        (", `--sharded`", "", "--sharded", 0.988),
    ):
        variant = contest(Stint(folder(), options=options, flags=flags), *short) if name else ours
        yield Row(
            f"Goodput, a kill every 10 s{name}",
            variant.shown(10),
            target=f"{target:.1%}",
            met=variant.goodput(10) >= target,
        )


def joining(bench: Workbench) -> Iterator[Row]:
    """The step in which a replacement joins, against the same compute without any healing."""
    work = Workload(step_s=1, state_mib=1024)

    def delays(flags: str) -> list[float]:
        """By how much each such step is longer than those after it."""
        found = []
        between_hosts = {"STINT_HEALING_GBIT_PER_S": 16}
        with Stint(bench.folder(), work, "--checkpoint-every 0", flags, between_hosts) as job:
            next_step(job, is_whole=True)
            for turn in range(bench.rounds):
                kill = time.time()
                os.kill(job.victim(turn), signal.SIGKILL)
                while sum(each.ranks == RANKS and each.time > kill for each in job.steps()) < 8:
                    next_step(job)
                steps = job.steps()
                joined = next(each for each in steps_after(steps, kill) if each.ranks == RANKS)
                before = steps[steps.index(joined) - 1]
                found.append(joined.time - before.time - seconds_a_step(steps[-5], steps[-1]))
        return found

    ours, waiting = delays(""), delays("--even-shares")
    further_compute = work.step_s / (RANKS - 1)  # Of those that do the newcomer's share too.
    for measure, samples, is_judged in (
        ("The others' pause when a replacement joins", [s - further_compute for s in ours], True),
        ("The same with their further compute", ours, False),
    ):
        ratio = median(samples) / median(waiting)
        yield Row(
            measure,
            spread(samples, "ms", 1e3),
            "`--even-shares`: " + spread(waiting, "ms", 1e3),
            f"{ratio:.2f}",
            "at most 0.1" if is_judged else "",
            not is_judged or ratio <= 0.1,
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
            "under 0.5%",
            cost < 0.005,
        )

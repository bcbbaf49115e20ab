"""Tests stint on this host's GPUs, in at most 8 minutes."""

import argparse
import contextlib
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from kit.host import Host, prepare_host
from kit.output import Output
from kit.parts import all_parts
from kit.processes import exit_on_signals
from kit.schedule import run_parts
from kit.supervisor import STOP_SECONDS, Result
from kit.verdicts import Verdict

# The parts' share of the 8 minutes. The rest is for stopping the last, and for keeping its logs.
SECONDS = 8 * 60 - STOP_SECONDS - 6
CORES_FOR_A_PART = 4
MOST_AT_ONCE = 4
FAILED, SKIPPED = 1, 77


def command_line() -> argparse.ArgumentParser:
    names = [each.name for each in all_parts(doubles=False)]
    parser = argparse.ArgumentParser(prog="stint-kit/run", description=__doc__)
    parser.add_argument("--doubles", action="store_true", help="run over test doubles, not a GPU")
    parser.add_argument(
        "--only",
        action="extend",
        nargs="+",
        choices=names,
        metavar="NAME",
        help=f"the parts to run, of: {' '.join(names)}",
    )
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="for the results and the logs"
    )
    return parser


def obstacle(host: Host) -> Verdict | None:
    """The verdict of every part on a host where none can run."""
    if host.problem:
        return Verdict("fail", host.problem)
    return None if host.gpus else Verdict("skipped", "there is no GPU")


def main() -> int:
    deadline = time.monotonic() + SECONDS
    parser = command_line()
    given = parser.parse_args()
    try:
        output = Output(given.out)
    except OSError as problem:
        parser.error(f"cannot write to {given.out}: {problem.strerror}")
    exit_on_signals()
    host = prepare_host()
    output.set_versions(host.versions)
    parts = all_parts(given.doubles, host.gpus)
    if given.only:
        parts = [each for each in parts if each.name in given.only]

    if not given.doubles and (verdict := obstacle(host)):
        for each in parts:
            output.add(Result(each.name, verdict))
        print(f"{verdict.status}: {verdict.detail}")
        return FAILED if verdict.status == "fail" else SKIPPED

    names: dict[str, list[str]] = {"pass": [], "fail": [], "skipped": []}
    label = "over the doubles, not a GPU: " if given.doubles else ""
    at_once = min(MOST_AT_ONCE, len(os.sched_getaffinity(0)) // CORES_FOR_A_PART)
    with contextlib.closing(run_parts(parts, deadline - time.monotonic(), at_once)) as results:
        for result in results:
            verdict = replace(result.verdict, detail=label + result.verdict.detail)
            output.add(replace(result, verdict=verdict))
            names[verdict.status].append(result.name)
            line = f"{verdict.status:<7} {result.name} ({result.seconds:.0f} s): {verdict.detail}"
            print(line, flush=True)
    if names["fail"] and all(each.startswith("bench_") for each in names["fail"]):
        print("Only benchmarks failed. A missed target tells of stint's speed, not of the host.")
    if names["skipped"]:
        print("To try the skipped parts again: --only", *names["skipped"])
    return FAILED if names["fail"] else 0


if __name__ == "__main__":
    sys.exit(main())

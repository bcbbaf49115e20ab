"""Measures the GPU path beside bare CUDA, bare NCCL and PyTorch, and holds it to its targets.

The programs are those of $STINT_BUILD_DIR/bin, and PyTorch is that of the interpreter in
$STINT_PEER_PYTHON. The status is 1 if a target is missed, and 77 if there is no GPU.
"""

import argparse
import contextlib
import json
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpu_suite import gpu_rows
from gpu_suite.host import Finding, GpuHost, TooSmallError
from gpu_suite.recovery import CASES, PARTS, recovery, simulate, simulated_costs
from rows import HEADING, Row, Workbench, publish
from stint_job import count_gpus

SKIPPED = 77
SIMULATED_HEADING = "\n".join(
    [
        "| Simulated case | World | Next step | "
        + " | ".join(part.capitalize() for part in PARTS)
        + " | All ranks |",
        "|---" * (len(PARTS) + 4) + "|",
    ]
)


class Measure(NamedTuple):
    title: str
    target: str
    run: Callable[[GpuHost], Finding]


class Result(NamedTuple):
    entry: dict[str, Any]  # For --json.
    line: str  # Of the table.


def measures(wanted: list[str]) -> dict[str, Measure]:
    return {
        "snapshot": Measure(
            "An 8 GiB snapshot",
            "at least 95%",
            lambda host: gpu_rows.snapshot(host, with_steps="step_beside_snapshot" in wanted),
        ),
        "step_beside_snapshot": Measure(
            "A 1 s step of GEMMs beside it", "at most +1%", gpu_rows.step_beside_snapshot
        ),
        "save_stall": Measure("The stall of an 8 GiB save", "at most 0.1", gpu_rows.save_stall),
        "job_step": Measure("A 100 ms step inside a job", "at most +0.5%", gpu_rows.job_step),
        "enqueue": Measure(
            "The host's time to queue a collective", "at most +10 µs", gpu_rows.enqueue
        ),
        "recovery": Measure("Kill to next committed step", "at most 0.5", recovery),
        "train_gpt": Measure("`train_gpt` at 124M parameters", "above 1", gpu_rows.train_gpt),
    }


def attempt(measure: Measure, host: GpuHost) -> Finding:
    """A measure that fails has missed its target, and the others still run."""
    try:
        return measure.run(host)
    except TooSmallError as problem:
        return Finding(str(problem))
    except Exception as problem:
        traceback.print_exc()
        return Finding(f"it failed: {problem}", met=False)


def measured(host: GpuHost, wanted: list[str]) -> Iterator[Result]:
    for name in wanted:
        measure, begun = measures(wanted)[name], time.monotonic()
        found = attempt(measure, host)
        status = {True: "met", False: "missed", None: "skipped"}[found.met]
        if host.rehearse:
            status = "rehearsed" if found.peer else status
            found = Finding(found.method)
        cells = found.ours, found.peer, found.ratio
        facts = [*cells, f"the target is {measure.target}" if found.ratio else "", found.method]
        entry = {"measure": name, "status": status, "detail": "; ".join(filter(None, facts))}
        print(f"{name}: {status} in {time.monotonic() - begun:.0f} s: {found.method}")
        row = Row(measure.title, *cells, measure.target, status != "missed")
        yield Result(entry | found.figures, str(row))


def simulated(bench: Workbench, wanted: list[str]) -> Iterator[Result]:
    costs = ", ".join(f"{name}={cost}" for name, cost in simulated_costs().items())
    for name in wanted:
        case = CASES[name]
        found = simulate(case, bench.folder())
        times = found.next_step, *found.parts.values(), found.all_ranks
        cells = [case.title, found.origin, *("" if t is None else f"{t:.2f} s" for t in times)]
        entry = {
            "measure": name,
            "status": "simulated",
            "detail": f"simulated over the doubles with {costs}: {case.title}, {case.ranks} ranks",
            "origin": found.origin,
            "stint_s": found.next_step,
            "parts_s": found.parts,
            "all_ranks_s": found.all_ranks,
        }
        yield Result(entry, f"| {' | '.join(cells)} |")


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--rehearse", action="store_true", help="run small, over the test doubles")
    mode.add_argument(
        "--simulate", action="store_true", help="time recoveries over doubles with NCCL's costs"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="NAME",
        help=f"of {', '.join(measures([]))}; with --simulate, of {', '.join(CASES)}",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path, help="a folder with room for 1 GiB")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--write", action="store_true", help="fill in docs/performance.md")
    given = parser.parse_args()
    names = list(CASES if given.simulate else measures([]))
    if unknown := [name for name in given.only or [] if name not in names]:
        parser.error(f"--only takes {', '.join(names)}, not {unknown[0]}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    if given.scratch and not given.scratch.is_dir():
        parser.error(f"--scratch {given.scratch} is not a folder")
    if given.write and (given.only or given.rehearse):
        parser.error("--write needs a whole run, without --only or --rehearse")
    given.only = given.only or names
    return given


def main() -> int:
    given = read_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no job outlives this.
    gpus = 1 if given.rehearse or given.simulate else count_gpus()
    if gpus == 0:
        print("[]" if given.json else "skipped: there is no GPU")
        return SKIPPED

    suite, heading = ("simulated", SIMULATED_HEADING) if given.simulate else ("gpu", HEADING)
    output, results = sys.stdout, []
    # Progress, and the output of a job that has failed, go to stderr.
    with (
        tempfile.TemporaryDirectory(dir=given.scratch) as scratch,
        contextlib.redirect_stdout(sys.stderr),
    ):
        host = GpuHost(Path(scratch), given.rounds, gpus, given.rehearse)
        table = sys.stderr if given.json else output
        print(heading, file=table, flush=True)
        for result in (simulated if given.simulate else measured)(host, given.only):
            print(result.line, file=table, flush=True)
            results.append(result)
    if given.json:
        print(json.dumps([each.entry for each in results]))
    if given.write:
        publish(suite, [each.line for each in results], heading)
    return int(any(each.entry["status"] == "missed" for each in results))


if __name__ == "__main__":
    sys.exit(main())

"""What grows with a job's ranks and tensors. Start it with bench/run-scale."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from rows import HEADING, Row, Workbench, publish, spread
from stint_job import BIN, BUILD

MIB = 1 << 20
SAVES = ["first save", "second save", "save with retention", "finish"]


def output_of(program: str, *words: object) -> Any:
    command = [str(each) for each in (BIN / program, *words)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def at_most(measure: str, ours: str, base: str, ratio: float, limit: float) -> Row:
    return Row(measure, ours, base, f"{ratio:.2f}", f"at most {limit:g}", ratio <= limit)


def within_a_second(measure: str, seconds: float, detail: str) -> Row:
    return Row(measure, f"{seconds:.2f} s, modelled{detail}", target="1 s", met=seconds <= 1)


class Bench(Workbench):
    def __init__(self, scratch: Path, given: argparse.Namespace) -> None:
        super().__init__(scratch, given.rounds)
        self.given = given

    def phases(self, ranks: int) -> dict[str, Any]:
        found = output_of("scale_bench", "--json", "--ranks", ranks, *self.given.scale_options)
        if self.given.keep:
            (self.given.keep / f"scale-{ranks}.json").write_text(json.dumps(found))
        return {each["name"]: each for each in found["phases"]}

    def ranks(self) -> Iterator[Row]:
        """The reference job at a tenth of its ranks and at all. A wrong byte fails the program."""
        many = self.given.ranks
        few = round(many / 40) * 4
        tenth, whole = self.phases(few), self.phases(many)
        checked = sum(whole[name]["checked_bytes"] for name in ("start", "heal", "resume"))
        yield Row(
            f"{many:,} ranks start, save, lose a rack, heal, and resume on"
            f" {whole['resume']['ranks']:,}",
            f"all {checked:,} bytes are right; healed from {whole['heal']['source']}",
            target="right to the byte",
        )
        for phase in ("start", "heal", "second save", "resume"):
            for what, measure, unit, scale in [
                ("processor time", "processor_s", "ms", 1e3),
                ("peak heap", "peak_heap_bytes", "MiB", 1 / MIB),
            ]:
                ours, base = (each[phase][measure] for each in (whole, tenth))
                yield at_most(
                    f"The median rank's {what}: {phase}, {many:,} ranks",
                    f"{ours['median'] * scale:,.1f} {unit};"
                    f" the coordinator's {ours['coordinator'] * scale:,.1f}",
                    f"{few:,} ranks: {base['median'] * scale:,.1f} {unit}",
                    ours["median"] / base["median"],
                    2,
                )
        yield within_a_second(
            f"From the last shard to a complete checkpoint, {many:,} ranks",
            max(whole[name]["modelled_completion_s"] for name in SAVES),
            f"; {whole['save without a job']['modelled_completion_s']:.2f} s without a job",
        )
        heal = whole["heal"]
        yield within_a_second(
            f"From a kill to a restored state, {many:,} ranks",
            heal["modelled_recovery_s"],
            f"; {heal['chain']['modelled_s']:.2f} s of that follow the regrouping",
        )

    def load_plan(self) -> Iterator[Row]:
        """Each sample is a fresh process, and the two take turns. stint also reads the tensors."""
        tensors, writers = 1000, self.given.writers
        folder = self.folder()
        output_of("many_tensors_bench", "write", folder, tensors, writers)
        self.peer("load_plan_peer.py", action="write", tensors=tensors, writers=writers)
        ours, theirs = [], []
        for _ in range(self.rounds):
            ours.append(output_of("many_tensors_bench", "load", folder, tensors, writers))
            theirs.append(self.peer("load_plan_peer.py", tensors=tensors, writers=writers))
        name = f"One rank's load from {writers} writers of {tensors:,} tensors"
        for what, field, unit, scale, target in [
            ("time", "seconds", "ms", 1e3, 50),
            ("added memory", "extra_mib", "MiB", 1, 20),
        ]:
            own, peer = ([each[field] for each in side] for side in (ours, theirs))
            ratio = median(peer) / median(own)
            yield Row(
                f"{name}: {what}",
                spread(own, unit, scale, 1),
                f"PyTorch's DCP, the plan alone: {spread(peer, unit, scale)}",
                f"{ratio:.1f}",
                f"at least {target}",
                ratio >= target,
            )

    def samples(self, action: str, tensors: int, megabytes: int) -> list[float]:
        found = output_of("many_tensors_bench", action, self.folder(), tensors, megabytes)
        return list(found["samples"])

    def tensors(self) -> Iterator[Row]:
        for action, name, megabytes in [
            ("snapshot", "A step with a snapshot", 25),
            ("replica", "The same with a replica", 25),
            ("heal", "Healing", 51),
        ]:
            many, one = (self.samples(action, count, megabytes) for count in (100_000, 1))
            yield at_most(
                f"{name}, {megabytes} MB in 100,000 tensors",
                spread(many, "ms", 1e3, 1),
                f"One tensor: {spread(one, 'ms', 1e3, 1)}",
                median(many) / median(one),
                3,
            )
        blocked = self.samples("save", 10_000, 25)
        yield Row(
            "The loop blocked by a save of 10,000 tensors",
            spread(blocked, "ms", 1e3, 2),
            target="1 ms",
            met=median(blocked) <= 1e-3,
        )

    def state(self) -> Iterator[Row]:
        """Ten times the count may take twenty times as long, for caches and logarithms."""
        for action, name in [
            ("add", "`add` of 100,000 tensors"),
            ("remove", "`remove` of 100,000 tensors"),
            ("boxes", "`add` of 100,000 boxes"),
        ]:
            many, few = (
                [
                    output_of("many_tensors_bench", action, count)["seconds"]
                    for _ in range(self.rounds)
                ]
                for count in (100_000, 10_000)
            )
            yield at_most(
                name,
                spread(many, "ms", 1e3, 1),
                f"10,000: {spread(few, 'ms', 1e3, 1)}",
                median(many) / median(few),
                20,
            )


def main() -> int:
    suites: dict[str, Callable[[Bench], Iterator[Row]]] = {
        suite.__name__: suite
        for suite in (Bench.ranks, Bench.load_plan, Bench.tensors, Bench.state)
    }
    parser = argparse.ArgumentParser(prog="bench/run-scale", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=4608, help="of the reference job")
    parser.add_argument("--scale-options", type=shlex.split, default=[], help="for scale_bench")
    parser.add_argument("--writers", type=int, default=512, help="of the checkpoint that is loaded")
    parser.add_argument("--keep", type=Path, help="a folder for all that scale_bench reports")
    parser.add_argument("--no-write", dest="write", action="store_false", help="leave the docs")
    given = parser.parse_args()
    if given.keep:
        given.keep.mkdir(parents=True, exist_ok=True)

    print(HEADING, flush=True)
    all_met = True
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        for name in given.only:
            rows = []
            for row in suites[name](Bench(Path(scratch), given)):
                print(row, flush=True)
                rows.append(row)
            if given.write:
                publish(f"scale_{name}", rows)
            all_met &= all(row.met for row in rows)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())

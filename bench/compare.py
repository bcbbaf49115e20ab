"""Measures stint beside its peers in one run, and prints a table. Start it with bench/run."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from collectives.suite import collectives
from kills.goodput import commit, goodput, joining, overhead
from kills.pytorch import pytorch_frozen, pytorch_kills, pytorch_saves, pytorch_step
from loader import loader
from old_run import old_run
from parallel.suites import experts, fsdp, pipelines
from parallel.trainers import layouts
from racks import hierarchy, placement
from resilience import frozen, membership, overload
from rows import HEADING, Row, Workbench, publish, seconds_between, spread
from stint_job import BUILD, ROOT
from storage import storage


class Bench(Workbench):
    def checkpoint(self) -> Iterator[Row]:
        saves, every = 5, 6

        def wall_seconds(interval: int) -> float:
            program = f"paced_job --steps {(saves + 1) * every - 1} --step-ms 500 --state-mib 1024"
            start = time.monotonic()
            job = self.finished_job("-n 2", f"{program} --sharded --checkpoint-every {interval}")
            seconds = time.monotonic() - start
            durable = [e for e in job.events("checkpoint") if e["status"] == "durable"]
            if len(durable) != (saves if interval else 0):
                raise RuntimeError("this disk is too slow for every save to become durable")
            for shard in job.run_dir.rglob("*.safetensors"):
                shard.unlink()
            os.sync()
            return seconds

        method, theirs = min(self.peer("checkpoint_peer.py").items(), key=lambda m: median(m[1]))
        os.sync()
        ours = [(wall_seconds(every) - wall_seconds(0)) / saves for _ in range(self.rounds)]
        ratio = median(ours) / median(theirs)
        yield Row(
            "Wall time added by a 1 GiB save",
            spread(ours, "ms", 1e3),
            f"`async_save`, {method}: " + spread(theirs, "ms", 1e3),
            f"{ratio:.2f}",
            "at most 0.1",
            ratio <= 0.1,
        )

    def throughput(self) -> Iterator[Row]:
        def tokens_per_second(ranks: int) -> float:
            program = f"train_gpt --data {ROOT}/LICENSE --steps 36 --batch {16 * ranks} --sample 0"
            steps = self.finished_job(f"-n {ranks}", program).events("step")[5:]
            return 16 * ranks * 64 / median(seconds_between(steps))

        for ranks in (1, 2):
            rounds = [
                (self.peer("gpt_peer.py", ranks=ranks, rounds=30), tokens_per_second(ranks))
                for _ in range(self.rounds)
            ]
            theirs, ours = (list(each) for each in zip(*rounds, strict=True))
            ratio = median(ours) / median(theirs)
            yield Row(
                f"`train_gpt` tokens/s, {ranks} rank{'s' * (ranks > 1)}",
                spread(ours, ""),
                "PyTorch: " + spread(theirs, ""),
                f"{ratio:.2f}",
                "at least 1.2",
                ratio >= 1.2,
            )

    def compilation(self) -> Iterator[Row]:
        def including(*headers: str) -> str:
            return "".join(f"#include <stint/{each}.hpp>\n" for each in headers)

        minimal = (ROOT / "examples/minimal/minimal.cpp").read_text()
        lean = (ROOT / "examples/components/checkpoints_alone.cpp").read_text()
        topology = including("topology/discovery", "topology/binding", "topology/placement")
        for name, source, limit in [
            ("The checkpointer alone", including("checkpoint/checkpointer"), 15),
            ("Discovery, binding and placement alone", topology, 15),
            ("`examples/minimal`, separately", "#define STINT_SEPARATE_COMPILATION\n" + minimal, 5),
            ("`examples/minimal`, header-only", minimal, None),
            ("A job with checkpoints alone, header-only", lean, None),
        ]:
            folders = [f"-I{ROOT}/include", f"-I{ROOT}/examples/components"]
            command = ["g++", "-std=c++20", "-O2", *folders, "-c", "-xc++", "-"]
            start = time.monotonic()
            subprocess.run(command, input=source.encode(), cwd=self.scratch, check=True)
            took = time.monotonic() - start
            target = f"at most {limit} s" if limit else ""
            yield Row(name, f"{took:.1f} s", target=target, met=not limit or took <= limit)


def main() -> int:
    suites: dict[str, Callable[[Bench], Iterator[Row]]] = {
        suite.__name__: suite
        for suite in (
            goodput,
            pytorch_kills,
            pytorch_frozen,
            pytorch_step,
            pytorch_saves,
            joining,
            overhead,
            commit,
            Bench.checkpoint,
            Bench.throughput,
            collectives,
            Bench.compilation,
            frozen,
            membership,
            overload,
            placement,
            hierarchy,
            layouts,
            fsdp,
            pipelines,
            experts,
            storage,
            loader,
            old_run,
        )
    }
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path, default=BUILD, help="on the disk to be measured")
    parser.add_argument("--no-write", dest="write", action="store_false", help="leave the docs")
    given = parser.parse_args()

    print(HEADING, flush=True)
    all_met = True
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        for name in given.only:
            rows = []
            for row in suites[name](Bench(Path(scratch), given.rounds)):
                print(row, flush=True)
                rows.append(row)
            if given.write:
                publish(name, rows)
            all_met &= all(row.met for row in rows)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())

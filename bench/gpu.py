"""Measures the GPU path beside bare CUDA and NCCL, and holds it to its targets."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from stint_job import ROOT, SHARING_A_GPU, Job, count_gpus

SKIPPED = 77


class SharingJob(Job):
    """Its ranks can share a GPU."""

    def command_for(self, program: str) -> list[str]:
        return [*SHARING_A_GPU, *super().command_for(program)]


@dataclass
class Bench:
    scratch: Path
    rounds: int
    gpus: int
    rehearse: bool

    def on_gpu(self, name: str) -> str:
        return f"{name}_doubles" if self.rehearse else f"{name}_cuda"

    def run(self, ranks: int, program: str) -> Job:
        kind = SharingJob if ranks > self.gpus else Job
        run_dir = Path(tempfile.mkdtemp(dir=self.scratch))
        with kind(run_dir, f"-n {ranks} --no-respawn", program) as job:
            if job.launcher.wait() != 0:
                raise RuntimeError(f"{program} failed")
        shutil.rmtree(run_dir / "checkpoints", ignore_errors=True)
        return job

    def time(self, measure: str, mib: int, ranks: int = 1) -> dict[str, Any]:
        mib, step = (1, 0.01) if self.rehearse else (mib, 1)
        job = self.run(ranks, f"{self.on_gpu('gpu_bench')} {measure} {mib} {step} {self.rounds}")
        times = json.loads(next(line for line in job.output.splitlines() if line.startswith("{")))
        bare, ours = median(times["bare"]), median(times["stint"])
        return {"gpu": times["gpu"], "bare_s": bare, "stint_s": ours, "ratio": ours / bare}

    def loss(self) -> dict[str, Any]:
        flags = f"--data {ROOT / 'LICENSE'} --sample 0 --layers 2 --width 32 --context 32"
        flags += f" --steps {2 if self.rehearse else 200}"
        exact = self.run(1, f"train_gpt {flags}").events("step")
        narrow = self.run(1, f"{self.on_gpu('train_gpt')} {flags}").events("step")
        ratios = (a["loss"] / b["loss"] for a, b in zip(narrow, exact, strict=True))
        return {"ratio": 1 + max(abs(ratio - 1) for ratio in ratios)}

    def rows(self) -> Iterator[tuple[str, dict[str, Any], float]]:
        """Each with the largest ratio that meets its target."""
        ranks = max(2, self.gpus)
        among = f"{ranks} ranks" if self.gpus > 1 else "2 ranks on one GPU, over sockets"
        yield "8 GiB snapshot / pinned copy", self.time("snapshot", 8192), 1 / 0.9
        yield "1 s step with an 8 GiB snapshot / without", self.time("step", 8192), 1.02
        yield f"256 MiB all-reduce / bare NCCL, {among}", self.time("collectives", 256, ranks), 1.02
        yield f"1 MiB all-reduce / bare NCCL, {among}", self.time("collectives", 1, ranks), 1.02
        yield "loss in BF16 / on the CPU, at worst", self.loss(), 1 + 2**-7


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path, help="a folder with room for 32 GiB")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="run small, over the test doubles")
    given = parser.parse_args()
    gpus = 1 if given.rehearse else count_gpus()
    if gpus == 0:
        print("[]" if given.json else "skipped: there is no GPU")
        return SKIPPED

    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        for name, figures, most in Bench(Path(scratch), given.rounds, gpus, given.rehearse).rows():
            status = "met" if figures["ratio"] <= most else "MISSED"
            result = {"status": "rehearsed"} if given.rehearse else figures | {"status": status}
            rows.append({"measure": name, "at_most": most} | result)
            if not given.json:
                print(", ".join(f"{key}: {value}" for key, value in rows[-1].items()), flush=True)
    if given.json:
        print(json.dumps(rows))
    return int(any(row["status"] == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())

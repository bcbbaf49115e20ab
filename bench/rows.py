"""What the benchmarks share: the rows of their table, and ways to run jobs and peers."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from stint_job import ROOT, Job

HEADING = "| Measure | stint | Peer | Ratio | Target |\n|---|---|---|---|---|"


@dataclass
class Row:
    measure: str
    ours: str
    peer: str = ""
    ratio: str = ""
    target: str = ""
    met: bool = True

    def __str__(self) -> str:
        target = self.target if self.met else f"{self.target}: MISSED"
        return f"| {self.measure} | {self.ours} | {self.peer} | {self.ratio} | {target} |"


def publish(suite: str, rows: list[Row]) -> None:
    """Rewrites the table that follows `<!-- SUITE -->` in the manual, if there is one."""
    page = ROOT / "docs/performance.md"
    table = "\n".join([f"<!-- {suite} -->", HEADING, *map(str, rows), ""])
    page.write_text(re.sub(rf"<!-- {suite} -->\n(\|.*\n)*", lambda _: table, page.read_text()))


def spread(samples: list[float], unit: str, scale: float = 1, digits: int = 0) -> str:
    middle, low, high = (f"{f(samples) * scale:,.{digits}f}" for f in (median, min, max))
    return f"{middle} {unit} ({low} to {high})".replace("  ", " ")


class Workbench:
    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch, self.rounds = scratch, rounds

    def peer(self, script: str) -> Any:
        path = ROOT / "bench/peers" / script
        command = [sys.executable, str(path), str(self.scratch), f"--rounds={self.rounds}"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"{script} failed:\n{done.stderr}")
        return json.loads(done.stdout.splitlines()[-1])

    def job(self, options: str, program: str) -> Job:
        return Job(Path(tempfile.mkdtemp(dir=self.scratch)), options, program)

    def finished_job(self, options: str, program: str) -> Job:
        with self.job(options, program) as job:
            if job.launcher.wait() != 0:
                raise RuntimeError(f"{program} failed")
        return job

"""What the benchmarks share: the rows of their table, and ways to run jobs and peers."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from stint_job import BIN, ROOT, Event, Job

PEERS = Path(__file__).resolve().parent / "peers"
PEER_PYTHON = os.environ.get("STINT_PEER_PYTHON", sys.executable)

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


def publish(suite: str, rows: Sequence[object], heading: str = HEADING) -> None:
    """Rewrites the table that follows `<!-- SUITE -->` in the manual, if there is one."""
    page = ROOT / "docs/performance.md"
    lines = [*heading.splitlines(), *map(str, rows)]
    if heading == HEADING:  # Its last column, the target, stays out of the manual.
        lines = [line[: line.rindex("|", 0, -1) + 1] for line in lines]
    table = "\n".join([f"<!-- {suite} -->", *lines, ""])
    page.write_text(re.sub(rf"<!-- {suite} -->\n(\|.*\n)*", lambda _: table, page.read_text()))


def spread(samples: list[float], unit: str, scale: float = 1, digits: int = 0) -> str:
    middle, low, high = (f"{f(samples) * scale:,.{digits}f}" for f in (median, min, max))
    return f"{middle} {unit} ({low} to {high})".replace("  ", " ")


def seconds_between(events: Sequence[Event]) -> list[float]:
    return [later["time"] - earlier["time"] for earlier, later in itertools.pairwise(events)]


class PrefixedJob(Job):
    """A job whose processes are each started through the command `prefix`."""

    def __init__(
        self,
        prefix: Sequence[str],
        run_dir: Path,
        options: str,
        program: str,
        env: Mapping[str, object] | None = None,
        programs: Path = BIN,
    ) -> None:
        self.prefix, self.programs = prefix, programs
        super().__init__(run_dir, options, program, env)

    def command_for(self, program: str) -> list[str]:
        return [*self.prefix, *super().command_for(program)]


class Workbench:
    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch, self.rounds = scratch, rounds

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def peer(self, script: str, timeout: float | None = None, **flags: object) -> Any:
        """Runs a script of bench/peers, and gives the JSON that it prints last."""
        command = [PEER_PYTHON, str(PEERS / script), str(self.scratch)]
        command += [
            f"--{name}={value}" for name, value in ({"rounds": self.rounds} | flags).items()
        ]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdout=pipe, stderr=pipe, text=True, process_group=0
        ) as peer:
            try:
                output, errors = peer.communicate(timeout=timeout)
            except BaseException:
                os.killpg(peer.pid, signal.SIGKILL)  # Its ranks too.
                raise
        if peer.returncode != 0:
            raise RuntimeError(f"{script} failed:\n{errors}")
        return json.loads(output.splitlines()[-1])

    def job(self, options: str, program: str) -> Job:
        return Job(self.folder(), options, program)

    def finished_job(self, options: str, program: str) -> Job:
        with self.job(options, program) as job:
            if job.launcher.wait() != 0:
                raise RuntimeError(f"{program} failed")
        return job

"""Runs one part to its end or its deadline, and collects its logs."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from kit import verdicts
from kit.parts import Command, Part
from kit.processes import kill_descendants
from kit.stacks import DEBUGGER_SECONDS, DUMP_SECONDS, record_stacks
from kit.verdicts import Ending, Verdict

INTERRUPT_SECONDS = 3
KILL_SECONDS = 5
# The most that passes between a part's deadline and the end of its processes.
STOP_SECONDS = DUMP_SECONDS + DEBUGGER_SECONDS + INTERRUPT_SECONDS + KILL_SECONDS

OUTPUT = ["stdout.txt", "stderr.txt"]
# The most telling first, since the archive of logs may have no room for the last.
EVIDENCE = [*OUTPUT, "stacks/*", "**/dumps/*/*", "nccl/*", "**/events/*.jsonl"]
HEAD_BYTES, TAIL_BYTES = 128 << 10, 384 << 10


@dataclass(frozen=True)
class Result:
    name: str
    verdict: Verdict
    seconds: float = 0
    logs: dict[str, bytes] = field(default_factory=dict)


def excerpt(path: Path) -> bytes:
    """The whole file, or its two ends if it is long."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        gap = path.stat().st_size - HEAD_BYTES - TAIL_BYTES
        if gap > 0:
            file.seek(gap, os.SEEK_CUR)
            head += f"\n[{gap} bytes are left out]\n".encode()
        return head + file.read(TAIL_BYTES)


def execute(command: Command, folder: Path, timeout: float) -> Ending | None:
    """None if the time ran out. The command's processes may still be there."""
    (folder / "nccl").mkdir()
    variables = {
        "TMPDIR": folder,
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_FILE": folder / "nccl/%p.log",
        **command.variables,
    }
    stdout, stderr = (folder / each for each in OUTPUT)
    with stdout.open("a") as out, stderr.open("a") as errors:
        process = subprocess.Popen(
            list(map(str, command.words)),
            cwd=folder,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=errors,
        )
    with contextlib.suppress(subprocess.TimeoutExpired):
        status = process.wait(timeout)
        return Ending(status, *(each.read_text(errors="replace") for each in (stdout, stderr)))
    record_stacks(folder / "stacks")
    process.send_signal(signal.SIGINT)  # A script then prints its place and its jobs' output.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(INTERRUPT_SECONDS)
    return None


def judge(part: Part, ending: Ending | None, timeout: float) -> Verdict:
    if ending is None and timeout < part.seconds:
        return Verdict("skipped", f"the kit's time ran out {timeout:.0f} s into this part")
    if ending is None:
        return Verdict("fail", f"it did not end in {timeout:g} s")
    try:
        return part.command.judge(ending)
    except (LookupError, ValueError):  # The output is not what the command should print.
        return verdicts.failure(ending)


def supervise(part: Part, timeout: float) -> Result:
    """For a process that has become a supervisor and has no other children."""
    begun = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="stint-kit-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        try:
            ending = execute(part.command, folder, timeout)
        finally:
            survivors = kill_descendants(KILL_SECONDS)
        verdict = judge(part, ending, timeout)
        if survivors:
            detail = f"{verdict.detail}; SIGKILL did not end the processes {survivors}"
            verdict = replace(verdict, status="fail", detail=detail)
        patterns = EVIDENCE if ending is None or verdict.status == "fail" else OUTPUT
        files = (file for each in patterns for file in sorted(folder.glob(each)) if file.is_file())
        logs = {str(file.relative_to(folder)): excerpt(file) for file in files}
    return Result(part.name, verdict, time.monotonic() - begun, logs)

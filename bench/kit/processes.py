"""Starts, lists and ends the processes of the kit, and waits for none beyond a deadline."""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def run_briefly(command: Sequence[object], timeout: float) -> str:
    """The command's output, or why there is none. A process that is stuck in the driver survives
    SIGKILL, so unlike `subprocess.run` this does not wait after it."""
    words = list(map(str, command))
    with tempfile.TemporaryFile("a+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            process.wait(timeout)
        except OSError as problem:
            print(f"cannot run {words[0]}: {problem.strerror}", file=output)
        except subprocess.TimeoutExpired:
            process.kill()
            print(f"\n{shlex.join(words)} did not end in {timeout:g} s", file=output)
        output.seek(0)
        return output.read()


def read_proc(path: str) -> str:
    """A file below /proc. It is empty if the process has gone, or if the file is forbidden."""
    try:
        return Path("/proc", path).read_text(errors="replace")
    except OSError:
        return ""


def exit_on_signals() -> None:
    """Turns the first signal that asks this process to end into an exception, to clean up."""
    requests = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)

    def leave(number: int, _frame: object) -> None:
        for each in requests:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    for each in requests:
        signal.signal(each, leave)


def become_supervisor() -> None:
    """From now on orphans stay this process's descendants, and it outlives even a killed parent
    for just long enough to end them."""
    os.setsid()
    exit_on_signals()
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


def descendants() -> list[int]:
    """Of this process, parents first."""
    children = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if fields := read_proc(f"{pid}/stat").rpartition(")")[2].split():
            children[int(fields[1])].append(int(pid))
    found = children[os.getpid()]
    for parent in found:
        found += children[parent]
    return found


def kill_descendants(timeout: float) -> list[int]:
    """Returns those that are still there after the timeout."""
    deadline = time.monotonic() + timeout
    while (left := descendants()) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)
    return left

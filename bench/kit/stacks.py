"""Records what the processes of a hung part are doing, before they are killed."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kit.processes import descendants, read_proc, run_briefly
from stint_job import BIN

DUMP_SECONDS = 6  # `stint ctl dump` waits 5 s for the ranks.
DEBUGGER_SECONDS = 10


def threads_in_kernel(pid: int) -> str:
    """Each thread's name, state and kernel stack, which show a wait in the driver."""
    lines = []
    for task in sorted(Path(f"/proc/{pid}/task").glob("*")):
        stat, wchan, stack = (read_proc(f"{task}/{each}") for each in ("stat", "wchan", "stack"))
        name, _, fields = stat.rpartition(")")
        lines.append(f"{name}) {fields[1:2]} {wchan}\n{stack}")
    return "".join(lines)


def ask_debugger(pid: int) -> str:
    debugger = shutil.which("gdb") or shutil.which("cuda-gdb")
    if debugger is None:
        return "Neither gdb nor cuda-gdb is on the PATH.\n"
    # If cuda-gdb sees the driver's symbols while it attaches, it calls into the hung process.
    attach = ("-iex", "set auto-solib-add off", "-p", pid, "-ex", "sharedlibrary")
    command = [debugger, "-nx", "-batch", *attach, "-ex", "thread apply all backtrace 48"]
    return run_briefly(command, DEBUGGER_SECONDS)


def ask_job(run_dir: str) -> str:
    return run_briefly([BIN / "stint", "ctl", run_dir, "dump"], DUMP_SECONDS)


def record_stacks(folder: Path) -> None:
    """Of all descendants. The jobs' own dumps come first, since a debugger stops the ranks."""
    commands = {pid: read_proc(f"{pid}/cmdline").split("\0") for pid in descendants()}
    launches = (words for words in commands.values() if "--run-dir" in words)
    run_dirs = sorted({words[words.index("--run-dir") + 1] for words in launches})
    reports = {
        pid: f"{' '.join(words)}\n\n{threads_in_kernel(pid)}\n" for pid, words in commands.items()
    }
    folder.mkdir()
    with ThreadPoolExecutor(len(commands) + 1) as pool:
        for number, dump in enumerate(pool.map(ask_job, run_dirs)):
            (folder / f"job-{number}.txt").write_text(f"{run_dirs[number]}\n\n{dump}")
        for pid, backtraces in zip(reports, pool.map(ask_debugger, reports), strict=True):
            (folder / f"process-{pid}.txt").write_text(reports[pid] + backtraces)

"""How soon faults are noticed, that none is imagined, and what membership costs at scale."""

import contextlib
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from statistics import median

from rows import Row, Workbench, spread
from stint_job import BIN, ROOT, Job


def frozen(bench: Workbench) -> Iterator[Row]:
    timeout = 10

    def seconds_to_next_step(job: Job, turn: int) -> float:
        generation = job.wait_for_training(4)
        members, number = generation["members"], generation["generation"]
        others = [each for each in members if each["pid"] != generation["coordinator_pid"]]
        pid = random.choice(others)["pid"] if turn % 2 else generation["coordinator_pid"]
        time.sleep(random.uniform(0.2, 0.3))
        start = time.time()
        os.kill(pid, signal.SIGSTOP)
        job.wait_for_training(3, after=number)
        if [each["pid"] for each in job.events("fault")[-1]["culprits"]] != [pid]:
            raise RuntimeError("the frozen rank was not the one that was named")
        os.kill(pid, signal.SIGCONT)
        return (
            float(next(e for e in job.events("step") if e["generation"] > number)["time"]) - start
        )

    with bench.job("-n 4", "paced_job --steps 1000000 --step-ms 50 --state-mib 2") as job:
        times = [seconds_to_next_step(job, turn) for turn in range(2 * bench.rounds)]
    yield Row(
        f"Freeze to next committed step, at the timeout of {timeout} s",
        spread(times, "s", digits=2),
        target=f"each at most {timeout + 0.5} s",
        met=max(times) <= timeout + 0.5,
    )


def overload(bench: Workbench) -> Iterator[Row]:
    minutes, hogs = 10, 4 * len(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        for _ in range(hogs):
            hog = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(hog.kill)
        program = f"train_gpt --data {ROOT}/LICENSE --steps 1000000 --zero --validate-every 100"
        job = stack.enter_context(bench.job("-n 4", program))
        job.wait_for_training(4)
        time.sleep(60 * minutes)
        faults, steps = len(job.events("fault")), len(job.events("step"))
        is_alive = job.launcher.poll() is None and time.time() - job.events("step")[-1]["time"] < 60
    yield Row(
        f"Faults in {minutes} minutes beside {hogs} busy loops",
        f"{faults} in {steps:,} steps",
        target="none",
        met=faults == 0 and is_alive,
    )


def membership(bench: Workbench) -> Iterator[Row]:
    def run(members: int) -> dict[str, float]:
        command = [f"{BIN}/membership_bench", tempfile.mkdtemp(dir=bench.scratch), str(members)]
        return dict(json.loads(subprocess.check_output(command)))

    few, many = 410, 4096
    rounds = [(run(few), run(many)) for _ in range(bench.rounds)]
    for key, name, limit in [
        ("start", "Start", 5),
        ("coordinator", "Regroup without the coordinator", 1),
        ("member", "Regroup without another member", 1),
    ]:
        small, large = ([each[size][key] for each in rounds] for size in (0, 1))
        ratio = median(large) / median(small)
        yield Row(
            f"{name}, {many:,} members",
            spread(large, "s", digits=2),
            f"{few} members: " + spread(small, "s", digits=2),
            f"{ratio:.1f}",
            f"at most {limit} s, and 10 times",
            median(large) <= limit and ratio <= many / few,
        )

"""The example trainers under each layout, with real compute on two ranks, beside PyTorch."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from rows import Row, Workbench, seconds_between, spread
from stint_job import ROOT, Job

BATCH, CONTEXT = 32, 64
COMMON = f"--data {ROOT}/LICENSE --sample 0 --validate-every 0 --checkpoint-every 0"
PROGRAMS = {
    "fsdp": ["train_gpt --fsdp"],
    "pipeline": [f"train_gpt --pipeline 2 --micro-batches {count}" for count in (4, 8)],
    "experts": ["train_moe --expert-parallel 2"],
}


def median_step(job: Job) -> float:
    if job.wait() != 0:
        raise RuntimeError("the trainer failed")
    return median(seconds_between(job.events("step")[5:]))


def our_step(bench: Workbench, layout: str) -> float:
    """The layout "alone" is two jobs side by side, which share the cores as two ranks do."""
    if layout != "alone":
        steps = []
        for program in PROGRAMS[layout]:
            with bench.job("-n 2", f"{program} {COMMON} --steps 36 --batch {BATCH}") as job:
                steps.append(median_step(job))
        return min(steps)
    with contextlib.ExitStack() as stack:
        program = f"train_gpt {COMMON} --steps 36 --batch {BATCH // 2}"
        jobs = [Job(bench.folder(), "-n 1", program, {"STINT_BIND": 0}) for _ in range(2)]
        return max(median_step(each) for each in [stack.enter_context(job) for job in jobs])


def peak_bytes(bench: Workbench, flags: str) -> int:
    """Of the larger of two ranks, without snapshots."""
    program = f"train_gpt {COMMON} --steps 1000000 --batch 2 --context 8 --fsdp {flags}"
    with Job(bench.folder(), "-n 2", program, {"STINT_SNAPSHOTS": 0}) as job:
        members = job.wait_for_training(2, step=5)["members"]
        texts = [Path(f"/proc/{each['pid']}/status").read_text() for each in members]
    return max(int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) << 10 for text in texts)


def memory_row(bench: Workbench) -> Row:
    layers, width = 24, 512
    layer = 4 * (12 * width + 13) * width
    ends = 4 * (256 + 8 + 2) * width
    shards = 4 * (layers * layer + ends) // 2  # Weights, gradients and two moments.
    activations = 4 * 8 * 16 * width * (layers + 1)
    bound = shards + activations + 2 * 2 * layer + 2 * ends
    peak = peak_bytes(bench, f"--layers {layers} --width {width}")
    peak -= peak_bytes(bench, "--layers 1 --width 4")
    return Row(
        "Peak memory of a rank under FSDP, beyond a tiny model's",
        f"{peak / 2**20:,.0f} MiB",
        f"Its shards, its activations and two layers: {bound / 2**20:,.0f} MiB",
        f"{peak / bound:.2f}",
        "at most 1.02",
        peak <= 1.02 * bound,
    )


def layouts(bench: Workbench) -> Iterator[Row]:
    ours: dict[str, list[float]] = {name: [] for name in ("alone", *PROGRAMS)}
    theirs: dict[str, list[float]] = {name: [] for name in ours}
    for _ in range(bench.rounds):
        for name, steps in ours.items():
            theirs[name].append(bench.peer("layouts_peer.py", layout=name, rounds=30))
            steps.append(our_step(bench, name))

    for name, programs in PROGRAMS.items():
        ratio = median(theirs[name]) / median(ours[name])
        yield Row(
            f"`{programs[0].partition(' --micro')[0]}` tokens/s, 2 ranks",
            spread([BATCH * CONTEXT / each for each in ours[name]], ""),
            "PyTorch: " + spread([BATCH * CONTEXT / each for each in theirs[name]], ""),
            f"{ratio:.2f}",
            "at least 2",
            ratio >= 2,
        )
    our_excess, their_excess = (
        [a - b for a, b in zip(side["fsdp"], side["alone"], strict=True)] for side in (ours, theirs)
    )
    ratio = median(our_excess) / median(their_excess)
    yield Row(
        "A step of `--fsdp` beyond its compute, 2 ranks",
        spread(our_excess, "ms", 1e3, 1),
        "FSDP2: " + spread(their_excess, "ms", 1e3, 1),
        f"{ratio:.2f}",
        "at most 0.5",
        ratio <= 0.5,
    )
    yield memory_row(bench)

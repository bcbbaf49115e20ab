"""The GPU benchmarks in which nothing fails: copies of the state, the cost of a job, training."""

import array
import functools
import math
import random
from statistics import mean, median, stdev
from typing import Any

from gpu_suite.host import TIMEOUT_S, Finding, GpuHost
from rows import seconds_between, spread

STATE_MIB = 8192


@functools.cache
def snapshot_samples(host: GpuHost, with_steps: bool) -> dict[str, Any]:
    """One job serves both rows, since pinning its memory takes long."""
    host.require(gpu_gib=10, host_gib=28)
    step_s = host.sized(1.0, 0.002) if with_steps else 0
    times = host.samples("snapshots", host.sized(STATE_MIB, 1), step_s)
    if not times["snapshots"]:
        raise RuntimeError("the job took no snapshots")
    return times


def snapshot_job(times: dict[str, Any]) -> str:
    return f"a job of 1 rank, with snapshots in shared memory of {times['snapshots'][0]['owner']}"


def snapshot(host: GpuHost, with_steps: bool) -> Finding:
    times = snapshot_samples(host, with_steps)
    ours, bare = times["snapshot"], times["pinned_copy"]
    speed = median(bare) / median(ours)
    return Finding(
        f"{snapshot_job(times)}; from one commit's update to the next, with no work between",
        spread(ours, "ms", 1e3),
        "pinned copy: " + spread(bare, "ms", 1e3),
        f"{speed:.1%} of its speed",
        speed >= 0.95,
        {"gpu": times["gpu"], "stint_s": ours, "peer_s": bare, "speed": speed},
    )


def step_beside_snapshot(host: GpuHost) -> Finding:
    times = snapshot_samples(host, True)
    beside, alone = times["step_beside"], times["step_alone"]
    cost = median(a / b for a, b in zip(beside, alone, strict=True)) - 1
    return Finding(
        f"{snapshot_job(times)}; steps with and without one, in turn",
        spread(beside, "ms", 1e3),
        "without: " + spread(alone, "ms", 1e3),
        f"{cost:+.2%}",
        cost <= 0.01,
        {"gpu": times["gpu"], "stint_s": beside, "peer_s": alone, "cost": cost},
    )


def save_stall(host: GpuHost) -> Finding:
    host.require(gpu_gib=10, host_gib=32)
    mib, step_s = host.sized((STATE_MIB, 1.0), (1, 0.002))
    times = host.samples("saves", mib, step_s)
    ours = times["stall"]
    found = Finding(
        "1 rank; the call, and the wait for its copy a step later; no shard reaches the disk",
        spread(ours, "ms", 1e3, 2),
        figures={"gpu": times["gpu"], "stint_s": ours},
    )

    def compare() -> None:
        methods = host.peer(
            "checkpoint_peer.py",
            TIMEOUT_S,
            device=host.device,
            ranks=1,
            mib=mib,
            step=step_s,
            warm=1,
            writer="discarding",
            methods="background_staging,blocking_staging",
        )
        best, theirs = min(methods.items(), key=lambda method: median(method[1]))
        ratio = median(ours) / median(theirs)
        found.peer = f"`async_save`, {best}: " + spread(theirs, "ms", 1e3, 2)
        found.ratio, found.met = f"{ratio:.3f}", ratio <= 0.1
        found.figures |= {"peer_s": theirs, "peer_methods_s": methods, "ratio": ratio}

    return host.beside_pytorch(found, compare)


def job_step(host: GpuHost) -> Finding:
    ranks = host.gpus  # Ranks that took turns on a GPU would time its scheduler.
    times = host.samples("steps", 1, host.sized(0.1, 0.002), ranks, repeats=8)
    ours, bare = times["stint"], times["bare"]
    extra = [
        (a - a_gemms) - (b - b_gemms)
        for a, a_gemms, b, b_gemms in zip(
            ours, times["stint_gemms"], bare, times["bare_gemms"], strict=True
        )
    ]
    cost, error = mean(extra) / mean(bare), stdev(extra) / math.sqrt(len(extra)) / mean(bare)
    method = f"{host.describe(ranks)}; GEMMs and an all-reduce of 1 MiB, ended by a commit or not"
    if ranks == 1:
        method += "; NCCL skips the all-reduce of one rank, and the vote crosses no link"
    return Finding(
        method,
        spread(ours, "ms", 1e3, 2),
        "bare loop: " + spread(bare, "ms", 1e3, 2),
        f"{cost:+.2%} ± {error:.2%}",
        cost <= 0.005,
        {"gpu": times["gpu"], "stint_s": ours, "peer_s": bare, "cost": cost, "cost_error": error},
    )


def enqueue(host: GpuHost) -> Finding:
    ranks = max(2, host.gpus)  # NCCL launches nothing for the all-reduce of one rank.
    times = host.samples("enqueue", 1, ranks=ranks, repeats=2)
    ours, bare = times["stint"], times["bare"]
    extra = median(ours) - median(bare)
    return Finding(
        f"{host.describe(ranks)}; rank 0's time in each call of a 1 MiB all-reduce, in bursts",
        spread(ours, "µs", 1e6, 1),
        "bare NCCL: " + spread(bare, "µs", 1e6, 1),
        f"{extra * 1e6:+.1f} µs",
        extra <= 10e-6,
        {"gpu": times["gpu"], "stint_s": ours, "peer_s": bare, "extra_s": extra},
    )


def zipf_tokens(vocabulary: int, count: int) -> bytes:
    """A token file in nanoGPT's format, in which a few tokens are common, as in real text."""
    weights = [1 / rank for rank in range(1, vocabulary + 1)]
    return array.array("H", random.Random(1).choices(range(vocabulary), weights, k=count)).tobytes()


def train_gpt(host: GpuHost) -> Finding:
    host.require(gpu_gib=30, host_gib=8)
    # GPT-2's 50,257 tokens are padded for both sides, so that the rows of the logits are aligned.
    sizes = host.sized((12, 12, 768, 1024, 50304, 16), (1, 2, 16, 8, 64, 2))
    names = "layers", "heads", "width", "context", "vocabulary", "batch"
    shape: dict[str, Any] = dict(zip(names, sizes, strict=True))
    tokens, warm_up = shape["batch"] * shape["context"], 5
    data = host.folder() / "tokens.bin"
    data.write_bytes(zipf_tokens(shape["vocabulary"], 32 * tokens))

    flags = f"--data {data} --steps 1000000 --checkpoint-every 0 --validate-every 0"
    flags += "".join(f" --{name} {value}" for name, value in shape.items())
    with host.start(1, "train_gpt", flags) as job:  # It is killed, so it saves nothing.
        job.wait_for_training(1, warm_up + 8 * host.rounds)
        steps, peak = job.events("step")[warm_up:], job.events("restore")[0].get("peak_flops")
    if any("status" in each for each in steps):
        raise RuntimeError("train_gpt skipped a step, whose gradient was not finite")

    def mfu(rate: float) -> float | None:
        return float(rate * steps[0]["flops"] / tokens / peak) if peak else None

    def shown(rate: float) -> str:
        return f"{rate:,.0f} tokens/s, MFU " + (f"{mfu(rate):.1%}" if peak else "unknown")

    ours = tokens / median(seconds_between(steps))
    found = Finding(
        "1 rank; " + ", ".join(f"{name} {value}" for name, value in shape.items()),
        shown(ours),
        figures={"stint_tokens_per_s": ours, "stint_mfu": mfu(ours)},
    )

    def compare() -> None:
        theirs = host.peer(
            "gpt_peer.py", TIMEOUT_S, device=host.device, precision="bfloat16", queued=4, **shape
        )
        found.peer = "PyTorch: " + shown(theirs)
        found.ratio, found.met = f"{ours / theirs:.2f}", ours > theirs
        found.figures |= {
            "peer_tokens_per_s": theirs,
            "peer_mfu": mfu(theirs),
            "ratio": ours / theirs,
        }

    return host.beside_pytorch(found, compare)

"""FSDP, pipelines and expert dispatch beside PyTorch's. Both sides sleep in place of compute."""

from collections.abc import Iterator
from statistics import median

from parallel.contest import Contest, between_hosts, within_a_host
from rows import Row, Workbench, spread

RANKS, MEGABITS = 4, 1000


def row_of(measure: str, ours: list[float], peer: str, theirs: list[float], less: float) -> Row:
    """Both times count without `less` seconds."""
    ours, theirs = ([each - less for each in side] for side in (ours, theirs))
    ratio = median(ours) / median(theirs)
    return Row(
        measure,
        spread(ours, "ms", 1e3, digits=1),
        f"{peer}: " + spread(theirs, "ms", 1e3, digits=1),
        f"{ratio:.2f}",
        "at most 0.5",
        ratio <= 0.5,
    )


def fsdp(bench: Workbench) -> Iterator[Row]:
    """A layer's forward takes 10 ms, its backward 20, and a gather or a sum of 1 MiB about 7."""
    work = {"layers": 24, "forward_s": 0.01, "elements": 1 << 18, "calls": bench.rounds}
    ours, theirs = between_hosts(bench, RANKS, work, MEGABITS)
    compute, communication = median(ours["compute"]), median(ours["communication"])
    method, best = min(theirs.items(), key=lambda each: median(each[1]))
    measure = f"A step of FSDP, beyond {compute * 1e3:,.0f} ms of compute"
    yield row_of(measure, ours["step"], f"FSDP2, {method}", best, less=compute)
    hidden = 1 - (median(ours["step"]) - compute) / communication
    yield Row(
        f"Hidden, of its {communication * 1e3:,.0f} ms of communication",
        f"{hidden:.1%}",
        target="90%",
        met=hidden >= 0.9,
    )


def pipelines(bench: Workbench) -> Iterator[Row]:
    """A rank's forward takes 20 ms, its backward 40, and a transfer of 512 KiB about 4."""
    count, forward = 16, 0.02
    work = {"micro_batches": count, "forward_s": forward, "elements": 1 << 17}
    ours, theirs = between_hosts(bench, RANKS, work | {"calls": bench.rounds}, MEGABITS)
    for key, name, peer, interleave in (
        ("plain", "1F1B", "`Schedule1F1B`", 1),
        ("eager", "eager 1F1B", "`ScheduleInterleaved1F1B` by 1", 1),
        ("interleaved", "1F1B interleaved by 2", "`ScheduleInterleaved1F1B`", 2),
    ):
        ideal = 3 * forward * (count + (RANKS - 1) / interleave)
        measure = f"A pass of {name}, beyond the {ideal * 1e3:,.0f} ms of compute and bubble"
        yield row_of(measure, ours[key], peer, theirs[key], less=ideal)


def experts(bench: Workbench) -> Iterator[Row]:
    """Each call routes, dispatches, has four experts on each rank copy rows, and combines."""

    def row(measure: str, result: Contest, less: float = 0) -> Row:
        method, theirs = min(result.theirs.items(), key=lambda each: median(each[1]))
        peer = f"`all_to_all_single`, {method}"
        return row_of(
            f"Dispatch and combine {measure}", result.ours["dispatch"], peer, theirs, less
        )

    layer = {"local_experts": 4, "top_k": 2, "width": 512, "calls": 6 * bench.rounds}
    bare = layer | {"tokens": 2048, "expert_s": 0.0}
    yield row("of 8 MiB, 2 ranks, within a host", within_a_host(bench, 2, bare))
    yield row("of 8 MiB, 2 ranks, TCP", between_hosts(bench, 2, bare, None))
    paced = layer | {"tokens": 512, "expert_s": 0.01}
    yield row(
        f"of 2 MiB, {RANKS} ranks at {MEGABITS} Mbit/s, beyond 40 ms of compute",
        between_hosts(bench, RANKS, paced, MEGABITS),
        less=0.04,
    )

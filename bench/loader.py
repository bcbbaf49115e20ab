"""The data loader's start and its tokens/s, beside Megatron's data set on the same files."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from rows import Row, Workbench, spread
from stint_job import BIN

BATCHES = 400


def write_source(prefix: Path, lengths: np.ndarray, is_sparse: bool) -> None:
    """In Megatron's format, with 32-bit tokens."""
    ends = np.cumsum(lengths, dtype=np.int64)
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + bytes([4]))
        np.array([len(lengths), len(lengths) + 1], np.int64).tofile(index)
        lengths.astype(np.int32).tofile(index)
        (4 * (ends - lengths)).tofile(index)
        np.arange(len(lengths) + 1, dtype=np.int64).tofile(index)
    with prefix.with_suffix(".bin").open("wb") as tokens:
        if is_sparse:
            tokens.truncate(4 * int(ends[-1]))
        else:
            np.random.default_rng(1).integers(128_000, size=ends[-1], dtype=np.int32).tofile(tokens)


def our_figures(
    bench: Workbench, folder: Path, sources: int, batches: int
) -> dict[str, list[float]]:
    command = [str(each) for each in (BIN / "loader_bench", folder, sources, batches)]
    rounds = [json.loads(subprocess.check_output(command)) for _ in range(bench.rounds)]
    return {name: [each[name] for each in rounds] for name in rounds[0]}


def loader(bench: Workbench) -> Iterator[Row]:
    folder = bench.folder()
    for source in range(1000):
        write_source(folder / str(source), np.full(1000, 10**6), is_sparse=True)
    vast = our_figures(bench, folder, 1000, 1)
    for name, samples, unit, scale, most in (
        ("time", vast["start"], "ms", 1e3, 1000),
        ("peak memory", vast["bytes"], "MiB", 2**-20, 100),
    ):
        yield Row(
            f"A resume of 1,000 sources with a trillion tokens: {name}",
            spread(samples, unit, scale),
            target=f"at most {most} {unit}",
            met=median(samples) * scale <= most,
        )

    folder, sources = bench.folder(), 16
    for source in range(sources):
        lengths = np.random.default_rng(source).geometric(1 / 700, size=40_000)
        write_source(folder / str(source), lengths, is_sparse=False)
    theirs = bench.peer("megatron_peer.py", folder=folder, sources=sources, batches=BATCHES)
    ours = our_figures(bench, folder, sources, BATCHES)
    for measure, own, peer, unit, scale in (
        ("The first start, 16 sources", "start", "first_start", "ms", 1e3),
        ("A later start", "start", "cached_start", "ms", 1e3),
        ("Tokens/s", "rate", "rate", "M", 1e-6),
    ):
        ratio = median(ours[own]) / median(theirs[peer])
        gain = ratio if own == "rate" else 1 / ratio
        yield Row(
            measure,
            spread(ours[own], unit, scale),
            "Megatron: " + spread(theirs[peer], unit, scale),
            f"{gain:.1f} times as fast",
            "at least 2",
            gain >= 2,
        )

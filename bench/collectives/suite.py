"""The suite `collectives` of bench/run. A row has a figure for each size, from 4 KiB to 64 MiB."""

import json
import subprocess
from collections.abc import Iterator
from statistics import median

from rows import Row, Workbench
from stint_job import BIN, MPIRUN

# The seconds of one call in each batch, by collective and bytes.
Timings = dict[str, dict[str, list[float]]]


def rows_for(way: str, ours: Timings, peer: str, theirs: Timings) -> Iterator[Row]:
    def microseconds(times: list[float]) -> str:
        figures = (float(f"{each * 1e6:.3g}") for each in times)
        return " / ".join(f"{each:,.{int(each < 10)}f}" for each in figures) + " µs"

    is_mpi = peer == "Open MPI"
    for name, by_size in ours.items():
        our_times = [median(batches) for batches in by_size.values()]
        their_times = [median(theirs[name][size]) for size in by_size]
        ratios = [other / own for own, other in zip(our_times, their_times, strict=True)]
        least = [0.5 if is_mpi and int(size) < 1 << 20 else 1 for size in by_size]
        yield Row(
            f"`{name}`, {way}",
            microseconds(our_times),
            f"{peer}: {microseconds(their_times)}",
            " / ".join(f"{each:.2f}" for each in ratios) + " times as fast",
            "at least " + " / ".join(map(str, least)),
            all(ratio >= bound for ratio, bound in zip(ratios, least, strict=True)),
        )


def collectives(bench: Workbench) -> Iterator[Row]:
    for ranks in (2, 4):
        shared, tcp = (
            json.loads(bench.finished_job(f"-n {ranks}", program).output.splitlines()[-1])
            for program in ("collectives_bench", "collectives_bench tcp")
        )
        command = [*MPIRUN, "-n", str(ranks), f"{BIN}/collectives_mpi"]
        mpi = json.loads(subprocess.check_output(command).splitlines()[-1])
        yield from rows_for(f"{ranks} ranks, within a host", shared, "Open MPI", mpi)
        gloo = bench.peer("collectives_peer.py", ranks=ranks)
        yield from rows_for(f"{ranks} ranks, TCP", tcp, "Gloo", gloo)

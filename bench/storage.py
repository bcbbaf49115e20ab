"""Measures checkpoints on a disk, plain and encrypted, beside fio and bare AES-GCM."""

import argparse
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from rows import Row, Workbench, spread
from stint_job import BIN, BUILD

SIZES_MIB = (1024, 10240)
# Which is fastest depends on the disk, so the peer is the best of these.
FIO_MODES = (
    "--direct=1 --ioengine=libaio --iodepth=4 --bs=8M",
    "--direct=1 --bs=32M",
    "--bs=8M",
)


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, check=True
    ).stdout.decode()


def evict(folder: Path) -> None:
    """Drops the files from this machine's page cache. Caches below it are the same for all."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Trial:
    """Rounds of every measure at one size, taken in turn so that all meet the same noise."""

    def __init__(self, bench: Workbench, mib: int) -> None:
        self.mib = mib
        self.rates: dict[str, list[float]] = defaultdict(list)
        self.extra_mib = 0.0
        self._folder, key = bench.scratch / "storage", bench.scratch / "key"
        key.write_text(secrets.token_hex(32))
        for _ in range(bench.rounds):
            for mode in FIO_MODES:
                self._fio(mode)
            self._checkpoint("plain")
            self._checkpoint("encrypted", key)
            self._run("AES-GCM", "decrypt", mib)
        for name in "fio write", "fio read":
            self.rates[name] = max((self.rates[name + mode] for mode in FIO_MODES), key=median)

    def rate(self, name: str) -> float:
        return median(self.rates[name])

    def shown(self, name: str) -> str:
        return spread(self.rates[name], "MiB/s")

    def _run(self, name: str, *arguments: object) -> None:
        result = json.loads(output_of(BIN / "storage_bench", *arguments))
        self.rates[name].append(self.mib / result["seconds"])
        self.extra_mib = max(self.extra_mib, result["extra_mib"])

    def _fio(self, mode: str) -> None:
        self._folder.mkdir()
        fio = "fio", "--name=peer", "--output-format=json", *mode.split()
        where = f"--directory={self._folder}", f"--size={self.mib}M"
        for way, more in ("write", ["--end_fsync=1"]), ("read", []):
            job = json.loads(output_of(*fio, *where, f"--rw={way}", *more))["jobs"][0]
            self.rates[f"fio {way}{mode}"].append(job[way]["bw_bytes"] / 2**20)
        self._clear()

    def _checkpoint(self, kind: str, *key: Path) -> None:
        for verb in "save", "restore":
            self._run(f"{kind} {verb}", verb, self._folder, self.mib, *key)
            evict(self._folder)
        self._clear()

    def _clear(self) -> None:
        shutil.rmtree(self._folder)
        os.sync()


def speeds(trial: Trial) -> Iterator[Row]:
    slower = min("plain restore", "AES-GCM", key=trial.rate)
    for measure, ours, peer, least in [
        ("Durable write", "plain save", "fio write", 0.9),
        ("Cold restore", "plain restore", "fio read", 0.9),
        ("Encrypted write", "encrypted save", "plain save", 0.85),
        ("Encrypted restore", "encrypted restore", slower, 0.7),
    ]:
        ratio = trial.rate(ours) / trial.rate(peer)
        yield Row(
            f"{measure}, {trial.mib} MiB",
            trial.shown(ours),
            f"{peer}: {trial.shown(peer)}",
            f"{ratio:.2f}",
            f"at least {least}",
            ratio >= least,
        )
    yield Row(
        f"Peak memory beyond state and snapshot, {trial.mib} MiB",
        f"{trial.extra_mib:.0f} MiB",
        target="at most 256 MiB",
        met=trial.extra_mib <= 256,
    )


def linearity(small: Trial, large: Trial) -> Iterator[Row]:
    for name in "plain save", "plain restore", "encrypted save", "encrypted restore":
        peer = "fio write" if name.endswith("save") else "fio read"
        ratio = small.rate(name) / large.rate(name)
        yield Row(
            f"Time per byte, {name}, {large.mib} MiB over {small.mib} MiB",
            f"{large.mib / large.rate(name):.2f} s and {small.mib / small.rate(name):.2f} s",
            f"{peer}: {small.rate(peer) / large.rate(peer):.2f}",
            f"{ratio:.2f}",
            "at most 1.25",
            ratio <= 1.25,
        )


def storage(bench: Workbench, sizes_mib: Sequence[int] = SIZES_MIB) -> Iterator[Row]:
    trials = []
    for mib in sorted(sizes_mib):
        trials.append(Trial(bench, mib))
        yield from speeds(trials[-1])
    if len(trials) > 1:
        yield from linearity(trials[0], trials[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes-mib",
        nargs="+",
        type=int,
        default=SIZES_MIB,
        help="a save takes twice it in memory",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path, default=BUILD, help="on the disk to be measured")
    given = parser.parse_args()

    print("| Measure | stint | Peer | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    all_met = True
    with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
        for row in storage(Workbench(Path(scratch), given.rounds), given.sizes_mib):
            print(row, flush=True)
            all_met &= row.met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())

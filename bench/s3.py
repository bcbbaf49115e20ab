"""Uploads and downloads beside boto3, to one MinIO server. Start it with bench/run-s3."""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

from rows import Row, spread
from s3_servers import BUCKET, MinIO, isolate_from_aws
from stint_job import BIN

MIB = 1 << 20


class Tuning(NamedTuple):
    part_mib: int
    threads: int


class Seconds(NamedTuple):
    upload: float
    download: float


class Boto:
    """From memory to memory, and like stint without a hash or checksum of the payload."""

    def __init__(self, mib: int) -> None:
        config = Config(
            max_pool_connections=32,
            s3={"payload_signing_enabled": False, "addressing_style": "path"},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            proxies={},
        )
        self.client = boto3.client("s3", region_name="us-east-1", config=config)
        self.sent = os.urandom(mib * MIB)
        self.received = io.BytesIO(bytearray(self.sent))

    def transfer(self, tuning: Tuning) -> Seconds:
        config = TransferConfig(
            multipart_chunksize=tuning.part_mib * MIB,
            max_concurrency=tuning.threads,
            io_chunksize=MIB,
        )
        self.received.seek(0)
        self.received.write(bytes(len(self.sent)))
        start = time.monotonic()
        self.client.upload_fileobj(io.BytesIO(self.sent), BUCKET, "boto", Config=config)
        middle = time.monotonic()
        self.client.download_fileobj(BUCKET, "boto", self.received, Config=config)
        end = time.monotonic()
        self.client.delete_object(Bucket=BUCKET, Key="boto")
        if self.received.getvalue() != self.sent:
            raise RuntimeError("boto3's download differs from its upload")
        return Seconds(middle - start, end - middle)


def transfers(scratch: Path, rounds: int, mib: int) -> Iterator[Row]:
    """The two take turns. In each direction, boto3 counts with the tuning that did best there."""
    isolate_from_aws(scratch)
    tunings = [Tuning(8, 10), Tuning(16, 4), Tuning(32, 8), Tuning(64, 16)]
    ours: list[Seconds] = []
    theirs: dict[Tuning, list[Seconds]] = {each: [] for each in tunings}
    with contextlib.ExitStack() as stack:
        os.environ |= stack.enter_context(MinIO()).variables
        command = [str(BIN / "s3_bench"), f"s3://{BUCKET}/stint", str(mib)]
        stint = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        assert stint.stdin and stint.stdout
        boto = Boto(mib)
        for _ in range(1 + rounds):
            print(file=stint.stdin, flush=True)
            ours.append(Seconds(*map(float, stint.stdout.readline().split())))
            for each in tunings:
                theirs[each].append(boto.transfer(each))

    def speeds(samples: list[Seconds], direction: str) -> list[float]:
        return [mib / getattr(each, direction) for each in samples[1:]]  # The first warms up.

    for direction in Seconds._fields:
        peers = {tuning: speeds(samples, direction) for tuning, samples in theirs.items()}
        best, peer = max(peers.items(), key=lambda each: median(each[1]))
        ratio = median(speeds(ours, direction)) / median(peer)
        yield Row(
            f"S3 {direction}, {mib} MiB",
            spread(speeds(ours, direction), "MiB/s"),
            f"boto3, {best.threads} threads, parts of {best.part_mib} MiB: {spread(peer, 'MiB/s')}",
            f"{ratio:.2f}",
            "1.0",
            ratio >= 1,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mib", type=int, default=256, help="the size of the object")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(transfers(Path(scratch), given.rounds, given.mib))
    print("| Measure | stint | Peer | Ratio | Target |\n|---|---|---|---|---|", *rows, sep="\n")
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())

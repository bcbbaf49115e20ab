#!/usr/bin/env python3
"""Sends a run's values and its ledger to Weights & Biases. WANDB_MODE=offline keeps them local."""

import argparse
import csv
import itertools
import json
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator

import wandb


def by_step(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, float]]]:
    """Sorts the rows of `stint report --csv` on disk, since a long run has millions."""
    samples = sqlite3.connect("")
    samples.execute("CREATE TABLE samples (series TEXT, step INTEGER, value TEXT)")
    samples.executemany(
        "INSERT INTO samples VALUES (:series, :step, :value)", csv.DictReader(lines)
    )
    ordered = samples.execute("SELECT step, series, value FROM samples ORDER BY step, rowid")
    for step, rows in itertools.groupby(ordered, key=lambda row: row[0]):
        yield step, {series: float(value) for _, series, value in rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", help="a directory or a URL, as for `stint report`")
    parser.add_argument("--project", default="stint")
    parser.add_argument("--name")
    given = parser.parse_args()

    with tempfile.NamedTemporaryFile("r", encoding="utf-8", newline="") as table:
        command = ["stint", "report", "--json", "--csv", table.name, given.run_dir]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if done.returncode != 0:
            return done.returncode
        with wandb.init(project=given.project, name=given.name) as run:
            for step, values in by_step(table):
                run.log(values, step=step)
            run.summary.update({"ledger": json.loads(done.stdout)})
    return 0


if __name__ == "__main__":
    sys.exit(main())

#!/usr/bin/env python3
"""Sends a run's values and its ledger to Weights & Biases. WANDB_MODE=offline keeps them local."""

import argparse
import json
import subprocess
import sys
from collections import defaultdict

import wandb


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", help="a directory or a URL, as for `stint report`")
    parser.add_argument("--project", default="stint")
    parser.add_argument("--name")
    given = parser.parse_args()

    command = ["stint", "report", "--json", "--series", given.run_dir]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        return done.returncode
    report = json.loads(done.stdout)
    by_step: dict[int, dict[str, float]] = defaultdict(dict)
    for name, samples in report.pop("series").items():
        for step, _, value in samples:
            by_step[step][name] = value

    with wandb.init(project=given.project, name=given.name) as run:
        for step in sorted(by_step):
            run.log(by_step[step], step=step)
        run.summary.update({"ledger": report})
    return 0


if __name__ == "__main__":
    sys.exit(main())

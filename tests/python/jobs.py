"""Runs jobs in this process or in forks of it, which have PyTorch imported already."""

import multiprocessing.connection
import os
import sys
import traceback

import stint

FORK = multiprocessing.get_context("fork")


class Once:
    """Ends the generation the first time that each of some steps is reached."""

    def __init__(self, *steps):
        self.steps = set(steps)

    def __call__(self, step):
        if step in self.steps:
            self.steps.remove(step)
            raise stint.Regroup("a planted fault")


def start_rank(run_dir, rank, ranks, body, *args, variables=None, **options):
    """A process of the job. It exits with 0 if the body has returned."""

    def main():
        place = {"STINT_RANKS": ranks, "STINT_MIN": ranks, "STINT_LOCAL_RANK": rank}
        os.environ.update({name: str(value) for name, value in (place | (variables or {})).items()})
        try:
            stint.Job(run_dir=run_dir, **options).run(body, *args)
        except stint.ConfigError as problem:
            (run_dir / f"refusal-{rank}").write_text(str(problem))
            sys.exit(2)
        except BaseException:
            traceback.print_exc()
            sys.exit(1)

    process = FORK.Process(target=main, daemon=True)
    process.start()
    return process


def statuses(processes):
    for each in processes:
        each.join(120)
    return [each.exitcode for each in processes]


def run_ranks(run_dir, ranks, body, *args, **options):
    started = [start_rank(run_dir, rank, ranks, body, *args, **options) for rank in range(ranks)]
    assert statuses(started) == [0] * ranks


def refusal_of(run_dir, ranks, body, **options):
    started = [start_rank(run_dir, rank, ranks, body, **options) for rank in range(ranks)]
    first = multiprocessing.connection.wait([each.sentinel for each in started], 120)
    rank = [each.sentinel for each in started].index(first[0])
    for each in started:  # As the launcher would.
        each.kill()
    return (run_dir / f"refusal-{rank}").read_text()

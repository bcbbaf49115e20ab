"""examples/pipeline: three stages, of which rank 1 is a middle one."""

import pytest

from chaos import last_checkpoint
from support import Job, kill, pids, run_to_end

STEPS = 600
PROGRAM = f"pipeline {STEPS}"


def losses(job):
    return [each["loss"] for each in job.events("step")]


@pytest.mark.parametrize(("ranks", "source"), [(6, "peers"), (3, "snapshot")])
def test_the_loss_of_a_middle_stage_changes_no_byte(tmp_path, ranks, source):
    options = f"-n {ranks} --min {ranks}"
    calm = run_to_end(tmp_path / "calm", options, PROGRAM)
    assert losses(calm)[-1] < losses(calm)[0] / 5
    with Job(tmp_path / "run", options, PROGRAM) as job:
        before = pids(job.wait_for_training(ranks, step=50))
        kill(before[1])
        assert job.wait() == 0
    after = pids(job.events("generation")[-1])
    assert [rank for rank in range(ranks) if before[rank] != after[rank]] == [1]
    assert job.events("restore")[-1]["source"] == source
    assert last_checkpoint(job.run_dir) == last_checkpoint(calm.run_dir)


def test_a_rank_of_a_dropped_replica_takes_over_another_stage(tmp_path):
    with Job(tmp_path, "-n 6 --no-respawn", "pipeline 1000000") as job:
        first = job.wait_for_training(6, step=50)
        kill(pids(first)[1])
        second = job.wait_for_training(3)
        assert pids(second) == pids(first)[3:]
        job.wait_for(lambda: job.events("step")[-1].get("spares") == 2)
        job.wait_for_training(3, step=job.events("restore")[-1]["step"] + 200)
        kill(pids(second)[1])
        third = job.wait_for_training(3, step=600, after=second["generation"])
    assert pids(third)[1] in (pids(first)[0], pids(first)[2])
    assert job.events("restore")[-1]["source"] == "snapshot"
    assert losses(job)[-1] < losses(job)[0] / 5

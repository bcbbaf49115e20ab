"""A newcomer warms up and is healed while the others train.

healed_job fails unless it ends with the state of a run without faults.
"""

import contextlib

import pytest

from support import Job, each_step_once, kill, pids, stint_json


def shares(folder, generation):
    lines = [tuple(map(int, line.split())) for line in (folder / "shares").read_text().splitlines()]
    return sorted((index, count) for number, index, count in lines if number == generation)


@contextlib.contextmanager
def growing(folder, first, more, newcomers_env=None, **env):
    """Gives a job that trains short of ranks, once its newcomers have been started."""
    env |= {"FOLDER": folder, "STINT_JOIN_TIMEOUT": 1, "STINT_HEALING_GBIT_PER_S": 1e-6}

    def launch(processes, own):
        options = f"-n {first + more} --min {first} --processes {processes}"
        return Job(folder / "run", options, "healed_job", env | own, shares_gpus=True)

    with launch(first, {}) as job:
        job.wait_for_training(first, step=3)
        with launch(more, newcomers_env or {}) as newcomers:
            yield job
            last = stint_json("ctl", folder / "run", "stop")["step"]
            assert (job.wait(), newcomers.wait()) == (0, 0)
    assert "DIES" in env or each_step_once(folder / "run", last)


def test_the_others_compute_a_step_while_a_newcomer_is_healed(tmp_path):
    with growing(tmp_path, 2, 1, HOLD=1) as job:
        whole = job.wait_for_training(3)
    assert shares(tmp_path, whole["generation"]) == [(0, 2), (1, 2), (2, 2)]
    assert job.events("fault") == []


def test_a_whole_replica_of_a_divided_model_goes_without_a_share(tmp_path):
    with growing(tmp_path, 2, 2, HOLD=1, TENSOR_RANKS=2) as job:
        whole = job.wait_for_training(4)
    assert shares(tmp_path, whole["generation"]) == [(0, 1), (0, 1), (1, 1), (1, 1)]


@pytest.mark.parametrize("victim", ["donor", "newcomer"])
def test_a_death_in_that_step_loses_nothing(tmp_path, victim):
    with growing(tmp_path, 2, 1, DIES=victim) as job:
        [fault] = job.wait_for(lambda: job.events("fault"))
        job.wait_for_training(3, after=fault["generation"])
    assert {each["source"] for each in job.events("restore")[1:]} <= {"peers", "own memory"}


def test_a_newcomer_warms_up_beside_the_job_and_is_admitted_in_one_regrouping(tmp_path):
    with growing(tmp_path, 2, 1, {"WARM_UP": 1}) as job:
        job.wait_for((tmp_path / "warming").exists)
        short = job.wait_for_training(2, step=job.events("step")[-1]["step"] + 20)
        (tmp_path / "warm").touch()
        assert job.wait_for_training(3)["generation"] == short["generation"] + 1
    assert (tmp_path / "warming").read_text() == "3\n"


def test_a_job_of_fixed_size_never_deals_a_larger_share(tmp_path):
    env = {"FOLDER": tmp_path, "STINT_HEALING_GBIT_PER_S": 1e-6}
    with Job(tmp_path / "run", "-n 3 --min 3", "healed_job", env) as job:
        first = job.wait_for_training(3, step=3)
        kill(pids(first)[1])
        later = job.wait_for_training(3, after=first["generation"])
    assert shares(tmp_path, later["generation"]) == [(0, 3), (1, 3), (2, 3)]

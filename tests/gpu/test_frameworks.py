"""Jobs that use graphs and communicators of their own, while their ranks are killed."""

import pytest

from support import BACKEND, SLOWDOWN, Job, each_step_once, kill, pids, run_to_end, steps


@pytest.mark.parametrize("way", ["graph", "adopted", "foreign"])
@pytest.mark.parametrize("loss", ["silence", "garbage", "error"] if BACKEND == "doubles" else [""])
def test_survivors_go_on_after_each_rank_is_killed(tmp_path, way, loss):
    with Job(
        tmp_path, "-n 3", f"framework_job 100000000 {way}", {"DOUBLES_PEER_LOSS": loss}
    ) as job:
        generation = job.wait_for_training(3, step=10)
        killed = []
        for rank in range(3):
            killed.append(pids(generation)[rank])
            survivors = set(pids(generation)) - set(killed)
            kill(killed[-1])
            later = max(steps(tmp_path)) + 10
            generation = job.wait_for_training(3, later, after=generation["generation"])
            assert survivors < set(pids(generation))
    assert [c["pid"] for fault in job.events("fault") for c in fault["culprits"]] == killed
    assert each_step_once(tmp_path, max(steps(tmp_path)))
    if way == "graph":
        trained = {step["generation"] for step in job.events("step")}
        assert len(trained) >= 4
        assert job.events("capture")[-1]["generation"] == max(trained)


@pytest.mark.parametrize("way", ["graph", "adopted", "foreign"])
def test_the_job_finishes_with_the_right_total(tmp_path, way):
    job = run_to_end(tmp_path, "-n 2", f"framework_job 30 {way}")
    assert (len(job.events("generation")), job.events("finish")[0]["step"]) == (1, 30)


@pytest.mark.parametrize(("resize", "origin"), [(1, "shrunk"), (0, "created")])
def test_the_world_shrinks_if_that_is_turned_on(tmp_path, resize, origin):
    """With long steps the kill comes while no collective is under way, which any NCCL survives."""
    program = f"paced_job --steps 6 --step-ms {200 * SLOWDOWN} --state-mib 1"
    variables = {"STINT_RESIZE_COMMUNICATORS": resize}
    with Job(tmp_path, "-n 3 --no-respawn", program, variables) as job:
        kill(pids(job.wait_for_training(3))[2])
        assert job.wait() == 0
    assert [each["origin"] for each in job.events("communicator")] == ["created", origin]
    assert each_step_once(tmp_path, 6)

"""Meshes that share an axis, groups over several axes or chosen ranks, and their metrics."""

import pytest

from support import Job, kill, pids, run_to_end, stint, stint_json


def test_groups_and_experts_come_through_a_kill_a_shrink_and_a_resume(tmp_path):
    with Job(tmp_path, "-n 8 --no-respawn", "mesh_job", {"STEPS": 10**6}) as job:
        kill(pids(job.wait_for_training(8, step=3))[5])
        job.wait_for_training(4, after=1)
        last = stint_json("ctl", tmp_path, "stop")["step"]
        assert job.wait() == 0
    assert job.events("restore")[-1]["source"] == "snapshot"
    job = run_to_end(tmp_path, "-n 8", "mesh_job", {"STEPS": last + 2, "SETTING": "data+context"})
    assert job.events("restore")[-1]["source"] == "checkpoint"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ({"SLIP": "other_axes"}, "agrees on 'the group 'pipeline+context''"),
        ({"SLIP": "other_ranks"}, "in the group 'backwards', which names other members"),
        ({"SLIP": "extra"}, "called for the group 'pipeline+context'"),
        ({"SLIP": "mixes_stages"}, "mixes the stages of 'pipeline'"),
        ({"SLIP": "wrong_alias"}, "mixes the stages of 'pipeline'"),
        ({"SETTING": "tensor"}, "settings for an unknown group 'tensor'"),
    ],
)
def test_a_mistake_is_an_error_and_no_hang(tmp_path, script, words):
    with Job(tmp_path, "-n 8 --hang-timeout 5", "mesh_job", {"STEPS": 5} | script) as job:
        assert job.wait() == 2
    assert words in job.output


def test_the_report_has_each_groups_exposed_time_and_the_bubble(tmp_path):
    job = run_to_end(tmp_path / "run", "-n 8", "mesh_job", {"STEPS": 10})
    timed = job.events("step")[1:]
    report = stint_json("report", job.run_dir)
    groups = {"pipeline", "data+context", "pipeline+expert", "backwards", "ends"}
    assert report["exposed_s"].keys() == groups
    for name, mean in report["exposed_s"].items():
        assert mean == pytest.approx(sum(each[f"exposed.{name}"] for each in timed) / len(timed))
    idle = sum(each["bubble"] * each["pass_s"] for each in timed)
    assert 0 < report["bubble"] == pytest.approx(idle / sum(each["pass_s"] for each in timed))

    text = stint("report", job.run_dir).stdout
    assert stint("report", job.run_dir, "--html", tmp_path / "page").returncode == 0
    for shown in (text, (tmp_path / "page").read_text()):
        assert f"{1e3 * report['exposed_s']['pipeline']:.1f} ms on pipeline" in shown
        assert f"{report['bubble']:.1%}" in shown

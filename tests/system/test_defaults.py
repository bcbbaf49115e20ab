"""What a job with default options keeps of its work, however it ends."""

import os
import shutil
import signal
import subprocess

import pytest

from stint_job import BIN
from support import Job, checkpoints, flip_byte, kill, pids, run_to_end, steps, stint, stint_json

ENDLESS = {"STEPS": 10**8}


def saved_steps(run_dir):
    return [step for step, _ in checkpoints(run_dir)]


def test_checkpoints_are_on_from_the_first_step(tmp_path):
    with Job(tmp_path, "-n 2 --keep-checkpoints 100", "plain_job", ENDLESS) as job:
        job.wait_for(lambda: job.events("interval"))
    assert saved_steps(tmp_path)[0] == 1
    assert job.events("interval")[0]["seconds"] >= 2


@pytest.mark.parametrize(("every", "saved"), [(0, [50]), (30, [30, 50])])
def test_the_flag_sets_the_interval(tmp_path, every, saved):
    run_to_end(tmp_path, f"-n 2 --checkpoint-every {every}", "plain_job", {"STEPS": 50})
    assert saved_steps(tmp_path) == saved


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupt_saves_the_last_step(tmp_path, how):
    with Job(tmp_path, "-n 2", "plain_job", ENDLESS) as job:
        job.wait_for_training(2, step=20)
        job.launcher.send_signal(how)
        assert job.wait() == 128 + how
    assert saved_steps(tmp_path)[-1] == max(steps(tmp_path))


def test_an_interrupt_ends_a_job_whose_survivors_are_too_few_to_settle_a_vote(tmp_path):
    stop_file = tmp_path / "stop"
    options = "-n 3 --min 3 --no-respawn --heartbeat-timeout 2"
    with Job(tmp_path / "run", options, "plain_job", ENDLESS | {"STOP_FILE": stop_file}) as job:
        victim = pids(job.wait_for_training(3, step=20))[1]
        stop_file.touch()
        job.wait_for(lambda: "the others are voting" in job.output)
        kill(victim)
        job.launcher.send_signal(signal.SIGINT)
        assert job.wait() == 130
    assert saved_steps(tmp_path / "run")[-1] >= max(steps(tmp_path / "run")) - 1


def test_a_second_interrupt_ends_a_job_that_cannot_save(tmp_path):
    with Job(tmp_path, "-n 2 --heartbeat-timeout 600", "plain_job", ENDLESS) as job:
        kill(pids(job.wait_for_training(2))[0], how=signal.SIGSTOP)
        job.launcher.send_signal(signal.SIGINT)
        job.wait_for(lambda: "a second ends at once" in job.output)
        job.launcher.send_signal(signal.SIGINT)
        assert job.wait() == 130


def test_an_interrupt_saves_without_a_launcher_too(tmp_path):
    variables = os.environ | {"STINT_RUN_DIR": str(tmp_path), "STEPS": str(10**8)}

    def take_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([BIN / "plain_job"], env=variables, preexec_fn=take_interrupts) as alone:
        while not steps(tmp_path) and alone.poll() is None:
            pass
        alone.send_signal(signal.SIGINT)
        assert alone.wait(60) == 85
    assert saved_steps(tmp_path)[-1] == max(steps(tmp_path))


@pytest.mark.parametrize("how", [signal.SIGUSR1, signal.SIGTERM])
def test_a_notice_that_kills_a_wrapper_script_still_saves(tmp_path, how):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f"#!/bin/sh\n{BIN}/plain_job\nexit $?\n")
    wrapper.chmod(0o755)
    with Job(tmp_path / "run", "-n 2", str(wrapper), ENDLESS) as job:
        job.wait_for_training(2, step=20)
        job.launcher.send_signal(how)
        assert job.wait() == 85
    assert saved_steps(job.run_dir)[-1] == max(steps(job.run_dir))


@pytest.mark.parametrize(("ranks", "last"), [(1, 2), (6, 300)])
def test_an_error_after_the_loop_loses_no_step(tmp_path, ranks, last):
    with Job(tmp_path, f"-n {ranks}", "plain_job", {"STEPS": last, "THROW_AT_END": 1}) as job:
        assert job.wait() == 2
    assert saved_steps(tmp_path)[-1] == last


@pytest.mark.parametrize("own_loop", [0, 1])
@pytest.mark.parametrize("ranks", [1, 4])
def test_an_error_of_all_ranks_within_the_loop_loses_no_step(tmp_path, ranks, own_loop):
    variables = {"STEPS": 100, "THROW_AT": 31, "OWN_LOOP": own_loop}
    with Job(tmp_path, f"-n {ranks}", "plain_job", variables) as job:
        assert job.wait() == 2
    assert saved_steps(tmp_path)[-1] == 30


@pytest.mark.parametrize("own_loop", [0, 1])
def test_an_update_that_throws_halfway_is_not_saved(tmp_path, own_loop):
    variables = {"STEPS": 100, "SLIP": "torn", "OWN_LOOP": own_loop}
    with Job(tmp_path, "-n 1 --checkpoint-every 0", "plain_job", variables) as job:
        assert job.wait() == 2
    assert saved_steps(tmp_path) == []


def test_a_job_saves_before_it_is_given_up_on(tmp_path):
    with Job(tmp_path, "-n 3 --min 3", "plain_job", {"STEPS": 100, "DIE_AT": 31}) as job:
        assert job.wait() == 1
    assert saved_steps(tmp_path)[-1] == 30


def test_the_launcher_gives_up_on_a_crash_whose_step_varies(tmp_path):
    variables = {"STEPS": 100, "SLIP": "leaks"}
    with Job(tmp_path, "-n 1 --checkpoint-every 0", "plain_job", variables) as job:
        assert job.wait() == 1
    assert "giving up" in job.output


def test_only_the_first_epoch_is_taken_for_the_end_of_the_run(tmp_path):
    options = "-n 2 --checkpoint-every 0 --keep-checkpoints 100"
    run_to_end(tmp_path, options, "plain_job", {"STEPS": 50, "SLIP": "epochs"})
    assert saved_steps(tmp_path) == [10, 50]


def test_a_rollback_gives_the_launcher_no_reason_to_give_up(tmp_path):
    options = "-n 2 --min 2 --checkpoint-every 10 --keep-checkpoints 1000"
    with Job(tmp_path, options, "plain_job", ENDLESS) as job:

        def survive_a_kill(generation):
            kill(pids(generation)[1])
            return job.wait_for_training(2, after=generation["generation"])

        last = survive_a_kill(job.wait_for_training(2, step=1000))
        stint_json("rollback", tmp_path, "--to", saved_steps(tmp_path)[0])
        last = job.wait_for_training(2, after=last["generation"])
        for _ in range(12):
            last = survive_a_kill(last)


def test_a_step_whose_loss_is_not_finite_is_not_applied(tmp_path):
    job = run_to_end(tmp_path, "-n 2", "plain_job", {"STEPS": 20, "NAN_LOSS_AT": 7})
    assert "19 updates" in job.output
    assert [each["step"] for each in job.events("step") if "status" in each] == [7]


@pytest.mark.parametrize(("first", "total", "last"), [(5, 10**8, 260), (1, 10, 10)])
def test_a_job_that_applies_no_step_fails(tmp_path, first, total, last):
    with Job(tmp_path, "-n 2", "plain_job", {"STEPS": total, "SKIP_FROM": first}) as job:
        assert job.wait() == 1
    assert "skipped" in job.output
    assert max(steps(tmp_path)) == last


def test_a_job_whose_steps_are_no_longer_applied_says_so(tmp_path):
    job = run_to_end(tmp_path, "-n 2", "plain_job", {"STEPS": 30, "SKIP_FROM": 5})
    assert "the 16 steps up to step 20 were all skipped" in job.output


def test_the_last_finite_checkpoint_stays(tmp_path):
    for total in (10, 20, 30, 40, 50):
        script = {"STEPS": total, "NAN_WEIGHT_AT": 15}
        job = run_to_end(tmp_path, "-n 1 --checkpoint-every 0", "plain_job", script)
    assert saved_steps(tmp_path) == [10, 30, 40, 50]
    assert "at step 50, 'updates' is not finite" in job.output


@pytest.mark.parametrize("is_live", [False, True])
def test_a_rollback_to_a_damaged_checkpoint_is_refused(tmp_path, is_live):
    options = "-n 2 --checkpoint-every 0"
    for total in (10, 20):
        run_to_end(tmp_path, options, "plain_job", {"STEPS": total})
    flip_byte(max(checkpoints(tmp_path)[0][1].glob("*.safetensors")), -1)
    with Job(tmp_path, options, "plain_job", ENDLESS if is_live else {"STEPS": 20}) as job:
        job.wait_for_training(2, step=21) if is_live else job.wait()
        refusal = stint("rollback", tmp_path, "--to", 10)
    assert refusal.returncode != 0
    assert "does not match its checksum" in refusal.stderr
    assert saved_steps(tmp_path) == [10, 20]


@pytest.mark.parametrize("lost", ["manifests", "folder"])
def test_a_run_that_has_lost_its_checkpoints_is_not_started_afresh(tmp_path, lost):
    run_to_end(tmp_path, "-n 1", "plain_job", {"STEPS": 10})
    for manifest in tmp_path.glob("checkpoints/*/manifest.json"):
        manifest.unlink()
    if lost == "folder":
        shutil.rmtree(tmp_path / "checkpoints")
    with Job(tmp_path, "-n 1", "plain_job", {"STEPS": 20}) as job:
        assert job.wait() == 2
    assert "use a new run directory" in job.output
    assert len(job.events("restore")) == 1


def test_hosts_that_do_not_share_the_checkpoint_folder_are_refused_before_training(tmp_path):
    def on_host(name):
        (tmp_path / name).mkdir()
        options = f"-n 2 --processes 1 --checkpoint-dir {tmp_path / 'scratch'}"
        mount = f'mount --bind {tmp_path / name} {tmp_path / "scratch"} && exec "$@"'
        command = [BIN / "stint", "run", *options.split(), "--run-dir", tmp_path / "run"]
        return subprocess.Popen(
            ["unshare", "-rm", "sh", "-c", mount, "-", *command, "--", BIN / "plain_job"],
            env=os.environ | {"STINT_HOST": name, "STEPS": "10"},
            stderr=subprocess.PIPE,
            text=True,
        )

    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode != 0:
        pytest.skip("not here: there are no user namespaces")
    (tmp_path / "scratch").mkdir()
    for each in [on_host("a"), on_host("b")]:
        assert "one that all hosts share" in each.communicate(timeout=120)[1]
        assert each.returncode == 2
    assert steps(tmp_path / "run") == []


def test_a_forked_worker_dies_of_its_parents_signal(tmp_path):
    job = run_to_end(tmp_path, "-n 1", "plain_job", {"STEPS": 3, "FORK_AT": 2})
    assert f"the worker died of {signal.SIGTERM:d}" in job.output


def test_a_copy_of_a_live_run_is_refused_and_leaves_the_original_alone(tmp_path):
    with Job(tmp_path / "run", "-n 2 --checkpoint-every 0", "plain_job", ENDLESS) as job:
        job.wait_for_training(2)
        shutil.copytree(job.run_dir, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
        with Job(tmp_path / "copy", "-n 2", "plain_job", ENDLESS) as copy:
            assert copy.wait() == 2
        assert "is a copy" in copy.output
        job.wait_for_training(2, step=max(steps(job.run_dir)) + 5)
    assert len(job.events("generation")) == 1
    assert not any("spares" in each for each in job.events("step"))


@pytest.mark.parametrize("in_vote", [False, True])
def test_survivors_save_if_the_run_directory_has_been_deleted(tmp_path, in_vote):
    run_dir, stop = tmp_path / "run", tmp_path / "stop"
    variables = ENDLESS | {"STOP_FILE": stop}
    with Job(run_dir, "-n 3 --heartbeat-timeout 2", "plain_job", variables) as job:
        # By its first fault, the launcher has seen the run's records.
        kill(pids(job.wait_for_training(3))[2])
        victim = pids(job.wait_for_training(3, step=100, after=1))[1]
        if in_vote:
            stop.touch()
            job.wait_for(lambda: "the others are voting" in job.output)
        run_dir.rename(tmp_path / "deleted")
        kill(victim)
        assert job.wait() == 1
    assert "have been deleted" in job.output
    assert job.events("restore") == []
    assert saved_steps(run_dir)[-1] >= 100

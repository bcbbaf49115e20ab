"""What a job does with the store of its checkpoints: keys, retention, and a store that lags."""

import secrets
import shutil

import pytest

import stint_job
from support import BIN, TINY_GPT, Job, checkpoints, contents, paced, run_to_end, stint, stint_json


@pytest.fixture
def keys(tmp_path):
    files = [tmp_path / "old.key", tmp_path / "new.key"]
    for each in files:
        each.write_text(secrets.token_hex(32))
    return files


def refusal(run_dir, options, program):
    before = contents(run_dir / "checkpoints")
    with Job(run_dir, options, program) as job:
        assert job.wait() == 2
    assert contents(run_dir / "checkpoints") == before
    return job.output


def test_a_run_is_encrypted_resumed_exported_and_given_a_new_key(tmp_path, keys):
    (old, new), run = keys, tmp_path / "run"
    trainer = f"{TINY_GPT} --exact --steps"
    jobs = [run_to_end(run, f"-n 2 --key-file {old}", f"{trainer} 10")]
    assert not any(b"wte.weight" in data for data in contents(run).values())
    assert "is encrypted; give its key" in refusal(run, "-n 2", f"{trainer} 20")
    assert "key" in refusal(run, f"-n 2 --key-file {new}", f"{trainer} 20")

    rotation = ["--key-file", new, "--former-key-file", old]
    assert stint_json("checkpoint", "rewrap", run, *rotation) == {
        "keys": len(list(run.rglob("stint-keys")))
    }
    jobs.append(run_to_end(run, f"-n 3 --key-file {new}", f"{trainer} 20"))
    newest = checkpoints(run)[-1][1]
    assert stint_json("checkpoint", "verify", newest, "--key-file", new)["ok"]
    assert stint("checkpoint", "verify", newest, "--key-file", old).returncode == 2
    stint_json("checkpoint", "export", newest, tmp_path / "ours", "--key-file", new)

    for steps in (10, 20):
        run_to_end(tmp_path / "plain", "-n 1", f"{trainer} {steps}")
    stint_json("checkpoint", "export", checkpoints(tmp_path / "plain")[-1][1], tmp_path / "theirs")
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs") != {}
    said = str(contents(run)) + "".join(job.output for job in jobs)
    assert not any(key.read_text() in said for key in keys)


def test_a_key_is_never_ignored(tmp_path, keys):
    assert "ignores STINT_KEY_FILE" in refusal(tmp_path, f"-n 2 --key-file {keys[0]}", "minimal")
    for flag, value, words in (
        ("--key-file", "", "but empty"),
        ("--key-command", "nosuch", "no program"),
    ):
        done = stint(
            "run", "-n", 1, flag, value, "--run-dir", tmp_path, "--", *f"{BIN}/{paced(2)}".split()
        )
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert (
        "has no data key" in stint("checkpoint", "rewrap", tmp_path, "--key-file", keys[0]).stderr
    )
    run_to_end(tmp_path, "-n 1", f"{TINY_GPT} --steps 2")
    output = refusal(tmp_path, f"-n 1 --key-file {keys[0]}", f"{TINY_GPT} --steps 4")
    assert "is not encrypted" in output


def test_a_process_without_the_key_is_refused_before_there_is_a_checkpoint(tmp_path, keys):
    run = tmp_path / "run"
    with Job(run, f"-n 1 --key-file {keys[0]}", paced(10**8)) as job:
        job.wait_for_training(1)
    shutil.rmtree(run / "checkpoints")
    assert "is encrypted; give its key" in refusal(run, "-n 1", paced(2))


def test_a_process_without_the_key_is_refused_even_if_it_comes_first(tmp_path, keys):
    options = "-n 2 --min 2 --processes 1"
    with Job(tmp_path / "run", options, paced(10**8)) as first:
        first.wait_for(lambda: first.events("admission"))
        with Job(first.run_dir, f"{options} --key-file {keys[0]}", paced(10**8)):
            assert first.wait() == 2
    assert "is encrypted; give its key" in first.output


@pytest.mark.parametrize(("failures", "status"), [(2, 0), (1000, 2)])
def test_a_key_command_is_tried_before_training_and_may_fail_briefly(tmp_path, failures, status):
    command, calls = tmp_path / "kms", tmp_path / "calls"
    command.write_text(
        f'#!/bin/sh\necho >>{calls}\n[ "$(wc -l <{calls})" -gt {failures} ] || exit 1\n'
        '[ "$1" = wrap ] && exec base64 || exec base64 -d\n'
    )
    command.chmod(0o700)
    with Job(tmp_path / "run", f"-n 1 --key-command {command}", paced(3)) as job:
        assert job.wait() == status
    assert ("ended `wrap` with status 1; correct the key command" in job.output) == (status == 2)
    assert len(job.events("step")) == (0 if status else 3)


def test_a_mount_that_cannot_create_a_file_only_once_is_refused_at_once(tmp_path):
    mount = {"LD_PRELOAD": BIN / "storage_faults.so", "NO_LINKS": 1, "NO_EXCLUSIVE_RENAME": 1}
    with Job(tmp_path, "-n 2", paced(3), mount) as job:
        assert job.wait() == 2
    assert f"cannot make a hard link in {tmp_path}" in job.output
    assert list(tmp_path.iterdir()) == []


NO_INPUT = ["sh", "-c", 'exec "$@" </dev/null', "-"]


def saving(steps):
    return paced(steps, "--checkpoint-every 2")


@pytest.mark.parametrize("quirk", ["NO_LINKS", "HELD_OPEN"])
def test_a_run_saves_and_resumes_on_a_double_of_a_network_file_system(tmp_path, quirk):
    mount = {"LD_PRELOAD": BIN / "storage_faults.so", "FAULT_AT": 0, quirk: 1}
    for steps in (2, 4, 6, 8):
        with stint_job.Job(
            tmp_path, "-n 2 --keep-checkpoints 2", saving(steps), mount, NO_INPUT
        ) as job:
            assert job.wait() == 0
    assert {each["status"] for each in job.events("checkpoint")} == {"staged", "durable"}
    assert job.events("warning") == []
    assert [step for step, _ in checkpoints(tmp_path)] in ([6, 8], [4, 6, 8])
    assert any(tmp_path.rglob(".nfs*")) == (quirk == "HELD_OPEN")


def test_retention_reaches_another_disk_through_a_link_but_not_another_run(tmp_path):
    old, new, disk = (tmp_path / name for name in ("old", "new", "disk"))
    run_to_end(old, "-n 1", saving(2))
    before, (_, start) = contents(old), checkpoints(old)[-1]
    new.mkdir()
    (new / "checkpoints").symlink_to(old / "checkpoints")
    assert f"link to the checkpoints of the run {old}" in refusal(new, "-n 1", saving(4))

    disk.mkdir()
    (disk / start.name).symlink_to(start)
    (new / "checkpoints").unlink()
    (new / "checkpoints").symlink_to(disk)
    for steps in (4, 6, 8):
        job = run_to_end(new, "-n 1 --keep-checkpoints 2", saving(steps))
    assert job.events("restore")[0]["step"] == 2
    assert [step for step, _ in checkpoints(new)] == [6, 8]
    assert contents(old) == before


def test_a_rendezvous_serves_one_run_directory_wherever_that_moves(tmp_path):
    options = f"-n 1 --rendezvous {tmp_path}/meet"
    run_to_end(tmp_path / "a", options, saving(2))
    assert "belongs to another run directory" in refusal(tmp_path / "b", options, saving(2))
    job = run_to_end((tmp_path / "a").rename(tmp_path / "moved"), options, saving(4))
    assert job.events("restore")[-1]["step"] == 2


def test_a_relaunch_that_looks_elsewhere_for_its_checkpoints_does_not_start_afresh(tmp_path):
    run_to_end(tmp_path / "a", f"-n 1 --checkpoint-dir {tmp_path}/apart", f"{TINY_GPT} --steps 2")
    run_to_end(tmp_path / "b", "-n 1", f"{TINY_GPT} --steps 2")
    typo = f"--checkpoint-dir {tmp_path}/typo"
    for run, options in ("a", ""), ("a", typo), ("b", typo):
        output = refusal(tmp_path / run, f"-n 1 {options}", f"{TINY_GPT} --steps 4")
        assert "this run keeps its checkpoints in" in output


def test_one_checkpoint_in_so_many_steps_stays_for_good(tmp_path):
    for steps in (4, 8, 12, 16, 20, 24, 28):
        options = "-n 1 --keep-checkpoints 2 --keep-every 10"
        run_to_end(tmp_path, options, f"{TINY_GPT} --steps {steps} --sample 0")
    assert [step for step, _ in checkpoints(tmp_path)] == [12, 20, 24, 28]


def test_training_goes_on_without_its_store_and_says_how_far_that_lags(tmp_path):
    run, apart = tmp_path / "run", tmp_path / "apart"
    (tmp_path / "disk").mkdir()
    apart.symlink_to(tmp_path / "disk")

    def point_at(target):
        (tmp_path / "link").symlink_to(target)
        (tmp_path / "link").replace(apart)

    with Job(run, f"-n 2 --checkpoint-dir {apart}", paced(10**8, "--checkpoint-every 20")) as job:
        job.wait_for(lambda: checkpoints(apart))
        point_at("/dev/null")
        job.wait_for(lambda: "8 saves in a row were late or failed" in job.output)
        stranded = checkpoints(tmp_path / "disk")[-1][0]
        lag = job.events("lag")[-1]
        assert lag["step"] - lag["steps"] <= stranded
        assert lag["steps"] >= 20 * lag["missed"]
        point_at(tmp_path / "disk")
        job.wait_for(lambda: checkpoints(apart)[-1][0] > lag["step"])
        assert len(job.events("generation")) == 1
    report = stint_json("report", run)
    assert report["missed_saves"] >= 8
    assert report["worst_lag_steps"] >= lag["steps"]

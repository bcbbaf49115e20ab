"""Rolling a live or a stopped run back, and forking it."""

import json
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from steering import ENDLESS, commands, refusal
from support import (
    BIN,
    TINY_GPT,
    Job,
    checkpoints,
    contents,
    flip_byte,
    kill,
    paced,
    pids,
    run_to_end,
    stint_json,
)

EXACT = f"{TINY_GPT} --exact --zero --sample 0 --validate-every 0 --checkpoint-every"
TRAINER = f"{EXACT} 20 --steps 1000000"
KEEP_ALL = "--keep-checkpoints 10000"


def exported(checkpoint):
    with tempfile.TemporaryDirectory() as out:
        stint_json("checkpoint", "export", checkpoint, out)
        return contents(Path(out))


def first_checkpoints(job, count):
    job.wait_for_training(2)
    return job.wait_for(lambda: (found := checkpoints(job.run_dir))[count - 1 :] and found)


def weights_at_a_common_step(one, other, after):
    """A save can be skipped, so the step is not known in advance."""

    def probe():
        ours, theirs = (dict(checkpoints(job.run_dir)) for job in (one, other))
        return [(ours[step], theirs[step]) for step in ours if step in theirs and step > after]

    other.wait_for_training(1)
    return map(exported, one.wait_for(probe)[0])


def test_a_live_rollback_replays_to_the_bytes_of_an_undisturbed_run(tmp_path):
    with Job(tmp_path / "run", f"-n 2 {KEEP_ALL}", TRAINER) as job:
        (target, _), *_, (reached, _) = first_checkpoints(job, 3)
        stint_json("rollback", job.run_dir, "--to", target)
        job.wait_for_training(2, after=1)
        with Job(tmp_path / "calm", f"-n 1 {KEEP_ALL}", TRAINER) as calm:
            ours, theirs = weights_at_a_common_step(job, calm, after=reached)
    assert ours == theirs != {}
    assert [(e["source"], e["step"]) for e in job.events("restore")[1:]] == [("checkpoint", target)]
    assert (commands(job), job.events("fault")) == ([("rollback", target)], [])
    report = stint_json("report", job.run_dir)
    assert report["repeated_steps"] >= reached - target
    assert report["badput"]["repeated_work"] > 0


def test_a_rollback_that_skips_data_gives_the_bytes_of_a_fork_that_does(tmp_path):
    with Job(tmp_path / "run", f"-n 2 {KEEP_ALL}", TRAINER) as job:
        (target, base), (later, abandoned) = first_checkpoints(job, 2)[:2]
        skip = ["--skip-data", f"{7 * target + 10}:{7 * target + 500}"]
        stint_json("fork", base, tmp_path / "fork", *skip)
        stint_json("rollback", job.run_dir, "--to", target, *skip)
        kill(pids(job.wait_for_training(2, after=1))[1])
        with Job(tmp_path / "fork", f"-n 1 {KEEP_ALL}", TRAINER) as fork:
            ours, theirs = weights_at_a_common_step(job, fork, after=later)
    assert ours == theirs != {}
    losses = [e["loss"] for e in job.events("step") if e["step"] in (target + 1, target + 2)]
    assert (losses[0] == losses[2], losses[1] == losses[-1]) == (True, False)
    assert abandoned not in dict(checkpoints(job.run_dir)).values()


@pytest.mark.parametrize("delay", [0, 0.02, 0.1])
def test_killing_everything_straight_after_a_rollback_resumes_from_it(tmp_path, delay):
    """The snapshots of the abandoned steps outlive the job."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        variables = {"STINT_SNAPSHOT_MEMORY": f"{memory}/job"}
        program = paced(10**8, "--sharded --checkpoint-every 60")
        with Job(tmp_path, "-n 2", program, variables) as job:
            target = first_checkpoints(job, 2)[0][0]
            stint_json("rollback", tmp_path, "--to", target)
            time.sleep(delay)
        replayed = [e["step"] for e in job.events("step") if e["generation"] > 1]
        last = job.events("generation")[-1]["generation"]
        with Job(tmp_path, "-n 2", program, variables) as job:
            job.wait_for_training(2, after=last)
    assert target <= job.events("restore")[-1]["step"] <= max(replayed, default=target) + 1


def test_a_stopped_run_rolls_back_and_what_it_abandoned_is_never_a_fallback(tmp_path):
    for steps in (10, 20, 30):
        job = run_to_end(tmp_path, "-n 2", f"{EXACT} 0 --steps {steps}")
    before = contents(tmp_path)
    assert "these steps have: 10, 20, 30" in refusal("rollback", tmp_path, "--to", 15)
    for skip in "9:3", "", "7", "99999999999999999999:5":
        assert "not BEGIN:END" in refusal("rollback", tmp_path, "--to", 10, "--skip-data", skip)
    assert contents(tmp_path) == before

    stint_json("rollback", tmp_path, "--to", "000000000010")
    assert [step for step, _ in checkpoints(tmp_path)] == [10]
    assert stint_json("report", tmp_path)["repeated_steps"] == 20
    stint_json("rollback", tmp_path, "--to", 20)
    for each in (tmp_path / "generations").iterdir():
        each.unlink()
    run_to_end(tmp_path, "-n 3", f"{EXACT} 0 --steps 25")
    assert job.events("restore")[-1]["step"] == 20
    assert "these steps have: 10, 20, 25" in refusal("rollback", tmp_path, "--to", 30)

    for _, folder in checkpoints(tmp_path):
        next(folder.glob("*.safetensors")).unlink()
    assert list(tmp_path.glob("checkpoints/*step-*30/manifest.json"))
    with Job(tmp_path, "-n 1", f"{EXACT} 0 --steps 40") as job:
        assert job.wait() == 2
    assert "no checkpoint is sound" in job.output


def test_a_live_rollback_to_a_step_without_a_checkpoint_changes_nothing(tmp_path):
    with Job(tmp_path, "-n 2", ENDLESS) as job:
        job.wait_for_training(2)
        saved = stint_json("ctl", tmp_path, "save")["step"]
        assert f"these steps have: {saved}\n" in refusal("rollback", tmp_path, "--to", 10**7)
        job.wait_for_training(2, step=job.events("step")[-1]["step"] + 5)
    assert len(job.events("generation")) == 1
    assert "refused" in job.events("command")[-1]


@pytest.mark.parametrize("options", ["", "--restart-processes"])
def test_a_loop_rolls_itself_back(tmp_path, options):
    script = {"STEPS": 40, "FLAT": 1, "SPIKE_AT": 25, "STINT_CHECKPOINT_EVERY": 10}
    job = run_to_end(tmp_path, f"-n 3 {options}", "scripted_job", script)
    ((name, target),) = commands(job)[1:]
    assert "has no checkpoint" in job.events("command")[0]["refused"]
    assert (name, job.events("restore")[-1]["step"]) == ("rollback", target)
    assert job.events("result")[-1]["updates"] == 40
    assert stint_json("report", tmp_path)["repeated_steps"] == 25 - target


def test_a_fork_refuses_a_damaged_source_and_a_used_directory(tmp_path):
    run_to_end(tmp_path / "run", "-n 2", f"{EXACT} 0 --steps 3")
    ((_, source),) = checkpoints(tmp_path / "run")
    assert "is not empty" in refusal("fork", source, tmp_path / "run")
    assert "no manifest.json" in refusal("fork", tmp_path / "run", tmp_path / "new")
    flip_byte(shard := next(source.glob("*.safetensors")))
    assert str(shard) in refusal("fork", source, tmp_path / "new")
    assert contents(tmp_path / "new") == {}


def test_a_job_with_another_rendezvous_is_not_taken_for_a_stopped_one(tmp_path):
    (tmp_path / "key").write_text("5a" * 32)
    run, apart = tmp_path / "run", tmp_path / "apart"
    places = f"--rendezvous {tmp_path}/meeting --checkpoint-dir {apart} --key-file {tmp_path}/key"
    with Job(run, f"-n 2 {places}", ENDLESS) as job:
        job.wait_for_training(2)
        saved = stint_json("ctl", run, "save", *places.split()[:2])["step"]
        for folder in run, apart:
            assert "its --rendezvous, or --stopped" in refusal("rollback", folder, "--to", saved)
        stint_json("rollback", run, "--to", saved, *places.split())
        job.wait_for_training(2, after=1)
    assert job.events("restore")[-1]["step"] == saved


def test_a_job_that_was_taken_for_stopped_takes_the_rollback_at_its_next_checkpoint(tmp_path):
    """From another pid namespace, a suspended job looks like one on hosts that are gone."""
    program = paced(10**8, "--checkpoint-every 20")
    with Job(tmp_path, f"-n 1 --heartbeat-timeout 4 {KEEP_ALL}", program) as job:
        first = job.wait_for_training(1, step=50)
        target = job.wait_for(lambda: checkpoints(tmp_path))[0][0]
        kill(*pids(first), how=signal.SIGSTOP)
        elsewhere = ["unshare", "--map-root-user", "--pid", "--fork", BIN / "stint"]
        subprocess.run([*elsewhere, "rollback", tmp_path, "--to", str(target)], check=True)
        kill(*pids(first), how=signal.SIGCONT)
        job.wait_for_training(1, after=1)
    assert job.events("restore")[-1]["step"] == target


def test_a_rollback_whose_checkpoint_is_then_damaged_can_be_replaced(tmp_path):
    for steps in (10, 20):
        run_to_end(tmp_path, "-n 1", f"{EXACT} 0 --steps {steps}")
    shard = next(checkpoints(tmp_path)[0][1].glob("*.safetensors"))
    stint_json("rollback", tmp_path, "--to", 10)
    flip_byte(shard)
    with Job(tmp_path, "-n 1", f"{EXACT} 0 --steps 30") as job:
        assert job.wait() == 2
    stint_json("rollback", tmp_path, "--to", 20)
    assert run_to_end(tmp_path, "-n 1", f"{EXACT} 0 --steps 30").events("restore")[-1]["step"] == 20


def test_a_live_job_refuses_a_checkpoint_that_it_could_not_load(tmp_path):
    run_to_end(tmp_path, "-n 1", "scripted_job", {"STEPS": 3})
    run_to_end(tmp_path, "-n 1 --allow-new more", "scripted_job", {"STEPS": 6, "EXTRA": "more"})
    with Job(tmp_path, "-n 2", "scripted_job", {"STEPS": 10**8, "EXTRA": "more"}) as job:
        job.wait_for_training(2)
        assert "lacks 'more'" in refusal("rollback", tmp_path, "--to", 3)


def test_skips_are_inherited_by_later_rollbacks_and_forks(tmp_path):
    def skipped(run):
        last = max(run.glob("checkpoints/history-*.json"))
        return [(each["begin"], each["end"]) for each in json.loads(last.read_text())["skipped"]]

    run, fork = tmp_path / "run", tmp_path / "fork"
    run_to_end(run, "-n 1", f"{EXACT} 0 --steps 10")
    stint_json("rollback", run, "--to", 10, "--skip-data", "500:900")
    run_to_end(run, "-n 1", f"{EXACT} 0 --steps 20")
    (tmp_path / "best").symlink_to(checkpoints(run)[-1][1])
    stint_json("fork", tmp_path / "best", fork, "--skip-data", "900:950")
    assert skipped(fork) == [(500, 950)]
    stint_json("rollback", fork, "--to", 20, "--skip-data", "0:5", "--stopped")
    assert skipped(fork) == [(0, 5), (500, 900)]
    stint_json("rollback", run, "--to", 10)
    assert skipped(run) == []

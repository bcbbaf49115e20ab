"""Sharded state comes back from host memory. The programs check it after each restore."""

import contextlib
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from support import (
    SLOWDOWN,
    TINY_GPT,
    Job,
    checkpoints,
    kill,
    paced,
    pids,
    read_safetensors,
    run_to_end,
    steps,
)

ENDLESS = paced(10**8, "--sharded")
SLOT_BYTES, IMAGE_START = 1 << 40, 2 << 20


@pytest.fixture
def memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def sources(job):
    return [each["source"] for each in job.events("restore")]


def sources_of_lost_state(job):
    """A candidate other than the coordinator knows of no replacement, and may regroup alone."""
    return set(sources(job)[1:]) - {"own memory"}


def steps_lost(job):
    """In each restore but the first."""
    made = job.events("step")
    return [
        max(step["step"] for step in made if step["generation"] < each["generation"]) - each["step"]
        for each in job.events("restore")[1:]
    ]


def damage(path):
    """Three slots are for a process's own snapshots, and two for its peer's."""
    with path.open("r+b") as file:
        for slot in (0, 1, 3, 4):
            if slot * SLOT_BYTES < path.stat().st_size:
                os.pwrite(file.fileno(), b"rot" * 100, slot * SLOT_BYTES + IMAGE_START + 8192)


@pytest.mark.parametrize(("bound", "memory_every", "peer_every"), [(1, 1, 1), (3, 1, 1), (6, 2, 6)])
def test_no_kill_loses_more_steps_than_the_bound(tmp_path, bound, memory_every, peer_every):
    """Steps take no time here, so the copies to the other host are always behind."""
    chance = random.Random(bound)
    program = "paced_job --steps 100000000 --step-ms 0 --state-mib 8 --sharded"
    launches = {}

    def launch(host):
        variables = {"STINT_HOST": host, "STINT_MAX_LOST_STEPS": bound}
        variables |= {"STINT_SNAPSHOT_EVERY": memory_every, "STINT_REPLICATE_EVERY": peer_every}
        launches[host] = Job(tmp_path, "-n 4 --processes 2", program, variables, shares_gpus=True)

    try:
        launch("a")
        launch("b")
        generation = launches["a"].wait_for_training(4, step=2)
        for whole_host in [False, True] * 4:
            victim = chance.choice(generation["members"])
            launches["a"].wait_for_training(4, step=max(steps(tmp_path)) + 2 * bound)
            time.sleep(chance.uniform(0, 0.02))
            if whole_host:
                launches[victim["host"]].kill_everything()
                launch(victim["host"])
            else:
                kill(victim["pid"])
            generation = launches["a"].wait_for_training(4, after=generation["generation"])
    finally:
        for each in launches.values():
            each.kill_everything()
    job = launches["a"]
    assert sources_of_lost_state(job) == {"snapshot"}
    assert max(steps_lost(job)) <= bound
    assert job.events("snapshots")[0]["replicas"] == "another host"


def on_host(name, run_dir, options, program, variables=None):
    variables = {"STINT_HOST": name} | (variables or {})
    return Job(run_dir, f"{options} --processes 1", program, variables, shares_gpus=True)


def test_a_lost_process_costs_the_memory_interval_and_a_lost_host_the_peer_interval(tmp_path):
    tiers = {"STINT_SNAPSHOT_EVERY": 5, "STINT_REPLICATE_EVERY": 10**6}
    arguments = (tmp_path, "-n 2", ENDLESS, tiers | {"STINT_MAX_LOST_STEPS": 10**6})
    with on_host("a", *arguments) as job, on_host("b", *arguments) as doomed:
        first = job.wait_for_training(2, step=60)
        kill(*doomed.processes())
        second = job.wait_for_training(2, after=first["generation"])
        resumed = job.events("restore")[-1]["step"]
        job.wait_for_training(2, step=resumed + 60)
        doomed.kill_everything()
        job.wait_for_training(1, after=second["generation"])
    assert set(sources(job)[1:]) == {"snapshot"}
    assert job.events("restore")[-1]["step"] == resumed
    assert job.events("snapshots")[0]["bytes_per_host"] // 2**20 == 5 * 3


@pytest.mark.parametrize("attempt", range(3))
def test_a_regroup_that_cuts_a_copy_short_leaves_the_bound_standing(tmp_path, attempt):
    """The state stays in own memory, and a host is lost while the next snapshot is under way."""
    script = {"STEPS": 10**8, "FLAT": 1, "ROWS": 400_000, "STINT_MAX_LOST_STEPS": 4}
    script |= {"THROW_ONCE_AT": 6 + attempt}
    with (
        on_host("a", tmp_path, "-n 2", "scripted_job", script) as job,
        on_host("b", tmp_path, "-n 2", "scripted_job", script) as doomed,
    ):
        job.wait_for_training(2, after=1)
        doomed.kill_everything()
        job.wait_for_training(1)
    assert sources(job)[1:] == ["own memory", "snapshot"]
    assert max(steps_lost(job)) <= 4


def test_survivors_wait_for_replacements_whose_launchers_have_the_rest(tmp_path):
    with contextlib.ExitStack() as stack:
        job, *others = (stack.enter_context(on_host(h, tmp_path, "-n 3", ENDLESS)) for h in "abc")
        first = job.wait_for_training(3, step=10)
        victims = [pid for each in others for pid in each.processes()]
        launchers = [each.launcher.pid for each in others]
        kill(*launchers, *victims, how=signal.SIGSTOP)
        kill(*victims)
        job.wait_for(lambda: job.events("waiting"))
        kill(*launchers, how=signal.SIGCONT)
        job.wait_for_training(3, after=first["generation"])
    assert sources_of_lost_state(job) == {"snapshot"}


def test_snapshots_of_another_fingerprint_are_refused(tmp_path, memory):
    variables = {"STINT_SNAPSHOT_MEMORY": memory / "job"}
    program = f"{TINY_GPT} --steps 100000 --checkpoint-every 0 --zero --seed"
    with Job(tmp_path, "-n 2", f"{program} 1", variables) as job:
        job.wait_for_training(2, step=3)
    with Job(tmp_path, "-n 2", f"{program} 2", variables) as job:
        assert job.wait() == 2
    assert "its --seed is 1, not 2" in job.output


def test_snapshots_of_a_sampler_with_another_seed_are_refused(tmp_path, memory):
    script = {"STINT_SNAPSHOT_MEMORY": memory / "job", "STEPS": 10**6, "FLAT": 1}
    with Job(tmp_path, "-n 2", "scripted_job", script | {"SEED": 1}) as job:
        job.wait_for_training(2, step=40)
    shutil.rmtree(tmp_path / "checkpoints")  # One of the same step would be asked instead.
    with Job(tmp_path, "-n 2", "scripted_job", script | {"SEED": 2}) as job:
        assert job.wait() == 2
    assert "the newest snapshot was trained on other data" in job.output


def test_restarted_processes_that_are_too_few_save_their_snapshots(tmp_path):
    arguments = (tmp_path, "-n 2 --min 2 --restart-processes", ENDLESS, {"STINT_JOIN_TIMEOUT": 1})
    with on_host("a", *arguments) as job, on_host("b", *arguments) as doomed:
        job.wait_for_training(2, step=10)
        doomed.kill_everything()
        assert job.wait_for(lambda: checkpoints(tmp_path))[-1][0] >= max(steps(tmp_path)) - 32


def test_a_hang_is_named_before_the_processes_restart(tmp_path):
    script = {"STEPS": 20, "HANG_AT": 5, "CANNOT_UNWIND": 1}
    options = f"-n 3 --restart-processes --hang-timeout {2 * SLOWDOWN}"
    job = run_to_end(tmp_path, options, "scripted_job", script)
    hung = job.events("generation")[0]["members"][2:]
    assert [(f["cause"], f["culprits"]) for f in job.events("fault")] == [("process hung", hung)]


def test_a_lost_rank_needs_no_checkpoint_and_regrowing_loses_nothing(tmp_path):
    with Job(tmp_path, "-n 3 --no-respawn", paced(200, "--sharded"), shares_gpus=True) as job:
        kill(job.wait_for_training(3, step=10)["coordinator_pid"])
        job.wait_for_training(2)
        run_to_end(tmp_path, "-n 3 --processes 1", paced(200, "--sharded"))
        assert job.wait() == 0
    assert sources(job) == ["initial values", "snapshot", "snapshot"]
    assert steps_lost(job)[1] == 0
    assert "snapshots take 12.0 MiB on a host, in memory owned by the launcher" in job.output


def test_snapshots_outlive_all_of_a_launchers_processes(tmp_path):
    with Job(tmp_path, "-n 3", ENDLESS) as job:
        first = job.wait_for_training(3, step=10)
        kill(*pids(first), how=signal.SIGSTOP)
        kill(*pids(first))
        job.wait_for_training(3, after=first["generation"])
    assert sources(job)[-1] == "snapshot"


def test_a_named_file_outlives_the_launcher_and_ends_with_the_job(tmp_path, memory):
    variables = {"STINT_SNAPSHOT_MEMORY": memory / "job"}
    with Job(tmp_path / "run", "-n 3", ENDLESS, variables) as job:
        job.wait_for_training(3, step=10)
    with Job(tmp_path / "run", "-n 2", ENDLESS, variables) as job:
        job.wait_for_training(2)
    assert sources(job) == ["initial values", "snapshot"]

    shutil.rmtree(tmp_path / "run")
    (tmp_path / "run/checkpoints/gen-00000009-step-000000000001").mkdir(parents=True)
    another_run = run_to_end(tmp_path / "run", "-n 2", paced(5, "--sharded"), variables)
    assert sources(another_run) == ["initial values"]
    assert list(memory.iterdir()) == []


@pytest.mark.parametrize(("hosts", "source"), [("a", "snapshot"), ("ab", "checkpoint")])
def test_a_damaged_copy_is_named_and_the_next_tier_is_used(tmp_path, memory, hosts, source):
    """The one checkpoint is older than all snapshots. A newer one would leave them unread."""
    run_to_end(tmp_path, "-n 2", paced(5, "--sharded --checkpoint-every 5"))

    def launch(host):
        variables = {"STINT_HOST": host, "STINT_SNAPSHOT_MEMORY": memory / host}
        return Job(tmp_path, "-n 2 --processes 1", ENDLESS, variables, shares_gpus=True)

    with launch("a") as job, launch("b"):
        first = job.wait_for_training(2, step=15)
        kill(*pids(first), how=signal.SIGSTOP)
    for host in hosts:
        damage(memory / host)
    with launch("a") as job, launch("b"):
        job.wait_for_training(2, after=first["generation"])
        assert sources(job) == ["initial values", "checkpoint", source]
        assert 1 <= len(job.events("damage")) <= 8
        assert "snapshot on" in job.events("damage")[0]["cause"]


def test_a_step_that_a_later_generation_abandoned_never_comes_back(tmp_path, memory):
    program = paced(10**8, "--sharded --checkpoint-every 50")
    with Job(tmp_path, "-n 2", program, {"STINT_SNAPSHOT_MEMORY": memory / "old"}) as job:
        job.wait_for(lambda: checkpoints(tmp_path) and 5 < max(steps(tmp_path)) % 50 < 25)
    with Job(tmp_path, "-n 2", ENDLESS) as job:
        job.wait_for_training(2, after=1)
    with Job(tmp_path, "-n 2", ENDLESS, {"STINT_SNAPSHOT_MEMORY": memory / "old"}) as job:
        job.wait_for_training(2, after=2)
    assert sources(job)[1:] == ["checkpoint", "checkpoint"]


@pytest.mark.parametrize("sharded", [0, 1])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_framework_that_cannot_unwind_restarts_from_snapshots(tmp_path, sharded, victim):
    script = {"STEPS": 150, "CANNOT_UNWIND": 1, "FLAT": sharded, "STINT_MAX_LOST_STEPS": 1}
    with Job(tmp_path, "-n 3 --restart-processes", "scripted_job", script) as job:
        first = job.wait_for_training(3, step=10)
        kill(pids(first)[victim])
        assert job.wait() == 0
    assert not set(pids(first)) & set(pids(job.events("generation")[-1]))
    assert [each["culprits"] for each in job.events("fault")] == [[first["members"][victim]]]
    assert sources(job) == ["initial values", "snapshot"]
    assert max(steps_lost(job)) <= 1


def test_processes_also_restart_to_let_a_newcomer_in(tmp_path):
    script = {"STEPS": 300, "CANNOT_UNWIND": 1, "STINT_JOIN_TIMEOUT": 2}
    options = "-n 3 --restart-processes --processes"
    with Job(tmp_path, f"{options} 2", "scripted_job", script, shares_gpus=True) as job:
        job.wait_for_training(2)
        run_to_end(tmp_path, f"{options} 1", "scripted_job", script)
        assert job.wait() == 0
    assert (sources(job)[-1], job.events("restore")[-1]["ranks"]) == ("snapshot", 3)
    assert max(steps_lost(job)) == 0


def test_a_tensor_that_is_added_between_two_saves_is_saved(tmp_path):
    script = {"STEPS": 10, "GROW_AT": 7, "FLAT": 1, "STINT_CHECKPOINT_EVERY": 5}
    run_to_end(tmp_path, "-n 1", "scripted_job", script)
    names = [
        {name for shard in folder.glob("*.safetensors") for name in read_safetensors(shard)}
        for _, folder in checkpoints(tmp_path)
    ]
    assert names[-1] - names[0] == {"late"}


def test_memory_that_is_unfit_is_refused_and_left_alone(tmp_path, memory):
    (memory / "notes").write_text("not a snapshot")
    for path, words in [
        (memory / "notes", "holds something else"),
        (memory / "no/folder", "No such file"),
        (memory, "Is a directory"),
        (Path("/sys/snapshots"), "not on a tmpfs"),
    ]:
        with Job(tmp_path, "-n 2", ENDLESS, {"STINT_SNAPSHOT_MEMORY": path}) as job:
            assert job.wait() == 2
        assert f"cannot keep snapshots in {path}: " in job.output
        assert words in job.output
    assert (memory / "notes").read_text() == "not a snapshot"

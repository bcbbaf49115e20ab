"""Flipped bits in sharded state, and spikes of the loss.

corrupted_job fails unless it ends with the state of a run without faults.
"""

import contextlib
import random

import pytest

from launchers import hosts
from support import Job, checkpoints, read_safetensors, run_to_end, stint_json

# Stragglers could be found on a busy machine.
QUIET = {"STINT_STRAGGLER_FACTOR": 0, "STINT_REPLAY_SPIKES": 1}


@contextlib.contextmanager
def endless(tmp_path, count, options, **env):
    """Gives host0's job, and afterwards stops the run."""
    env = QUIET | {"STEPS": 10**8, "FAULT_HOST": "host1", "ONCE_DIR": tmp_path / "once"} | env
    with hosts(tmp_path / "run", count, options, "corrupted_job", env) as jobs:
        yield jobs["host0"]
        stint_json("ctl", tmp_path / "run", "stop")
        assert [job.wait() for job in jobs.values()] == [0] * count


def findings(job):
    return [(each["host"], each["check"], each["remedy"]) for each in job.events("finding")]


def shards_of(job):
    return sorted(checkpoints(job.run_dir)[-1][1].glob("*.safetensors"))


def replays(job):
    return [(each["cause"], each["evidence"]) for each in job.events("stint.replay")]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_flip_in_a_shard_is_undone_and_no_checkpoint_keeps_it(tmp_path, ranks):
    run_dir = tmp_path / "run"
    env = {"FAULT": "memory", "FAULT_RANK": 0, "ONCE_DIR": tmp_path / "once"}
    options = f"-n {ranks} --min {ranks} --checkpoint-every 10"
    job = run_to_end(run_dir, options, "corrupted_job", QUIET | env)
    [finding] = job.events("finding")
    assert "'moments' changed in its memory between steps 40 and 41" in finding["evidence"]
    assert (finding["rank"], finding["remedy"]) == (0, "restart")
    assert job.events("quarantine") == []
    assert checkpoints(run_dir)[-1][0] == 60
    for step, folder in checkpoints(run_dir):
        for shard in folder.glob("*.safetensors"):
            if moments := read_safetensors(shard).get("moments"):
                assert set(memoryview(moments[2]).cast("I")) == {step}


@pytest.mark.parametrize(("fault", "check"), [("memory", "checksum"), ("loss_once", "spike")])
def test_a_host_in_which_bits_flip_again_is_evicted(tmp_path, fault, check):
    with endless(tmp_path, 3, "-n 3 --min 2", FAULT=fault, FAULT_EVERY=100) as job:
        [quarantine] = job.wait_for(lambda: job.events("quarantine"))
        job.wait_for(lambda: any("in quarantine" in e["cause"] for e in job.events("waiting")))
        job.wait_for_training(2, after=quarantine["generation"])
    assert findings(job) == [("host1", check, "restart"), ("host1", check, "evict")]


def test_a_change_that_follows_a_rank_is_the_programs(tmp_path):
    env = {"FAULT": "memory", "FAULT_RANK": 0, "FAULT_EVERY": 100, "ONCE_DIR": tmp_path / "once"}
    with Job(tmp_path / "run", "-n 3", "corrupted_job", QUIET | env | {"STEPS": 10**8}) as job:
        assert job.wait() == 2
    assert "'moments' changed outside `commit`, as they did when another process" in job.output
    assert job.events("quarantine") == []


def with_spare(tmp_path, **env):
    """The fault waits for long enough that the spare is usually there, and recurs until it is."""
    more = QUIET | {"STEPS": 10**8, "FAULT_AT": 200, "FAULT_EVERY": 200} | env
    return Job(tmp_path, "-n 3 --min 3 --spares 1", "corrupted_job", more)


def test_a_spike_that_a_spare_repeats_is_the_datas(tmp_path):
    with with_spare(tmp_path, FAULT="batch") as job:
        job.wait_for(lambda: ("data", "it recurs on other hardware") in replays(job))
        stint_json("ctl", tmp_path, "stop")
        assert job.wait() == 0
    assert job.events("finding") == job.events("fault") == []


def test_a_host_whose_spike_a_spare_does_not_repeat_is_named(tmp_path):
    env = QUIET | {"STEPS": 10**8, "FAULT": "loss", "FAULT_HOST": "host1", "COMMUNICATING": 1}
    env |= {"FAULT_EVERY": 50, "GATE": tmp_path / "gate"}
    with hosts(tmp_path / "run", 3, "-n 3 --min 3", "corrupted_job", env) as jobs:
        job = jobs["host0"]
        job.wait_for_training(3)
        options = "--processes 1 -n 3 --min 3"
        with Job(tmp_path / "run", options, "corrupted_job", env | {"STINT_HOST": "new"}) as new:
            job.wait_for(lambda: any(each.get("spares") for each in job.events("step")))
            (tmp_path / "gate").touch()
            [replay] = job.wait_for(lambda: job.events("stint.replay"))
            assert (replay["cause"], replay["host"]) == ("hardware", "host1")
            stint_json("ctl", tmp_path / "run", "stop")
            assert [job.wait(), new.wait()] == [0, 0]


@pytest.mark.parametrize("more", [{"FAULT": "random"}, {"FAULT": "loss_once", "GLOBAL_LOSS": 1}])
def test_a_spike_that_cannot_be_traced_is_replayed_and_blames_nobody(tmp_path, more):
    job = run_to_end(tmp_path, "-n 3 --min 3", "corrupted_job", QUIET | {"FAULT_RANK": 1} | more)
    assert [cause for cause, _ in replays(job)] == ["unknown"]
    assert max(each["loss"] for each in job.events("step")) < 1400
    assert job.events("finding") == job.events("fault") == []


def test_train_gpt_replays_a_bad_batch_and_keeps_its_bytes(tmp_path):
    """The model soon knows all of the text but for a few random bytes."""
    text = tmp_path / "text.txt"
    text.write_bytes(b"abcd" * 500 + random.Random(1).randbytes(12) + b"abcd" * 500)
    shape = "--layers 1 --heads 1 --width 8 --context 8 --batch 2 --sample 0 --rate 0.03"
    program = f"train_gpt --data {text} {shape} --steps 400 --exact --fsdp"
    on, off = (
        run_to_end(tmp_path / f"{is_on}", "-n 2 --min 2", program, {"STINT_REPLAY_SPIKES": is_on})
        for is_on in (1, 0)
    )
    assert set(replays(on)) == {("data", "it recurs on the same hardware")}
    assert replays(off) == []
    assert [each["source"] for each in on.events("restore")][1:] == ["own memory"] * len(
        replays(on)
    )
    assert list(map(read_safetensors, shards_of(on))) == list(map(read_safetensors, shards_of(off)))

"""Jobs over the doubles, which inject faults and tell what was called."""

import re
import signal
from collections import Counter
from pathlib import Path

import pytest

from stint_job import BUILD, SHARING_A_GPU
from support import TINY_GPT, Job, each_step_once, final_shards, kill, pids, run_to_end, stint_json

PACED = "paced_job --steps 60 --step-ms 5 --state-mib 6 --checkpoint-every 10"
# A hung abort also leaves the stream stuck, and both have the abort timeout for their deadline.
HUNG = "did not return|did not end although all traffic was aborted"


def environment_of(pid):
    return Path(f"/proc/{pid}/environ").read_bytes()


def drain(pid):
    """Has a rank leave between two steps, since a fault during a collective rules out a shrink."""
    kill(pid, how=signal.SIGTERM)


def everybody(job):
    return {pid for generation in job.events("generation") for pid in pids(generation)}


@pytest.mark.parametrize("loss", ["silence", "garbage"])
@pytest.mark.parametrize(
    ("program", "fault", "words"),
    [
        (PACED, "remote_error", "remote error"),
        (PACED, "hang", "timed out"),
        ("framework_job 60 graph", "remote_error", "remote error"),
        ("framework_job 60 graph", "hang", "timed out"),
        ("framework_job 60 adopted", "remote_error", "remote error"),
        ("framework_job 60 foreign", "remote_error", "raw NCCL: remote error"),
        ("framework_job 60 foreign", "hang", "timed out"),
    ],
)
def test_a_failed_collective_costs_no_process_and_no_step(tmp_path, program, fault, words, loss):
    variables = {"DOUBLES_FAULT": f"{fault}@20", "DOUBLES_PEER_LOSS": loss}
    job = run_to_end(tmp_path, "-n 3 --hang-timeout 2", program, variables)
    (logged,) = job.events("fault")
    assert words in logged["cause"]
    assert len(everybody(job)) == 3
    assert each_step_once(tmp_path, 60)


@pytest.mark.parametrize(
    ("program", "fault", "words"),
    [
        (PACED, "sticky", "illegal memory access"),
        (PACED, "hung_abort", f"NCCL abort {HUNG}"),
        ("callback_trainer 60", "sticky", "illegal memory access"),
        ("framework_job 60 graph", "sticky", "illegal memory access"),
        ("framework_job 60 graph", "hung_abort", f"NCCL abort {HUNG}"),
        ("framework_job 60 foreign", "hung_abort", HUNG),
    ],
)
def test_a_process_that_cannot_be_cured_is_replaced(tmp_path, doubles, program, fault, words):
    variables = {"DOUBLES_FAULT": f"{fault}@20", "STINT_ABORT_TIMEOUT": 1}
    job = run_to_end(tmp_path, "-n 3 --min 3 --hang-timeout 5", program, variables)
    ((victim, _),) = doubles.lines("fault")
    (fatal,) = job.events("fatal")
    assert fatal["pid"] == victim, fatal
    assert re.search(words, fatal["cause"])
    assert "exited with status 75" in job.output
    assert everybody(job) - set(pids(job.events("generation")[-1])) == {victim}
    assert each_step_once(tmp_path, 60)


def test_garbage_from_an_aborted_collective_never_reaches_the_weights(tmp_path, doubles):
    program = f"{TINY_GPT} --steps 60"
    run_to_end(tmp_path / "calm", "-n 3", program)
    with Job(tmp_path / "hit", "-n 3 --min 3", program, {"DOUBLES_PEER_LOSS": "garbage"}) as job:
        generation = job.wait_for_training(3)
        while not doubles.lines("garbage"):
            kill(pids(generation)[1])
            generation = job.wait_for_training(3, after=generation["generation"])
        assert job.wait() == 0
    assert final_shards(tmp_path / "hit") == final_shards(tmp_path / "calm")


@pytest.mark.parametrize(("grow", "origin"), [(0, "created"), (1, "grown")])
def test_a_newcomer_is_healed_from_gpu_to_gpu(tmp_path, doubles, grow, origin):
    variables = {"STINT_GROW_COMMUNICATORS" if grow else "STINT_RESIZE_COMMUNICATORS": 1}
    program = "paced_job --steps 100000000 --step-ms 5 --state-mib 6"
    with Job(tmp_path, "-n 3 --no-respawn", program, variables) as job:
        drain(pids(job.wait_for_training(3))[2])
        job.wait_for_training(2)
        # Rank 0's initial values reach each other rank once.
        assert doubles.texts("send") == [f"send {6 << 20}"] * 2
        with Job(tmp_path, "-n 1", program, variables) as newcomer:
            job.wait_for_training(3, after=2)
            stint_json("ctl", tmp_path, "stop")
            assert (job.wait(), newcomer.wait()) == (0, 0)
    assert [each["origin"] for each in job.events("communicator")] == ["created", "shrunk", origin]
    assert doubles.texts("send") == [f"send {6 << 20}"] * 3


def test_a_newcomer_on_a_taken_gpu_fails_alone(tmp_path):
    program = "paced_job --steps 300 --step-ms 5 --state-mib 1"

    class OnOneHost(Job):
        def command_for(self, program):
            return super().command_for(program)[len(SHARING_A_GPU) :]

    with OnOneHost(tmp_path, "-n 2 --no-respawn", program) as job:
        first = job.wait_for_training(2)
        # A second launch counts its local ranks from 0 again.
        kill(next(pid for pid in pids(first) if b"STINT_LOCAL_RANK=1" in environment_of(pid)))
        job.wait_for_training(1)
        with OnOneHost(tmp_path, "-n 1", program) as newcomer:
            assert (newcomer.wait(), job.wait()) == (2, 0)
    assert "has each rank a GPU of its own?" in newcomer.output
    assert each_step_once(tmp_path, 300)


def test_initial_values_spread_along_a_tree(tmp_path, doubles):
    """One rank takes them from rank 0, and each that has them passes them to seven more."""
    run_to_end(tmp_path, "-n 12", "paced_job --steps 1 --step-ms 0 --state-mib 1")
    sends = Counter(pid for pid, _ in doubles.lines("send"))
    assert sum(sends.values()) == 11
    assert max(sends.values()) in (7, 8)  # The reader spares a send if rank 0 is among its takers.


def test_a_refused_shrink_falls_back_to_a_new_communicator(tmp_path):
    variables = {"STINT_RESIZE_COMMUNICATORS": 1, "DOUBLES_REFUSE_RESIZE": 1}
    with Job(tmp_path, "-n 3 --no-respawn", PACED, variables) as job:
        drain(pids(job.wait_for_training(3))[2])
        assert job.wait() == 0
    assert "ncclCommShrink" in job.events("fault")[-1]["cause"]
    assert [each["origin"] for each in job.events("communicator")] == ["created", "created"]
    assert each_step_once(tmp_path, 60)


def test_steps_and_saves_neither_allocate_nor_synchronise_the_device(tmp_path, doubles):
    def device_wide_calls(steps):
        before = Counter(doubles.texts("device-wide"))
        program = f"{TINY_GPT} --steps {steps} --checkpoint-every 5 --validate-every 10"
        job = run_to_end(tmp_path / str(steps), "-n 2", program)
        assert len(job.events("checkpoint")) >= steps / 5
        return Counter(doubles.texts("device-wide")) - before

    few = device_wide_calls(5)
    assert few["device-wide cudaHostRegister"] > 0
    assert device_wide_calls(40) == few


def test_the_staging_area_grows_without_being_unpinned(tmp_path, doubles):
    program = "paced_job --steps 100000 --step-ms 5 --state-mib 48 --checkpoint-every 5"
    with Job(tmp_path, "-n 2 --no-respawn", program) as job:
        survivor, victim = pids(job.wait_for_training(2))

        def calls_after_a_save(generation):
            saves = {"generation": generation, "status": "durable"}.items()
            job.wait_for(lambda: any(saves <= each.items() for each in job.events("checkpoint")))
            lines = doubles.lines("device-wide cudaHost")
            return Counter(text.split()[1] for pid, text in lines if pid == survivor)

        before = calls_after_a_save(1)
        kill(victim)
        assert calls_after_a_save(2) - before == {"cudaHostRegister": 1}


def test_a_profiler_sees_the_ranges(tmp_path, doubles):
    profiler = BUILD / "tests/doubles/libgpu_doubles.so"
    run_to_end(tmp_path, "-n 1", PACED, {"NVTX_INJECTION64_PATH": profiler})
    ranges = Counter(text.removeprefix("range stint: ") for text in doubles.texts("range"))
    assert (ranges["connect"], ranges["restore"], ranges["commit"]) == (1, 1, 60)
    stages = ("snapshot", "copy and checksum", "write checkpoint", "await snapshot")
    assert len({ranges[name] for name in stages}) == 1
    assert ranges["snapshot"] > 0


def test_a_process_with_another_nccl_is_refused_and_an_upgrade_is_logged(tmp_path):
    old, new = ({"DOUBLES_NCCL_VERSION": code, "STEPS": 10**8} for code in (22707, 23007))
    with Job(tmp_path, "-n 2 --processes 2", "scripted_job", old) as job:
        job.wait_for_training(2)
        with Job(tmp_path, "-n 2 --processes 1", "scripted_job", new) as stranger:
            assert stranger.wait() == 2
        assert "its NCCL version is 2.27.7, not 2.30.7" in stranger.output
        step = stint_json("ctl", tmp_path, "stop")["step"]
        assert job.wait() == 0
    run_to_end(tmp_path, "-n 2", "scripted_job", new | {"STEPS": step + 1})
    assert "NCCL version from 2.27.7 to 2.30.7" in job.events("upgrade")[0]["changes"]


def test_a_mesh_is_created_at_once_and_only_its_model_axes_connect_neighbours(tmp_path, doubles):
    run_to_end(tmp_path, "-n 4", "scripted_job", {"STEPS": 2, "TENSOR": 2})
    made = Counter(int(text.split()[1]) for text in doubles.texts("init"))
    assert made == {1: 4, 4: 4, 2: 8}  # Each process warms up alone.
    assert doubles.texts("split") == []
    assert doubles.texts("send").count("send 1") == 4


@pytest.mark.parametrize(("keeps", "pairs_made"), [(1, 1), (0, 2)])
def test_a_group_that_a_regrouping_has_not_touched_is_kept(tmp_path, doubles, keeps, pairs_made):
    program = "paced_job --steps 100000000 --step-ms 5 --state-mib 1 --inner-axes 2"
    with Job(tmp_path, "-n 8 --no-respawn", program, {"STINT_KEEP_GROUPS": keeps}) as job:
        first = pids(job.wait_for_training(8))
        drain(first[7])
        job.wait_for_training(6)
        stint_json("ctl", tmp_path, "stop")
        assert job.wait() == 0
    made = Counter(int(text.split()[1]) for pid, text in doubles.lines("init") if pid == first[0])
    assert made == {1: 1, 8: 1, 4: 1, 6: 1, 3: 1, 2: pairs_made}


def test_replicas_are_compared_on_a_gpu_that_has_no_digest_kernel(tmp_path):
    variables = {"STEPS": 10**8, "ROWS": 200_000, "DRIFT_AT": 2, "STINT_COMPARE_EVERY": 1}
    with Job(tmp_path, "-n 3", "scripted_job", variables) as job:
        (found,) = job.wait_for(lambda: job.events("finding"))
    assert (found["check"], found["rank"]) == ("replicas", 2)

"""train_gpt's --exact and its layouts, and train_moe, on real processes."""

import functools
import hashlib
import itertools
import random
import signal
import time
from typing import NamedTuple

import pytest

from support import (
    TEXT,
    Job,
    checkpoints,
    contents,
    kill,
    losses,
    pids,
    read_safetensors,
    run_to_end,
    stint,
)

# No tensor is a whole number of vectors, and a batch of 3 leaves the fourth rank without a sample.
GPT = f"train_gpt --data {TEXT} --layers 2 --heads 6 --width 18 --context 13 --sample 20"
SHORT = f"{GPT} --steps 40 --checkpoint-every 20"
TENSOR = "--tensor-parallel 2"
PIPELINE = "--pipeline 2 --micro-batches 3"
MOE = GPT.replace("train_gpt", "train_moe", 1) + " --experts 4"


class Result(NamedTuple):
    digests: dict  # Of the last checkpoint's exported files.
    shapes: dict
    losses: list
    validation: float
    text: str


def result_of(job):
    export = job.run_dir.parent / "export"
    assert stint("checkpoint", "export", checkpoints(job.run_dir)[-1][1], export).returncode == 0
    (tensors,) = map(read_safetensors, export.glob("*.safetensors"))
    # A step that was repeated must have had the same loss.
    logged = sorted({(each["step"], each["loss"]) for each in job.events("step")})
    return Result(
        {name: hashlib.sha256(data).hexdigest() for name, data in contents(export).items()},
        {name: (dtype, shape) for name, (dtype, shape, _) in tensors.items()},
        [loss for _, loss in logged],
        job.events("validation")[-1]["loss"],
        job.output.rpartition("--- generated text ---")[2],
    )


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    @functools.cache
    def run(ranks, program):
        return result_of(run_to_end(tmp_path_factory.mktemp("gpt") / "run", f"-n {ranks}", program))

    return run


@pytest.mark.parametrize("batch", [3, 7])
@pytest.mark.parametrize(
    ("ranks", "zero"),
    [(1, "--zero"), *((n, z) for n in (2, 3, 4) for z in ("", "--zero", "--fsdp"))],
)
def test_exact_results_depend_on_neither_the_ranks_nor_sharding(undisturbed, batch, ranks, zero):
    program = f"{SHORT} --batch {batch} --exact"
    assert undisturbed(ranks, f"{program} {zero}") == undisturbed(1, program)


@pytest.mark.parametrize(
    ("tensor", "ranks", "zero"), [(2, 2, "--zero"), (2, 4, ""), (2, 4, "--zero"), (3, 6, "--zero")]
)
def test_exact_results_hold_for_one_tensor_parallel_degree(undisturbed, tensor, ranks, zero):
    program = f"{SHORT} --batch 3 --exact --tensor-parallel {tensor}"
    assert undisturbed(ranks, f"{program} {zero}") == undisturbed(tensor, program)


def test_exact_results_hold_for_one_pipeline(undisturbed):
    program = f"{SHORT} --batch 3 --exact --pipeline 2"
    assert undisturbed(6, f"{program} --fsdp") == undisturbed(2, program)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, "--exact"),
        (3, "--zero"),
        (4, "--zero"),
        (2, TENSOR),
        (4, TENSOR),
        (4, f"{TENSOR} --zero"),
        (4, f"{TENSOR} --zero --exact"),
        (3, "--fsdp --micro-batches 2"),
        (4, "--fsdp --shard-ranks 2 --cross-check-every 3"),
        (2, PIPELINE),
        (4, f"{PIPELINE} --zero --cross-check-every 3"),
        (8, f"{PIPELINE} --fsdp {TENSOR}"),
    ],
)
def test_every_mode_trains_the_plain_model(undisturbed, ranks, flags):
    plain = undisturbed(1, f"{SHORT} --batch 3")
    other = undisturbed(ranks, f"{SHORT} --batch 3 {flags}")
    assert plain.losses[-1] < plain.losses[0] - 0.1
    assert other.losses == pytest.approx(plain.losses, rel=1e-5)
    assert other.validation == pytest.approx(plain.validation, rel=1e-5)
    assert other.shapes == plain.shapes
    assert other.shapes["h.0.attn.c_attn.weight"] == ("F32", [18, 54])
    assert other.text == plain.text


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (3, ""),
        (4, "--expert-parallel 4"),
        (4, "--expert-parallel 2 --fsdp --cross-check-every 3"),
        (4, f"--expert-parallel 2 {TENSOR}"),
    ],
)
def test_every_mode_trains_the_plain_mixture_of_experts(undisturbed, ranks, flags):
    """Rounding can change a token's choice between two experts that are nearly tied."""
    program = f"{MOE} --steps 40 --batch 3"
    plain, other = undisturbed(1, program), undisturbed(ranks, f"{program} {flags}")
    assert plain.losses[-1] < plain.losses[0] - 0.1
    assert other.losses == pytest.approx(plain.losses, rel=1e-4)
    assert other.validation == pytest.approx(plain.validation, rel=1e-4)
    assert other.shapes == plain.shapes
    assert other.shapes["h.1.experts.c_fc.weight"] == ("F32", [4, 18, 72])


def test_a_run_resumes_with_other_flags_and_ranks(tmp_path, undisturbed):
    """All these steps are in the warm-up, where the rate does not depend on --steps."""
    launches = [(3, "--zero"), (4, f"{TENSOR} --zero"), (3, "--tensor-parallel 3"), (2, "--exact")]
    for count, (ranks, flags) in enumerate(launches, start=1):
        program = f"{GPT} --batch 3 --steps {10 * count} {flags}"
        job = run_to_end(tmp_path / "run", f"-n {ranks}", program)
    plain = undisturbed(1, f"{SHORT} --batch 3")
    assert result_of(job).losses == pytest.approx(plain.losses, rel=1e-5)


def test_an_exact_run_resumes_to_the_same_bytes(tmp_path, undisturbed):
    program = f"{SHORT} --batch 3 --exact"
    run_to_end(tmp_path / "run", "-n 3", f"{program.replace('--steps 40', '--steps 15')} --zero")
    job = run_to_end(tmp_path / "run", "-n 2", program)
    assert result_of(job) == undisturbed(1, program)


class Saboteur:
    """Disturbs a job of four ranks, and waits until it trains on all four again."""

    def __init__(self, job, seed, tensor):
        self.job, self.chance, self.tensor = job, random.Random(seed), tensor
        self.generation = job.wait_for_training(4)
        self.moments = itertools.count(1, 40)  # The first comes before any checkpoint.

    def victim(self):
        self.generation = self.job.wait_for_training(4, step=next(self.moments))
        time.sleep(self.chance.uniform(0, 0.02))  # So that faults land anywhere in a step.
        return self.chance.choice(pids(self.generation))

    def await_training(self, ranks):
        self.generation = self.job.wait_for_training(ranks, after=self.generation["generation"])

    def kill(self):
        kill(self.victim())
        self.await_training(4)

    def freeze(self):
        """The job goes on without it, and it joins again when it wakes."""
        victim = self.victim()
        kill(victim, how=signal.SIGSTOP)
        self.await_training(4 - self.tensor)
        kill(victim, how=signal.SIGCONT)
        self.await_training(4)


@pytest.mark.parametrize(
    ("seed", "tensor", "flags"),
    [
        (1, 1, "--checkpoint-every 25"),
        (2, 1, "--checkpoint-every 25 --zero"),
        pytest.param(3, 1, "--checkpoint-every 0 --zero", marks=pytest.mark.by_hand),
        (6, 1, "--checkpoint-every 25 --fsdp"),
        pytest.param(4, 2, "--checkpoint-every 25", marks=pytest.mark.by_hand),
        (5, 2, "--checkpoint-every 25 --zero"),
    ],
)
def test_exact_results_survive_kills_freezes_and_joins(tmp_path, undisturbed, seed, tensor, flags):
    program = f"{GPT} --batch 7 --steps 1000 --validate-every 40 --exact --tensor-parallel {tensor}"
    with Job(tmp_path / "run", "-n 4 --heartbeat-timeout 1", f"{program} {flags}") as job:
        saboteur = Saboteur(job, seed, tensor)
        for fault in saboteur.chance.sample([Saboteur.kill] * 3 + [Saboteur.freeze], 4):
            fault(saboteur)
        assert job.wait() == 0
    found, expected = result_of(job), undisturbed(tensor, program)
    assert (found.digests, found.validation) == (expected.digests, expected.validation)
    assert set(found.losses) <= set(expected.losses)  # A process may die before it logs one.


@pytest.mark.parametrize(
    ("program", "replica", "flags", "other_flags"),
    [
        (GPT, 1, "--fsdp", f"{PIPELINE} --interleave 2"),
        (GPT, 2, "--fsdp --shard-ranks 2", TENSOR),
        (GPT, 2, f"{PIPELINE} --interleave 2", "--fsdp"),
        (GPT, 2, f"{PIPELINE} --fsdp", "--zero"),
        (MOE, 2, "--expert-parallel 2", PIPELINE),
        (MOE, 2, "--expert-parallel 2 --fsdp", "--zero"),
        (MOE, 4, f"--expert-parallel 2 --fsdp {PIPELINE} --interleave 2", "--expert-parallel 2"),
    ],
    ids=lambda value: str(value).partition(" --data")[0],
)
def test_a_layout_keeps_the_losses_through_a_kill_a_shrink_and_a_resume_under_another(
    tmp_path, program, replica, flags, other_flags
):
    """A low rate keeps rounding from growing. The job has far more steps than it gets to."""
    program = program.replace("--layers 2", "--layers 4") + " --batch 7 --rate 2e-5 --steps 1000000"
    ranks = max(4, 2 * replica)
    with Job(tmp_path, f"-n {ranks} --heartbeat-timeout 1", f"{program} {flags}") as job:
        first = job.wait_for_training(ranks, step=5)
        kill(pids(first)[-1])
        second = job.wait_for_training(ranks, after=first["generation"])
        kill(pids(second)[1], how=signal.SIGSTOP)
        job.wait_for_training(ranks - replica, after=second["generation"])
        job.launcher.send_signal(signal.SIGINT)
        kill(pids(second)[1])
        job.wait()
    saved = checkpoints(tmp_path)[-1][0]
    with Job(tmp_path, "-n 2", f"{program} {other_flags}") as job:
        job.wait_for(lambda: job.events("step")[-1]["step"] > saved + 10)
    assert job.events("restore")[-1]["source"] == "checkpoint"
    found = [(each["step"], each["loss"]) for each in job.events("step")]
    with Job(tmp_path / "plain", "-n 1", program) as plain:
        plain.wait_for_training(1, step=max(found)[0])
    expected = [losses(plain)[step - 1] for step, _ in found]
    assert [loss for _, loss in found] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("ranks", "program", "words"),
    [
        (4, f"{GPT} --tensor-parallel 4", "--heads 6 is not a multiple of --tensor-parallel 4"),
        (3, f"{GPT} {TENSOR}", "the number of ranks, 3, is not a multiple of --tensor-parallel 2"),
        (2, f"{GPT} --tensor-parallel 0", "--tensor-parallel"),
        (2, f"{GPT} {PIPELINE} --interleave 2", "more stages than --layers 2"),
        (1, f"{GPT} --interleave 2", "--interleave needs a --pipeline"),
        (2, f"{GPT} --shard-ranks 2", "--shard-ranks needs --fsdp"),
        (3, f"{MOE} --expert-parallel 3", "--experts 4 is not a multiple of --expert-parallel 3"),
        (2, f"{MOE} --expert-parallel 2 {PIPELINE}", "of --pipeline 2 times --expert-parallel 2"),
    ],
    ids=lambda value: str(value).rpartition("--sample 20 ")[2],
)
def test_a_layout_that_cannot_work_is_refused(tmp_path, ranks, program, words):
    with Job(tmp_path, f"-n {ranks}", f"{program} --steps 1") as job:
        assert job.wait() == 2
    (line,) = job.output.splitlines()
    assert words in line


@pytest.mark.parametrize("flag", ["--exact", "--zero", "--fsdp", TENSOR])
def test_a_process_with_other_flags_cannot_join(tmp_path, flag):
    program = f"{GPT} --steps 1000000"
    with Job(tmp_path, "-n 2", program) as job:
        job.wait_for_training(2)
        with Job(tmp_path, "-n 2", f"{program} {flag}") as stranger:
            assert stranger.wait() == 2
    assert f"{flag.split()[0]} is " in stranger.output

"""The example programs on a GPU."""

import pytest

from support import (
    BACKEND,
    STEADY_RATE,
    TINY_GPT,
    Job,
    check_bf16_losses,
    checkpoints,
    contents,
    kill,
    losses,
    pids,
    run_to_end,
    stint,
)


def test_the_loss_is_the_cpus_within_bf16_tolerance(tmp_path):
    program = f"{TINY_GPT} {STEADY_RATE} --steps 200"
    exact = run_to_end(tmp_path / "cpu", "-n 2", program, backend="host")
    narrow = run_to_end(tmp_path / "gpu", "-n 2", program)
    print(check_bf16_losses(narrow, exact))
    assert "generated text" in narrow.output


def test_a_run_moves_between_the_cpu_and_gpus(tmp_path):
    for steps, ranks, backend in [(100, 2, "host"), (110, 3, BACKEND), (120, 1, "host")]:
        job = run_to_end(tmp_path, f"-n {ranks}", f"{TINY_GPT} --steps {steps}", backend=backend)
    assert [r["source"] for r in job.events("restore")] == ["initial values", *["checkpoint"] * 2]
    first, second, third = (each["loss"] for each in job.events("validation"))
    assert first > second > third


@pytest.mark.parametrize(
    "flags",
    [
        *("--zero", "--tensor-parallel 2", "--zero --tensor-parallel 2"),
        *("--fsdp --shard-ranks 2", "--pipeline 2 --micro-batches 3"),
    ],
)
def test_a_sharded_run_has_the_cpus_losses(tmp_path, flags):
    program = f"{TINY_GPT} --steps 20 --sample 5"
    plain = run_to_end(tmp_path / "cpu", "-n 1", program, backend="host")
    sharded = run_to_end(tmp_path / "gpu", "-n 4", f"{program} {flags}")
    assert losses(sharded) == pytest.approx(losses(plain), rel=2**-11)
    assert "generated text" in sharded.output


def test_all_components_together_reach_the_cpus_losses_through_a_kill(tmp_path):
    program = f"{TINY_GPT} {STEADY_RATE} --steps 60 --sample 0 --experts 4".replace(
        "_gpt", "_moe", 1
    )
    plain = run_to_end(tmp_path / "cpu", "-n 1", program, backend="host")
    flags = "--fsdp --pipeline 2 --micro-batches 2 --expert-parallel 2"
    with Job(tmp_path / "gpu", "-n 4", f"{program} {flags}") as job:
        kill(pids(job.wait_for_training(4, step=5))[3])
        assert job.wait() == 0
    assert job.events("fault")
    found = {each["step"]: each["loss"] for each in job.events("step")}
    expected = {step: losses(plain)[step - 1] for step in found}
    assert found == pytest.approx(expected, rel=2**-10)


@pytest.mark.parametrize(("tensor", "ranks"), [(1, 3), (2, 4)])
def test_exact_bytes_depend_on_neither_the_ranks_nor_zero(tmp_path, tensor, ranks):
    def export_after(count, flags):
        run, out = tmp_path / f"run-{count}", tmp_path / f"export-{count}"
        program = f"{TINY_GPT} --steps 10 --sample 0 --exact --tensor-parallel {tensor} {flags}"
        run_to_end(run, f"-n {count}", program)
        assert stint("checkpoint", "export", checkpoints(run)[-1][1], out).returncode == 0
        return contents(out)

    assert export_after(tensor, "") == export_after(ranks, "--zero")


def test_the_minimal_example_fits_its_line(tmp_path):
    name = "minimal" if BACKEND == "doubles" else "minimal_nccl"
    with Job(tmp_path, "-n 1", name, backend=BACKEND if BACKEND == "doubles" else "host") as job:
        assert job.wait() == 0
    assert "y = 3x + 1\n" in job.output


@pytest.mark.skipif(
    BACKEND != "cuda", reason="not here: the doubles are linked into another program"
)
def test_the_device_flag_chooses_the_gpu(tmp_path):
    job = run_to_end(tmp_path, "-n 1", f"{TINY_GPT} --steps 3 --device cuda", backend="host")
    assert len(job.events("communicator")) == 1

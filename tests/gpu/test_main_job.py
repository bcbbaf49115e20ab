"""The first part of the GPU kit: train_gpt learns the manual on three ranks, through a kill."""

from stint_job import ROOT
from support import (
    STEADY_RATE,
    TINY_SHAPE,
    Job,
    check_bf16_losses,
    each_step_once,
    kill,
    pids,
    run_to_end,
)

STEPS = 200


def test_train_gpt_has_the_cpus_losses_through_a_kill(tmp_path):
    manual = tmp_path / "manual.txt"
    manual.write_bytes(b"".join(page.read_bytes() for page in sorted(ROOT.glob("docs/*.md"))))
    program = f"train_gpt --data {manual} {TINY_SHAPE} {STEADY_RATE} --steps {STEPS} --sample 20"
    exact = run_to_end(tmp_path / "cpu", "-n 1", program, backend="host")

    with Job(tmp_path / "gpu", "-n 3 --min 3", program) as job:
        first = job.wait_for_training(3, step=30)
        kill(pids(first)[1])
        assert job.wait() == 0
        print(job.output)

    (fault,) = job.events("fault")
    assert fault["culprits"] == [first["members"][1]]
    restore = job.events("restore")[-1]
    assert 30 <= restore["step"] < STEPS
    assert each_step_once(job.run_dir, STEPS)
    closeness = check_bf16_losses(job, exact)
    ranks = "3 ranks that share GPUs" if job.shares_gpus else "3 ranks"
    recovery = f"one killed, and step {restore['step']} restored from {restore['source']}"
    print(f"result: {ranks}, {recovery}; each step once; {closeness}")

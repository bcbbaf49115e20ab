"""nanoGPT's small recipe, for which it publishes a validation loss of 1.88. Takes minutes."""

import pytest

from public_data import SHAKESPEARE, needs_shakespeare
from stint_job import Job
from support import each_step_once, kill, pids

RECIPE = "--layers 4 --heads 4 --width 128 --context 64 --batch 12 --steps 2000 --validate-every 0"


@needs_shakespeare
@pytest.mark.by_hand
@pytest.mark.parametrize("kills", [0, 4])
def test_validation_loss(tmp_path, kills):
    with Job(tmp_path, "-n 4", f"train_gpt --data {SHAKESPEARE} {RECIPE}") as job:
        for rank in range(kills):
            kill(pids(job.wait_for_training(4, step=300 * (rank + 1)))[rank])
        assert job.wait(600) == 0
    loss = job.events("validation")[-1]["loss"]
    print(f"validation loss with {kills} kills: {loss:.4f}")
    assert loss <= 1.95
    assert len(job.events("fault")) == kills
    assert each_step_once(tmp_path, 2000)

"""nanoGPT's small recipe, for which it publishes a validation loss of 1.88. Takes minutes."""

import os
from pathlib import Path

import pytest

from stint_job import ROOT, Job
from support import each_step_once, kill, pids

DATA = Path(
    os.environ.get("STINT_SHAKESPEARE", ROOT.parent / "shared/data/text/tinyshakespeare.txt")
)
RECIPE = "--layers 4 --heads 4 --width 128 --context 64 --batch 12 --steps 2000 --validate-every 0"


@pytest.mark.skipif(not DATA.exists(), reason="STINT_SHAKESPEARE does not name tinyshakespeare.txt")
@pytest.mark.parametrize("kills", [0, 4])
def test_validation_loss(tmp_path, kills):
    with Job(tmp_path, "-n 4", f"train_gpt --data {DATA} {RECIPE}") as job:
        for rank in range(kills):
            kill(pids(job.wait_for_training(4, step=300 * (rank + 1)))[rank])
        assert job.wait(600) == 0
    loss = job.events("validation")[-1]["loss"]
    print(f"validation loss with {kills} kills: {loss:.4f}")
    assert loss <= 1.95
    assert len(job.events("fault")) == kills
    assert each_step_once(tmp_path, 2000)

"""The quick form of bench/run-scale: what a rank sends and asks for at two sizes, and no times."""

import json
import subprocess

import pytest

from stint_job import BIN

FEW, MANY = 16, 64
SAVES = ["first save", "second save", "save with retention", "finish"]
PHASES = ["start", "step", "snapshot", *SAVES, "heal", "resume"]
WITHOUT_A_JOB = ["save without a job", "load without a job"]
# The embedding and one layer, each with two moments.
TENSORS, ROWS = 30, 3 * (128256 + 5 * 8192 + 2 * 1024 + 2 * 28672)


def phases_of(ranks, layout="fsdp"):
    """The inner nodes of the control tree have all their children at both sizes."""
    options = f"--json --ranks {ranks} --rack 8 --fan-out 3 --tensors {TENSORS} --layout {layout}"
    done = subprocess.run(
        [BIN / "scale_bench", *options.split()], stdout=subprocess.PIPE, check=True, timeout=600
    )
    return {each["name"]: each for each in json.loads(done.stdout)["phases"]}


@pytest.fixture(scope="module")
def runs():
    return {ranks: phases_of(ranks) for ranks in (FEW, MANY)}


def growth(runs, phase, measure, statistic):
    return runs[MANY][phase][measure][statistic] / max(runs[FEW][phase][measure][statistic], 1)


def test_every_byte_is_right_after_each_restore(runs):
    for phases in runs.values():
        restores = {name: each for name, each in phases.items() if "checked_bytes" in each}
        assert {name: each.get("source") for name, each in restores.items()} == {
            "start": "initial values",
            "heal": "snapshot",
            "resume": "checkpoint",
            "load without a job": None,
        }
        assert {each["checked_bytes"] for each in restores.values()} == {ROWS}
    assert runs[MANY]["resume"]["ranks"] == 56


@pytest.mark.parametrize(
    ("layout", "source"),
    [("hsdp", "peers"), ("tp-fsdp", "snapshot"), ("flat", "snapshot"), ("replicated", "peers")],
)
def test_other_layouts_are_healed_and_resharded_too(layout, source):
    phases = phases_of(FEW, layout)
    assert phases["heal"]["source"] == source
    assert phases["heal"]["checked_bytes"] == phases["start"]["checked_bytes"] > 0
    assert phases["resume"]["checked_bytes"] > 0


@pytest.mark.parametrize("measure", ["control_bytes", "store_requests", "store_bytes"])
def test_four_times_the_ranks_cost_the_median_rank_at_most_twice(runs, measure):
    assert runs[FEW]["resume"][measure]["median"] > 0
    growths = {name: growth(runs, name, measure, "median") for name in PHASES + WITHOUT_A_JOB}
    assert {name: each for name, each in growths.items() if each > 2} == {}


def test_whichever_rank_completes_a_checkpoint_does_not_ask_the_store_about_all_others(runs):
    few, many = (runs[ranks]["first save"]["store_requests"] for ranks in (FEW, MANY))
    assert max(many["max"], many["coordinator"]) <= 2 * max(few["max"], few["coordinator"])


def test_a_checkpoint_takes_a_linear_number_of_requests(runs):
    saves = [*SAVES, "save without a job"]
    assert all(runs[MANY][name]["store_requests"]["total"] > MANY for name in saves)
    growths = {name: growth(runs, name, "store_requests", "total") for name in saves}
    assert {name: each for name, each in growths.items() if each > 1.5 * MANY / FEW} == {}

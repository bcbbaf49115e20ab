"""Stopping, killing and running again, and the checkpoints that this leaves."""

import functools
import json
import shutil
import struct

import pytest

from support import (
    BACKEND,
    TINY_GPT,
    Job,
    checkpoints,
    contents,
    each_step_once,
    final_shards,
    flip_byte,
    kill,
    pids,
    read_safetensors,
    run_to_end,
    stint,
    stint_json,
)

TRAIN = f"{TINY_GPT} --steps 400 --checkpoint-every 25"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return run_to_end(tmp_path_factory.mktemp("undisturbed"), "-n 3", TRAIN)


def test_killing_everything_gives_the_bytes_of_an_undisturbed_run(tmp_path, undisturbed):
    number = 0
    for step in (60, 170):
        with Job(tmp_path, "-n 3", TRAIN) as job:
            number = job.wait_for_training(3, step, after=number)["generation"]
            job.wait_for(lambda: checkpoints(tmp_path))
    job = run_to_end(tmp_path, "-n 3", TRAIN)
    assert [r["source"] for r in job.events("restore")] == ["initial values", *["checkpoint"] * 2]
    assert final_shards(tmp_path) == final_shards(undisturbed.run_dir)


def test_a_healed_rank_gives_the_bytes_of_an_undisturbed_run(tmp_path, undisturbed):
    with Job(tmp_path, "-n 3 --min 3", TRAIN) as job:
        kill(job.wait_for_training(3, step=40)["coordinator_pid"])
        assert job.wait() == 0
    assert each_step_once(tmp_path, 400)
    assert final_shards(tmp_path) == final_shards(undisturbed.run_dir)


@pytest.mark.parametrize("ranks", [1, 8])
def test_the_losses_do_not_depend_on_the_number_of_ranks(tmp_path, undisturbed, ranks):
    """With eight ranks and a batch of seven, one has no sample."""
    job = run_to_end(tmp_path, f"-n {ranks}", f"{TINY_GPT} --steps 50")
    expected = [step["loss"] for step in undisturbed.events("step")[:50]]
    tolerance = 2e-3 if BACKEND in ("cuda", "doubles") else 1e-4  # A GPU computes in BF16.
    assert [step["loss"] for step in job.events("step")] == pytest.approx(expected, rel=tolerance)


def test_the_model_learns_and_the_report_adds_up(undisturbed):
    assert undisturbed.events("validation")[-1]["loss"] < 3.5
    assert "generated text" in undisturbed.output
    report = stint_json("report", undisturbed.run_dir)
    assert 0 < report["goodput"] < 1
    if BACKEND == "host" or "peak_flops" in undisturbed.events("restore")[0]:
        assert 0 < report["mfu"] < 1
    total = report["productive"] + sum(report["badput"].values())
    assert total == pytest.approx(3 * report["wall_s"])


def test_a_finished_run_repeats_nothing_and_continues_with_more_steps(tmp_path):
    for total in (30, 30, 45):
        run_to_end(tmp_path, "-n 2", f"{TINY_GPT} --steps {total}")
    assert each_step_once(tmp_path, 45)
    assert [step for step, _ in checkpoints(tmp_path)] == [30, 45]


def test_checkpoints_alone_are_enough_to_resume(tmp_path, undisturbed):
    shutil.copytree(undisturbed.run_dir / "checkpoints", tmp_path / "checkpoints")
    job = run_to_end(tmp_path, "-n 2", f"{TINY_GPT} --steps 405")
    assert job.events("restore")[0]["step"] == 400
    assert checkpoints(tmp_path)[-1][0] == 405


def test_checkpoints_stay_in_order_when_the_records_move(tmp_path):
    elsewhere = f"--rendezvous {tmp_path}/meet"
    for total, options in [(2, ""), (4, elsewhere), (6, elsewhere), (8, "")]:
        run_to_end(tmp_path / "run", f"-n 1 {options}", "scripted_job", {"STEPS": total})
    assert [step for step, _ in checkpoints(tmp_path / "run")] == [4, 6, 8]


def test_a_sharded_run_resumes_on_other_meshes_and_exports_whole_tensors(tmp_path):
    run = tmp_path / "run"
    for total, ranks, tensor in [(5, 4, 2), (10, 3, 3), (15, 4, 1), (20, 6, 2)]:
        run_to_end(
            run, f"-n {ranks}", "scripted_job", {"STEPS": total, "TENSOR": tensor, "FLAT": 1}
        )
    assert each_step_once(run, 20)

    assert stint("checkpoint", "export", checkpoints(run)[-1][1], tmp_path / "out").returncode == 0
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 8 * 61
    matrix = ("I64", [5, 6], struct.pack("<30q", *(1000 * i + 20 for i in range(30))))
    assert read_safetensors(tmp_path / "out" / index["weight_map"]["flat"]) == {
        "columns": matrix,
        "flat": matrix,
        "updates": ("I64", [], struct.pack("<q", 20)),
    }


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, undisturbed):
    shutil.copytree(undisturbed.run_dir, tmp_path, dirs_exist_ok=True)
    *_, (previous, _), (_, newest) = checkpoints(tmp_path)
    assert stint("checkpoint", "verify", newest).returncode == 0
    shard = sorted(newest.glob("*.safetensors"))[1]
    flip_byte(shard)

    verdict = stint("checkpoint", "verify", newest)
    assert (verdict.returncode, shard.name in verdict.stdout) == (1, True)
    assert stint("checkpoint", "export", newest, tmp_path / "out").returncode != 0
    assert not list(tmp_path.glob("out/*"))
    job = run_to_end(tmp_path, "-n 3", TRAIN)
    assert job.output.count(f"{shard} is damaged") == 1
    assert job.events("restore")[-1]["step"] == previous
    assert final_shards(tmp_path) == final_shards(undisturbed.run_dir)


def test_with_every_checkpoint_damaged_nothing_trains_and_nothing_is_lost(tmp_path, undisturbed):
    shutil.copytree(undisturbed.run_dir, tmp_path, dirs_exist_ok=True)
    for _, folder in checkpoints(tmp_path):
        flip_byte(folder / "manifest.json")
    before = contents(tmp_path / "checkpoints")
    with Job(tmp_path, "-n 3", TRAIN) as job:
        assert job.wait() == 2
    assert job.output.count("error: no checkpoint is sound") == 1
    assert contents(tmp_path / "checkpoints") == before


def test_a_stranger_cannot_disturb_a_living_job(tmp_path):
    launch = functools.partial(Job, tmp_path, program="scripted_job", shares_gpus=True)
    with launch("-n 2 --no-respawn", env={"STEPS": 600}) as job:
        kill(pids(job.wait_for_training(2))[1])
        job.wait_for_training(1)
        for script, words in [({"ROWS": 9}, "[9, 6] here"), ({"EXTRA": "odd"}, "'odd'")]:
            with launch("-n 1", env={"STEPS": 600} | script) as stranger:
                assert stranger.wait() == 2
            assert words in stranger.output
        assert job.wait() == 0
    assert each_step_once(tmp_path, 600)

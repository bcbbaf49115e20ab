"""A run that is resumed by a program which has changed on purpose, and readers beside a run."""

import pytest

from support import (
    ROOT,
    TEXT,
    TINY_GPT,
    Job,
    checkpoints,
    paced,
    read_safetensors,
    run_to_end,
    stint,
    stint_json,
)


def refused(run_dir, options, program, script=None):
    with Job(run_dir, options, program, script) as job:
        assert job.wait() == 2
    return job.output


def changes(job):
    return job.events("upgrade")[-1]["changes"]


def test_another_data_set_needs_leave_and_is_logged_with_the_batch_size(tmp_path):
    run_to_end(tmp_path, "-n 2", f"{TINY_GPT} --steps 5")
    other = TINY_GPT.replace(str(TEXT), f"{ROOT}/README.md").replace("--batch 7", "--batch 9")
    for options in "", "--allow-change=--seed":
        output = refused(tmp_path, f"-n 2 {options}", f"{other} --steps 8")
        assert ("its --data is" in output, "--allow-change" in output) == (True, True)
    job = run_to_end(tmp_path, "-n 2 --allow-change=--data", f"{other} --steps 8")
    assert job.events("restore")[-1]["step"] == 5
    assert "--data" in changes(job)
    assert "--batch from 7 to 9" in changes(job)
    run_to_end(tmp_path, "-n 2", f"{other} --steps 8")
    assert len(job.events("upgrade")) == 1


def test_a_sampler_guards_its_seed_without_a_fingerprint(tmp_path):
    run_to_end(tmp_path, "-n 2", "scripted_job", {"STEPS": 3, "SEED": 1})
    output = refused(tmp_path, "-n 2", "scripted_job", {"STEPS": 6, "SEED": 5})
    assert "its sampler.cursor.seed is 1, not 5" in output
    assert "--allow-change sampler.cursor.seed" in output
    options = "-n 2 --allow-change sampler.cursor.seed"
    job = run_to_end(tmp_path, options, "scripted_job", {"STEPS": 6, "SEED": 5})
    assert changes(job) == "sampler.cursor.seed from 1 to 5"


def test_ranks_with_different_seeds_are_refused_before_a_step(tmp_path):
    script = {"STEPS": 3, "SEED": 1, "SEED_PER_RANK": 1}
    with Job(tmp_path, "-n 2 --min 2", "scripted_job", script) as job:
        assert job.wait() == 2
    assert "give all ranks the same files and the same seed" in job.output
    assert job.events("step") == []


def test_data_that_is_edited_near_its_end_needs_leave_and_so_does_a_seed(tmp_path):
    run, data = tmp_path / "run", tmp_path / "data.txt"
    text = "a line of text\n" * 1000
    trainer = f"{TINY_GPT.replace(str(TEXT), str(data))} --sample 0 --steps"
    data.write_text(text)
    run_to_end(run, "-n 1", f"{trainer} 2")
    data.write_text(text[:9000] + text[9000:].upper())
    output = refused(run, "-n 1 --allow-change=--seed", f"{trainer} 4")
    assert "its data.cursor.tokens is" in output
    job = run_to_end(run, "-n 1 --allow-change=--data,--seed", f"{trainer} 4 --seed 2")
    assert "data.cursor.tokens from" in changes(job)
    assert "data.cursor.seed from 1337 to 2" in changes(job)


@pytest.mark.parametrize(
    ("options", "logged", "value"),
    [
        ("--rename old=new", "renamed 'a.old' to 'a.new'", 7),
        ("--allow-new *.new --allow-dropped a.*", "dropped 'a.old'; new 'a.new'", 9),
    ],
)
def test_a_tensor_is_renamed_or_replaced_only_on_request(tmp_path, options, logged, value):
    run_to_end(tmp_path, "-n 2", "scripted_job", {"STEPS": 3, "EXTRA": "a.old", "EXTRA_VALUE": 7})
    script = {"STEPS": 6, "EXTRA": "a.new", "EXTRA_VALUE": 9}
    assert "lacks 'a.new'" in refused(tmp_path, "-n 3", "scripted_job", script)
    assert "has 'a.old'" in refused(tmp_path, "-n 3 --allow-new a.new", "scripted_job", script)
    job = run_to_end(tmp_path, f"-n 3 {options}", "scripted_job", script)
    assert (changes(job), job.events("restore")[-1]["step"]) == (logged, 3)
    # The same flags go on working once the change is in the checkpoints.
    run_to_end(tmp_path, f"-n 2 {options}", "scripted_job", script | {"STEPS": 7, "EXTRA_VALUE": 0})
    assert len(job.events("upgrade")) == 1
    stint_json("checkpoint", "export", checkpoints(tmp_path)[-1][1], tmp_path / "out")
    tensors = read_safetensors(next((tmp_path / "out").glob("*.safetensors")))
    assert list(memoryview(tensors["a.new"][2]).cast("f")) == [value]


def test_a_model_gains_a_layer_and_a_longer_context(tmp_path):
    run_to_end(tmp_path, "-n 2", f"{TINY_GPT} --steps 60 --zero")
    larger = TINY_GPT.replace("--layers 2", "--layers 3").replace("--context 32", "--context 40")
    options = "--allow-change=--layers,--context,--data"
    options += " --allow-new *h.2.*,*wpe.* --allow-dropped *wpe.*"
    job = run_to_end(tmp_path, f"-n 3 {options}", f"{larger} --steps 61 --zero")
    assert "new 'h.2.attn.c_attn.bias'" in changes(job)
    assert "reshaped '" in changes(job)
    first, *_, last = (each["loss"] for each in job.events("step"))
    assert last < first - 0.5


def test_a_pinned_checkpoint_outlives_retention_while_it_is_read(tmp_path):
    run, pin = tmp_path / "run", ["checkpoint", "pin"]
    with Job(run, "-n 2 --keep-checkpoints 2", paced(10**8, "--checkpoint-every 4")) as job:
        job.wait_for_training(2)
        step, path = job.wait_for(
            lambda: [e for e in checkpoints(run)[-1:] if stint(*pin, e[1]).returncode == 0]
        )[0]
        assert stint_json(*pin, path, "--label", "eval") == {"pins": ["default", "eval"]}
        stint_json("checkpoint", "unpin", path)
        seen = set()
        while len(seen) < 8:
            assert stint_json("checkpoint", "verify", path)["ok"]
            seen |= set(checkpoints(run))
        assert stint_json("checkpoint", "list", run)[0]["step"] == step
        assert stint("checkpoint", "unpin", path).returncode == 2
        stint_json("checkpoint", "unpin", path, "--label", "eval")
        job.wait_for(lambda: not path.exists())
    assert (stint(*pin, path).returncode, path.exists()) == (2, False)

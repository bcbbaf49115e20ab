"""A program's slips with its state and its log are refused early and by name, or do no harm."""

import pytest

from support import Job, checkpoints, read_safetensors, run_to_end, steps, stint_json


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ("own_value", "should hold the same values differ in 'extra'"),
        ("warm_own_value", "should hold the same values differ in 'extra'"),
        ("reassigned", "the vector behind 'extra'"),
        ("resized", "the vector behind 'extra'"),
        ("own_struct", "the ranks differ in 'tuning'"),
        ("own_optional", "the ranks differ in 'best'"),
        ("own_variant", "the ranks differ in 'phase'"),
        ("unsaved_sampler", "call its `add_to(state)`"),
        ("copied_sampler", "call its `add_to(state)`"),
        ("early_validation", "call its `add_to(state)`"),
        ("early_sum", "the ranks report losses from 0.5 to 1.5"),
        ("own_seed", "the ranks differ in 'counter'"),
        ("own_count", "the ranks differ in 'counter'"),
        ("one_name", "the same region of 'extra'"),
        ("swapped", "the vector behind 'extra'"),
        ("outside_commit", "'extra' changed outside `commit`"),
        ("after_commit", "'counter' has changed between a commit and"),
        ("broadcast_into_state", "a collective writes to 'extra'"),
        ("gap", "no rank holds part of 'half'"),
    ],
)
def test_it_is_named_and_no_host_is_blamed(tmp_path, slip, words):
    with Job(tmp_path, "-n 3", "plain_job", {"STEPS": 10**8, "SLIP": slip}) as job:
        assert job.wait() == 2
    assert words in job.output
    # A gap is found by the first save, and an early sum by six trials.
    assert slip == "gap" or len(steps(tmp_path)) <= (12 if slip == "early_sum" else 5)
    assert job.events("finding") == job.events("quarantine") == []


@pytest.mark.parametrize(
    ("slip", "ranks", "words", "last"),
    [
        ("outside_commit_late", 3, "'extra' changed outside `commit`", 100),
        ("outside_commit_late", 1, "'extra' changed outside `commit`", 100),
        ("tensor_after_commit_once", 3, "'extra' changed outside `commit`", 100),
        ("one_element_late", 3, "'table' changed outside `commit`", 128),
        ("after_commit_late", 3, "'counter' has changed between a commit and", 115),
        ("one_rank_outside_commit", 3, "differ in 'extra', as they did before", 102),
        ("late_branch", 3, "differ in 'extra', as they did before", 129),
        ("late_branch", 2, "differ in 'extra', as they did before", 129),
    ],
)
def test_so_is_one_that_begins_at_step_100(tmp_path, slip, ranks, words, last):
    with Job(tmp_path, f"-n {ranks}", "plain_job", {"STEPS": 10**8, "SLIP": slip}) as job:
        assert job.wait() == 2
    assert words in job.output
    assert 100 <= max(steps(tmp_path)) <= last
    assert [each for each in job.events("finding") if each["check"] == "replicas"] == []
    assert job.events("quarantine") == []


@pytest.mark.parametrize("slip", ["outside_commit_late", "late_branch"])
def test_a_slip_also_ends_a_job_whose_processes_restart_at_each_fault(tmp_path, slip):
    variables = {"STEPS": 10**8, "SLIP": slip}
    with Job(tmp_path, "-n 3 --restart-processes", "plain_job", variables) as job:
        assert job.wait() == 2
    assert "'extra'" in job.output


def test_values_that_are_swapped_in_after_a_commit_are_never_saved(tmp_path):
    variables = {"STEPS": 10**8, "SLIP": "swaps_to_evaluate"}
    with Job(tmp_path, "-n 1 --checkpoint-every 1", "plain_job", variables) as job:
        assert job.wait() == 2
    assert "'table' changed outside `commit`" in job.output
    for _, folder in checkpoints(tmp_path):
        [shard] = folder.glob("*.safetensors")
        assert not any(read_safetensors(shard)["table"][2][-64:])


@pytest.mark.parametrize(("slip", "result"), [("changes_and_fails", 60), ("scales_after_loop", 20)])
def test_memory_that_has_changed_since_its_commit_is_no_source(tmp_path, slip, result):
    options = "-n 1 --checkpoint-every 10"
    job = run_to_end(tmp_path, options, "plain_job", {"STEPS": 60, "SLIP": slip})
    assert f"{result} updates" in job.output
    assert "own memory" not in [each["source"] for each in job.events("restore")]


def test_losses_that_agree_by_chance_are_not_taken_for_an_early_sum(tmp_path):
    job = run_to_end(tmp_path, "-n 2", "plain_job", {"STEPS": 20, "SLIP": "error_rate"})
    assert "20 updates" in job.output


def test_the_trial_of_a_loss_does_not_wait_for_ever_for_a_stream_that_waits_for_the_step(tmp_path):
    job = run_to_end(tmp_path, "-n 2", "plain_job", {"STEPS": 5, "SLIP": "gated_stream"})
    assert "5 updates" in job.output
    assert len(job.events("generation")) == 1


def test_a_late_branch_is_named_although_the_rollback_replaces_every_process(tmp_path):
    """Without a checkpoint or an initialiser, only new processes have the initial values."""
    variables = {"STEPS": 200, "SLIP": "late_branch"}
    with Job(tmp_path, "-n 3 --min 3 --checkpoint-every 0", "plain_job", variables) as job:
        assert job.wait() == 2
    assert "differ in 'extra', as they did before" in job.output
    mended = run_to_end(tmp_path, "-n 3", "plain_job", {"STEPS": 200})
    assert "200 updates" in mended.output
    assert mended.events("quarantine") == []


def test_a_mended_program_does_not_resume_from_replicas_that_differed(tmp_path):
    with Job(tmp_path, "-n 3", "plain_job", {"STEPS": 5, "SLIP": "own_value"}) as job:
        assert job.wait() == 2
    assert "5 updates" in run_to_end(tmp_path, "-n 3", "plain_job", {"STEPS": 5}).output
    assert job.events("restore")[-1]["source"] == "initial values"


@pytest.mark.parametrize("slip", ["swapped_late", "grown_late"])
def test_a_vector_that_gets_other_memory_later_is_not_saved(tmp_path, slip):
    with Job(tmp_path, "-n 1", "plain_job", {"STEPS": 9, "SLIP": slip}) as job:
        assert job.wait() == 2
    assert "the vector behind 'extra'" in job.output
    assert all(step < 4 for step, _ in checkpoints(tmp_path))


@pytest.mark.parametrize("way", ["reads_ahead", "validates"])
def test_a_small_value_may_run_ahead_or_change_now_and_then_after_a_commit(tmp_path, way):
    job = run_to_end(tmp_path, "-n 2", "plain_job", {"STEPS": 9, "SLIP": way})
    assert "9 updates" in job.output


@pytest.mark.parametrize("way", ["decays", "decays_after_restore"])
def test_a_change_after_every_tenth_commit_is_made_once_through_a_kill_and_a_resume(tmp_path, way):
    variables = {"STEPS": 20, "SLIP": way, "DIE_ONCE_AT": 11}
    job = run_to_end(tmp_path, "-n 2 --min 2", "plain_job", variables)
    assert job.events("restore")[1]["step"] == 10
    assert "the counter is 2" in job.output
    resumed = run_to_end(tmp_path, "-n 2", "plain_job", variables | {"STEPS": 25})
    assert "the counter is 2" in resumed.output


def test_such_a_change_is_in_the_save_of_an_exception_and_in_a_fork_and_is_checked(tmp_path):
    run, fork, variables = tmp_path / "run", tmp_path / "fork", {"STEPS": 15, "SLIP": "decays"}
    with Job(run, "-n 2", "plain_job", variables | {"THROW_AT": 11}) as job:
        assert job.wait() == 2
    step, folder = checkpoints(run)[-1]
    assert step == 10
    stint_json("fork", folder, fork)
    assert "the counter is 1" in run_to_end(fork, "-n 2", "plain_job", variables).output

    changes = folder / "late-changes.txt"
    changes.write_text(changes.read_text().replace("\n01", "\n03"))
    with Job(run, "-n 2", "plain_job", variables) as job:
        assert job.wait() == 2
    assert "late-changes.txt is damaged" in job.output


@pytest.mark.parametrize(
    "way",
    [
        "sampler_per_step",
        "validation_sampler",
        "two_samplers",
        "own_loss",
        "huge_loss",
        "empty_optional",
    ],
)
def test_what_only_resembles_a_slip_is_trained_on(tmp_path, way):
    assert (
        "9 updates" in run_to_end(tmp_path, "-n 2", "plain_job", {"STEPS": 9, "SLIP": way}).output
    )


def test_a_loss_that_is_named_before_its_sum_is_logged_as_the_sum(tmp_path):
    job = run_to_end(tmp_path, "-n 4", "plain_job", {"STEPS": 50})
    assert [each["loss"] for each in job.events("step")] == [4] * 50


def test_an_event_is_logged_once_whichever_ranks_record_it(tmp_path):
    """None, one, two or three ranks record it, and never rank 0."""
    job = run_to_end(tmp_path, "-n 4", "plain_job", {"STEPS": 11, "SLIP": "records"})
    assert sorted(each["step"] for each in job.events("seen")) == [1, 2, 3, 5, 6, 7, 9, 10, 11]


def test_the_result_of_a_failed_collective_is_not_logged(tmp_path):
    job = run_to_end(tmp_path, "-n 2 --min 2", "plain_job", {"STEPS": 10, "SLIP": "evaluates"})
    assert len(job.events("fault")) == len(job.events("regrouping")) == 1
    assert [each["count"] for each in job.events("ranks")] == [2] * 10

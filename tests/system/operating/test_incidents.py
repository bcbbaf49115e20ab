"""What a run's records make of real crashes and slow steps."""

import contextlib
import re
import subprocess

import pytest

from support import Job, kill, pids, read_events, run_to_end, stint, stint_json

TOKEN = b"made-up-token"


def holders_of(words, run_dir):
    return [each for each in run_dir.rglob("*") if each.is_file() and words in each.read_bytes()]


def crashed(run_dir, how, options="", **more):
    script = {"STEPS": 6, "CRASH": how, **more}
    return run_to_end(run_dir, f"-n 2 {options}", "incident_job", script, backend="host")


@pytest.mark.parametrize(
    ("how", "end", "words"),
    [
        ("null", "was killed by SIGSEGV", r"address: 0x0\n\nstack .*\n  follow_null_pointer \("),
        ("overflow", "was killed by SIGSEGV", r"(  descend .*\n){60}"),
        ("abort", "was killed by SIGABRT", r"  abort (.*\n)+  stint::guarded_main "),
        ("exception", "exited with status 1", r"error: the planted crash\n\nend of"),
        ("worker", "exited with status 1", r"error: the planted crash\n\nend of"),
    ],
)
def test_a_crash_leaves_its_cause_to_the_owner_alone(tmp_path, how, end, words):
    job = crashed(tmp_path, how)
    [record] = holders_of(TOKEN, tmp_path)
    assert (record.parent.name, record.stat().st_mode & 0o077) == ("crashes", 0)
    [culprit] = job.events("fault")[0]["culprits"]
    sentence = f"process {culprit['pid']} on {culprit['host']} {end}"
    text = record.read_text()
    assert text.startswith(sentence)
    assert re.search(words, text), text
    assert "\x1b" not in text
    assert text in stint("crashes", tmp_path).stdout
    assert not re.search("planted|follow_null", str(read_events(tmp_path)))
    [incident] = [
        each for each in stint_json("status", tmp_path)["incidents"] if each["kind"] == "fault"
    ]
    assert incident["evidence"][-2:] == [sentence, f"its record is {record}"]


def test_addr2line_takes_the_addresses_of_a_stack(tmp_path):
    crashed(tmp_path, "null")
    path, offset = re.search(
        r"_pointer \((.*)\+(0x\w+)\)", stint("crashes", tmp_path).stdout
    ).groups()
    assert b"follow_null_pointer" in subprocess.check_output(["addr2line", "-fe", path, offset])


def test_the_stack_can_be_turned_off(tmp_path):
    crashed(tmp_path, "null", STINT_DUMP_STACKS=0)
    shown = stint("crashes", tmp_path).stdout
    assert ("SIGSEGV" in shown, "made-up-token" in shown, "stack of" in shown) == (
        True,
        True,
        False,
    )


def test_a_wrapper_script_hides_neither_the_signal_nor_the_process(tmp_path):
    class WrappedJob(Job):
        def command_for(self, program):
            return ["sh", "-c", '"$@"; exit $?', "-", *super().command_for(program)]

    script = {"STEPS": 6, "CRASH": "null"}
    with WrappedJob(tmp_path, "-n 2", "incident_job", script, backend="host") as job:
        assert job.wait() == 0
    [crash] = job.events("stint.crash")
    assert (crash["signal"], crash["pid"]) == ("SIGSEGV", pids(job.events("generation")[0])[1])


def test_a_run_with_a_key_keeps_no_plain_record(tmp_path):
    (tmp_path / "key").write_text("a" * 64)
    key = f"--key-file={tmp_path}/key"
    crashed(tmp_path / "run", "null", key, TMPDIR=tmp_path)
    assert holders_of(TOKEN, tmp_path) + holders_of(b"follow_null", tmp_path) == []
    refused = stint("crashes", tmp_path / "run")
    assert (refused.returncode, "give its key" in refused.stderr) == (2, True)
    assert "made-up-token" in stint("crashes", tmp_path / "run", key).stdout


def test_a_log_that_the_program_encrypts_gets_nothing_plain(tmp_path):
    (tmp_path / "key").write_text("a" * 64)
    (tmp_path / "secret").write_text("a secret of some length")
    options = f"--secret-file={tmp_path}/secret --rendezvous={tmp_path}/rendezvous"
    job = crashed(tmp_path / "run", "null", options, OWN_KEY=tmp_path / "key", TMPDIR=tmp_path)
    assert {each.read_bytes()[:8] for each in tmp_path.glob("run/events/*")} == {b"stintenc"}
    [record] = holders_of(TOKEN, tmp_path)
    assert (record.parent, record.stat().st_mode & 0o077) == (tmp_path, 0)
    assert str(record) in job.output


def test_a_record_that_cannot_be_written_costs_the_job_nothing(tmp_path):
    (tmp_path / "crashes").write_text("a file where the folder would be")
    job = crashed(tmp_path, "null")
    assert "record could not be kept" in job.output
    assert [(each["signal"], "path" in each) for each in job.events("stint.crash")] == [
        ("SIGSEGV", False)
    ]


def test_status_says_what_is_left_to_do_while_a_rank_is_missing(tmp_path):
    script = {"STEPS": 10**6}
    with Job(tmp_path, "-n 2 --no-respawn", "incident_job", script, backend="host") as job:
        first = job.wait_for_training(2)
        kill(pids(first)[1])
        job.wait_for_training(1, after=first["generation"])
        assert "The job has 1 of its 2 ranks" in stint("status", tmp_path).stdout


@pytest.fixture(scope="module")
def changed_runs(tmp_path_factory):
    """In each, steps take four times as long from step 100 on."""
    with contextlib.ExitStack() as stack:
        jobs = {}
        for change in ("rank", "data", "job", "batch", "work", "phase"):
            script = {"STEPS": 150, "CHANGE_AT": 100, "CHANGE": change, "STINT_STRAGGLER_FACTOR": 0}
            job = Job(tmp_path_factory.mktemp(change), "-n 2", "incident_job", script, "host")
            jobs[change] = stack.enter_context(job)
        assert [job.wait() for job in jobs.values()] == [0] * len(jobs)
    return jobs


def test_steps_log_their_work_and_their_slowest_rank(changed_runs):
    def logged(change, field):
        return [each.get(field) for each in changed_runs[change].events("step")]

    assert logged("batch", "samples") == [16] * 100 + [64] * 50
    assert logged("work", "work") == [None] * 100 + [10_000] * 50
    assert logged("phase", "phase") == [None] * 100 + [1] * 50
    host = changed_runs["rank"].events("generation")[0]["host"]
    named = zip(logged("rank", "slowest_rank"), logged("rank", "slowest_host"), strict=True)
    assert list(named)[101:].count((1, host)) > 25


@pytest.mark.parametrize("change", ["rank", "data", "job", "batch", "work", "phase"])
def test_slow_steps_are_named_and_other_work_is_not_slow(changed_runs, change):
    run_dir = changed_runs[change].run_dir
    report = stint_json("report", run_dir)
    assert stint_json("status", run_dir)["goodput"] == report["goodput"]
    late = [each for each in report["slowdowns"] if each["last_step"] > 100]
    if change in ("batch", "work", "phase"):
        assert [each for each in late if each["best_step_s"] < 0.1] == []
        return
    worst = max(late, key=lambda each: each["lost"])
    assert (worst["cause"], worst["rank"]) == (change, 1 if change == "rank" else None)
    assert report["badput"]["slow_steps"] >= report["slow_steps"][change] >= worst["lost"]
    assert (
        f"steps {worst['first_step']} to {worst['last_step']} were slow"
        in stint("status", run_dir).stdout
    )
    exposed = f'stint_slow_steps_rank_seconds{{cause="{change}"}} {report["slow_steps"][change]}'
    assert exposed in stint("report", run_dir, "--prometheus").stdout

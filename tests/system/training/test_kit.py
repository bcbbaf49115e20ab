"""The GPU kit: the archive as a user gets it, and how it treats parts that fail or hang."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from functools import partial

import pytest

from kit import host, output, pack, verdicts
from kit.parts import Command, Part, all_parts
from kit.schedule import run_parts
from kit.stacks import record_stacks
from kit.supervisor import Result
from kit.verdicts import Ending, Verdict
from stint_job import BIN, BUILD, ROOT, count_gpus, is_running, read_events
from support import Job, pids

FOLDER = "a folder"


def run(*command, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def wait_until(is_done):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def results(out):
    return {row["name"]: row for row in json.loads((out / "results.json").read_text())}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    if not (BIN / "train_gpt_doubles").exists():
        pytest.skip("CUDA is not installed")
    path = tmp_path_factory.mktemp("archive") / "kit.tar.xz"
    done = run(ROOT / "bench/make-kit", path, STINT_SKIP_BUILD=1, STINT_BUILD_DIR=BUILD)
    assert done.returncode == 0, done.stderr
    return path


@pytest.fixture(scope="module")
def kit(archive):
    """It lies in a folder with a space in its name. Beside that folder is a link to `run`."""
    top = archive.parent / "unpacked"
    (top / FOLDER).mkdir(parents=True)
    subprocess.run(["tar", "xf", archive, "-C", top / FOLDER], check=True)
    (top / "link").symlink_to(f"{FOLDER}/stint-kit/run")
    yield top / FOLDER / "stint-kit"
    shutil.rmtree(top)


def test_the_archive_is_small_and_has_licences_but_no_library_of_nvidias(archive, kit):
    assert archive.stat().st_size <= 48 << 20
    assert [each.name for each in kit.parent.iterdir()] == ["stint-kit"]
    libraries = {each.name.partition(".")[0] for each in kit.glob("lib/**/*.so*")}
    assert {"libcurl", "libhwloc", "libopenblas"} <= libraries
    assert not libraries & {"libc", "libcublas", "libcudart", "libnccl"}
    for package in ("doctest-dev", "libhwloc15", "libopenblas0-serial", "python3-pytest"):
        assert "opyright" in (kit / "licences" / package).read_text()


def test_an_archive_that_is_too_large_is_not_written(tmp_path):
    (tmp_path / "stint-kit").mkdir()
    (tmp_path / "stint-kit/noise").write_bytes(random.randbytes(2000))
    with pytest.raises(SystemExit, match="the most is 1000"):
        pack.compress(tmp_path / "stint-kit", tmp_path / "kit.tar.xz", most_bytes=1000)
    assert not (tmp_path / "kit.tar.xz").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="a bare root needs root")
def test_the_main_job_runs_in_a_root_with_only_glibc(kit, tmp_path):
    command = ["/in/link", "--doubles", "--only", "train_gpt", "discovery", "--out", "/out"]
    done = run(ROOT / "tests/bare-root", kit.parents[1], tmp_path, *command)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = results(tmp_path)
    assert [(name, row["status"]) for name, row in rows.items()] == [
        ("train_gpt", "pass"),
        ("discovery", "pass"),
    ]
    assert all(row["detail"].startswith("over the doubles") for row in rows.values())
    assert "restored from peers; each step once; losses within" in rows["train_gpt"]["detail"]
    assert sorted(os.listdir(tmp_path)) == ["logs.zip", "results.json", "versions.txt"]


@pytest.mark.skipif(count_gpus() > 0, reason="not here: there is a GPU")
def test_without_a_gpu_every_part_is_skipped(kit, tmp_path):
    assert run(kit / "run", "--out", tmp_path, PYTHONHOME="/nowhere").returncode == 77
    assert [(name, row["status"]) for name, row in results(tmp_path).items()] == [
        (each.name, "skipped") for each in all_parts(doubles=False)
    ]
    assert '"commit"' in (tmp_path / "versions.txt").read_text()


@pytest.mark.parametrize(
    ("status", "words"), [(802, "the driver fails with NOT_READY (802)"), (0, "libnccl.so.2")]
)
def test_a_sick_driver_or_an_unusable_library_is_a_failure(kit, tmp_path, status, words):
    (tmp_path / "driver.c").write_text(
        f"int cuInit(int flags) {{ return {status}; }}"
        "int cuDeviceGetCount(int* count) { *count = 1; return 0; }"
        'int cuGetErrorName(int status, const char** name) { *name = "NOT_READY"; return 0; }'
    )
    driver = ["gcc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"]
    subprocess.run(driver, cwd=tmp_path, check=True)
    (tmp_path / "libnccl.so.2").touch()
    assert run(kit / "run", "--out", tmp_path, LD_LIBRARY_PATH=tmp_path).returncode == 1
    assert words in results(tmp_path)["train_gpt"]["detail"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--out"),
        (["--only", "everything", "--out", "/dev/null/out"], "invalid choice: 'everything'"),
        (["--out", "/dev/null/out"], "cannot write to /dev/null/out"),
    ],
)
def test_bad_usage(kit, arguments, words):
    done = run(kit / "run", *arguments)
    assert (done.returncode, words in done.stderr) == (2, True)


def test_make_kit_refuses_bad_usage(tmp_path):
    for arguments in ([], [tmp_path / "kit.zip"], [tmp_path / "no/kit.tar.xz"]):
        assert run(ROOT / "bench/make-kit", *arguments).returncode == 2


@pytest.fixture
def kit_with(kit, tmp_path):
    """Gives the `run` of a copy of the kit whose gpu_tests_doubles is a shell script."""

    def make(script):
        copy = shutil.copytree(kit, tmp_path / "kit", copy_function=os.link)
        program = copy / "bin/gpu_tests_doubles"
        program.unlink()
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return copy / "run"

    return make


def test_a_part_that_fails_keeps_its_logs_and_the_next_runs(kit_with, tmp_path):
    start = kit_with(
        'echo "at $NCCL_DEBUG" >"$NCCL_DEBUG_FILE"; mkdir -p "$TMPDIR/run/events";'
        "echo {} >run/events/0.jsonl; echo planted >&2; exit 3"
    )
    done = run(start, "--doubles", "--only", "discovery", "--only", "nccl", "--out", tmp_path)
    assert done.returncode == 1
    failed, passed = results(tmp_path).values()
    assert (failed["status"], passed["status"]) == ("fail", "pass")
    assert failed["detail"].endswith("status 3; planted")
    with zipfile.ZipFile(tmp_path / "logs.zip") as logs:
        assert logs.read("nccl/nccl/%p.log") == b"at INFO\n"
        assert logs.read("nccl/run/events/0.jsonl") == b"{}\n"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_kit_that_is_ended_leaves_its_results_and_no_process(kit_with, tmp_path, how):
    """The second part starts a process that has a session of its own, and no parent."""
    orphan = f"cd {tmp_path}; setsid -f sh -c 'echo $$ >new; mv new pid; sleep 600'"
    start = kit_with(f'[ "$1" = --test-suite=loading ] && exit 1; {orphan}; sleep 600')
    command = [start, "--doubles", "--only", "loading", "kernels", "--out", tmp_path]
    with subprocess.Popen(command) as running:
        wait_until((tmp_path / "pid").exists)
        running.send_signal(how)
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))
    assert list(results(tmp_path)) == ["loading"]


@pytest.mark.parametrize("part", all_parts(doubles=True), ids=lambda part: part.name)
def test_each_part_is_in_the_manual_and_selects_tests_that_exist(archive, part):
    assert f"`{part.name}`" in (ROOT / "docs/development/gpu-kit.md").read_text()
    if part.command.judge is verdicts.of_pytest:
        assert run(*part.command.words, "--collect-only").returncode == 0
    if part.command.judge is verdicts.of_doctest:
        assert re.search("filters: [1-9]", run(*part.command.words, "--count").stdout)


def shell(name, script, seconds=60, shares_host=False):
    def judge(ending):
        return verdicts.failure(ending) if ending.status else Verdict("pass", ending.stdout)

    return Part(name, seconds, Command(["sh", "-c", script], judge), shares_host)


def test_a_part_that_hangs_fails_with_its_stacks_and_the_next_runs():
    hung = shell("hung", "sleep 600", seconds=0.5)
    first, second = run_parts([hung, shell("next", "echo fine")], seconds=60, at_once=1)
    assert first.verdict == Verdict("fail", "it did not end in 0.5 s")
    assert second.verdict == Verdict("pass", "fine\n")
    stacks = {name: text for name, text in first.logs.items() if name.startswith("stacks/")}
    assert any(b"sleep 600" in text for text in stacks.values())
    assert not any(is_running(int(re.search(r"\d+", name)[0])) for name in stacks)


def test_the_stacks_of_a_hung_job_hold_its_dump_and_a_debuggers_backtraces(tmp_path):
    with Job(tmp_path / "run", "-n 2", "scripted_job", {"STEPS": 10, "HANG_AT": 2}) as job:
        hung = pids(job.wait_for_training(2))[1]
        record_stacks(tmp_path / "stacks")
    assert f"rank 1 is process {hung}" in (tmp_path / "stacks/job-0.txt").read_text()
    report = (tmp_path / f"stacks/process-{hung}.txt").read_text()
    assert "(scripted_job)" in report
    if shutil.which("gdb") and os.geteuid() == 0:
        assert " in main (" in report


def test_a_failed_jobs_events_outlive_its_run_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("STINT_FAILED_RUNS", str(tmp_path / "failed"))
    job = Job(tmp_path / "run", "-n 1", "scripted_job", {"STEPS": 10**6})
    with pytest.raises(RuntimeError), job:
        job.wait_for_training(1)
        raise RuntimeError
    (copy,) = (tmp_path / "failed").iterdir()
    assert read_events(copy) == read_events(job.run_dir)


def test_what_does_not_fit_is_skipped(monkeypatch):
    monkeypatch.setattr("kit.schedule.LEAST_SECONDS", 0.001)
    parts = [shell("long", "sleep 600"), shell("late", "true")]
    cut, late = run_parts(parts, seconds=0.5, at_once=1)
    assert (cut.verdict.status, late.verdict.status) == ("skipped", "skipped")
    assert "time ran out" in cut.verdict.detail
    assert late.verdict.detail == "the kit's time ran out before it"
    assert any(name.startswith("stacks/") for name in cut.logs)


def test_only_parts_that_share_the_host_run_together(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    parts = [
        shell("writer", f"echo met >{tmp_path}/pipe", shares_host=True),
        shell("reader", f"cat {tmp_path}/pipe >{tmp_path}/read", shares_host=True),
        shell("alone", f"cat {tmp_path}/read"),
    ]
    *_, last = run_parts(parts, seconds=60, at_once=3)
    assert (last.name, last.verdict.detail) == ("alone", "met\n")


def test_the_logs_stay_within_their_size(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MOST_LOG_BYTES", 100_000)
    folder = output.Output(tmp_path)
    for part in "abc":
        logs = {f"{number}.log": random.randbytes(4000) for number in range(50)}
        folder.add(Result(part, Verdict("fail", ""), logs=logs))
    assert (tmp_path / "logs.zip").stat().st_size <= 100_000
    with zipfile.ZipFile(tmp_path / "logs.zip") as logs:
        assert len(logs.read("c/0.log")) == 4000
        assert b"49.log" in logs.read("c/left-out.txt")


def test_libraries_come_from_the_users_path_then_wheels_then_a_toolkit(tmp_path, monkeypatch):
    layout = {
        "mine": "a",
        "site/nvidia/cu13/lib": "ab",
        "site/nvidia/nccl/lib": "c",
        "site/nvidia/unused/lib": "z",
        "toolkit/lib64": "abcd",
    }
    for folder, names in layout.items():
        (tmp_path / folder).mkdir(parents=True)
        for name in names:
            (tmp_path / folder / name).touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/mine")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/site")
    monkeypatch.setenv("CUDA_HOME", f"{tmp_path}/toolkit")
    found = host.loader_path(list("abcde"), host.library_folders(sys.executable))
    assert found.split(":") == [f"{tmp_path}/{each}" for each in layout if "unused" not in each]


def rows(*statuses):
    return json.dumps(
        [{"measure": "m", "name": "gpu_gemm", "status": each, "detail": ""} for each in statuses]
    )


@pytest.mark.parametrize(
    ("judge", "status", "stdout", "verdict"),
    [
        (verdicts.of_doctest, 0, "[doctest] test cases: 0 | 0 passed | 0 failed", "fail"),
        (verdicts.of_pytest, 0, "=== 2 skipped in 0.1s ===", "skipped"),
        (partial(verdicts.of_discovery, 1), 0, '{"hosts": [{"gpus": [], "unknowns": []}]}', "fail"),
        (verdicts.of_check, 0, rows("skipped"), "fail"),
        (verdicts.of_benchmark, 0, rows("skipped"), "skipped"),
        (verdicts.of_benchmark, 0, rows("met", "skipped"), "pass"),
        (verdicts.of_benchmark, 1, rows("met", "missed"), "fail"),
    ],
)
def test_a_part_passes_only_if_it_has_shown_something(judge, status, stdout, verdict):
    assert judge(Ending(status, stdout, "")).status == verdict


def test_a_failed_scripts_detail_names_the_test_and_the_assertion():
    stdout = "E   AssertionError: far apart\nFAILED a folder/test_a.py::test_b - Assert...\n"
    detail = verdicts.of_pytest(Ending(1, stdout, "")).detail
    assert detail == "status 1; test_b; AssertionError: far apart"

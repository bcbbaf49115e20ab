"""Bad input, and what the launcher leaves behind."""

import ctypes.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from stint_job import BIN, BUILD, ROOT, Job, count_gpus, is_running
from support import TEXT, TINY_GPT, contents, each_step_once, run_to_end, steps, stint

PACED = "paced_job --steps 100000 --step-ms 5 --state-mib 1"


def assert_refused(done, words):
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert words in done.stderr


def launch(run_dir, program, ranks=4):
    name, *arguments = program.split()
    return stint("run", "-n", ranks, "--run-dir", run_dir, "--", BIN / name, *arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--data {dir}/absent --steps 5", "absent does not exist"),
        ("--data {dir}/empty --steps 5", "empty is empty"),
        ("--data {dir} --steps 5", "is a folder"),
        ("--data {text} --steps 5 --context 5000", "needs at least 50001"),
        ("--data {text} --steps 5 --init-from {dir}/absent", "absent"),
        ("--data {text} --stpes 5", "--stpes"),
        ("--data {text} --steps five", "five"),
        ("--data {text} --steps 5 --batch 0", "--batch"),
        ("--data {text} --steps 5 --device tpu", "tpu not in {cpu,cuda}"),
        ("--data {text} --steps 5 --heads 5", "not a multiple of --heads 5"),
    ],
)
def test_bad_input_to_four_ranks_gets_one_message(tmp_path, arguments, words):
    (tmp_path / "empty").touch()
    done = launch(tmp_path / "run", "train_gpt " + arguments.format(dir=tmp_path, text=TEXT))
    assert_refused(done, words)
    assert not contents(tmp_path / "run")


@pytest.mark.skipif(not (BIN / "train_gpt_cuda").exists(), reason="CUDA is not installed")
@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="not here: there is a driver")
@pytest.mark.parametrize("program", [f"{TINY_GPT} --steps 5 --device cuda", "minimal_nccl"])
def test_a_gpu_program_says_that_there_is_no_driver(tmp_path, program):
    assert_refused(
        launch(tmp_path, program), "needs an NVIDIA GPU, but no NVIDIA driver is installed"
    )
    assert not contents(tmp_path)


@pytest.mark.skipif(count_gpus() > 0, reason="not here: there is a GPU")
def test_without_a_gpu_its_tests_and_its_benchmark_are_skipped_and_never_pass():
    tests = subprocess.check_output(
        ["ctest", "--test-dir", BUILD / "tests", "-L", "gpu"], text=True
    )
    results = re.findall(r"Test +#\d+: \S+ \.+\W*(\w+)", tests)
    assert set(results) == {"Skipped"}
    bench = subprocess.run(
        [sys.executable, ROOT / "bench/gpu.py"], capture_output=True, check=False
    )
    assert (bench.returncode, bench.stdout) == (77, b"skipped: there is no GPU\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "subcommand"),
        ("frobnicate", "frobnicate"),
        ("run --run-dir {dir} -- true", "--ranks"),
        ("run -n 0 --run-dir {dir} -- true", "at least 1 rank"),
        ("run -n 2147483647 --run-dir {dir} -- true", "limit of 262144 processes in a job"),
        ("run -n 2 --spares 2147483647 --run-dir {dir} -- true", "limit of 262144"),
        ("run -n 4608 --run-dir {dir} -- true", "limit of 4096 on one host"),
        ("run -n 2 --processes 2147483647 --run-dir {dir} -- true", "limit of 4096"),
        ("run -n two --run-dir {dir} -- true", "two"),
        ("run -n 2 --min 3 --run-dir {dir} -- true", "minimum of 3"),
        ("run -n 2 --spears 1 --run-dir {dir} -- true", "--spears"),
        ("run -n 2 --hang-timeout 0 --run-dir {dir} -- true", "hang timeout"),
        ("run -n 2 --run-dir {dir}", "program"),
        ("run -n 2 --run-dir {dir} -- {dir}/absent", "absent: No such file"),
        ("run -n 2 --run-dir /proc/run -- true", "/proc/run is not writable"),
        ("run -n 2 --run-dir {text}/run -- true", "Not a directory"),
        ("run -n 2 --run-dir {dir} --rendezvous ftp://x -- {bin}/minimal", "ftp://"),
        ("run -n 2 --run-dir {dir} --secret-file {dir}/absent -- {bin}/minimal", "secret file"),
        ("checkpoint list {dir}/absent", "absent: No such file"),
        ("checkpoint verify {dir}", "no manifest.json"),
        ("report {dir}", "is it a run directory?"),
    ],
)
def test_bad_usage_gets_one_message(tmp_path, arguments, words):
    assert_refused(stint(*arguments.format(dir=tmp_path, text=TEXT, bin=BIN).split()), words)


@pytest.mark.parametrize(
    "command",
    [
        "stint",
        "stint run",
        "stint report",
        "stint checkpoint",
        "stint checkpoint list",
        "stint checkpoint verify",
        "stint checkpoint export",
        "train_gpt",
        "paced_job",
    ],
)
def test_every_command_has_help(command):
    name, *arguments = command.split()
    assert "Usage" in subprocess.check_output([BIN / name, *arguments, "--help"], text=True)


def test_another_model_is_refused_and_the_run_is_unharmed(tmp_path):
    run_to_end(tmp_path, "-n 2", f"{TINY_GPT} --steps 5")
    shutil.rmtree(tmp_path / "generations")
    before = contents(tmp_path)
    wider = TINY_GPT.replace("--width 32", "--width 64")
    assert_refused(launch(tmp_path, f"{wider} --steps 9"), "its --width is 32, not 64")
    assert contents(tmp_path) == before
    run_to_end(tmp_path, "-n 2", f"{TINY_GPT} --steps 9")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ({"ROWS": 4, "EXTRA": "a"}, "I64 [4, 6] here but I64 [5, 6] in checkpoint"),
        ({"EXTRA": "b"}, "lacks 'b'"),
        ({}, "has 'a', which this state lacks"),
    ],
)
def test_a_checkpoint_of_another_shape_is_refused_and_unharmed(tmp_path, script, words):
    run_to_end(tmp_path, "-n 2", "scripted_job", {"STEPS": 3, "EXTRA": "a"})
    before = contents(tmp_path / "checkpoints")
    with Job(tmp_path, "-n 4", "scripted_job", {"STEPS": 6} | script) as job:
        assert job.wait() == 2
    assert job.output.count(words) == 1
    assert contents(tmp_path / "checkpoints") == before


@pytest.mark.parametrize(("blocked", "limit", "status"), [(3, 1800, 0), (9, 2.5, 2)])
def test_a_last_checkpoint_waits_for_its_store_and_nothing_is_retrained(
    tmp_path, blocked, limit, status
):
    script = {"STEPS": 200, "STINT_REGROUP_TIMEOUT": limit}
    with Job(tmp_path, "-n 2", "scripted_job", script) as job:
        job.wait_for_training(2)
        for generation in range(1, blocked + 1):
            (tmp_path / f"checkpoints/gen-{generation:08}-step-{200:012}").touch()
        assert job.wait() == status
    assert job.output.count("error: the last step could not be saved") == (status != 0)
    assert "Not a directory" in job.output
    assert each_step_once(tmp_path, 200)


@pytest.mark.parametrize("folder", ["events", "generations", "checkpoints"])
def test_a_folder_of_the_run_that_cannot_be_written_is_refused(tmp_path, folder):
    (tmp_path / folder).symlink_to("/proc/absent")
    assert_refused(launch(tmp_path, PACED), f"{folder} is not writable")


def test_a_living_job_refuses_a_launch_with_other_settings(tmp_path):
    with Job(tmp_path, "-n 2 --heartbeat-timeout 5", PACED) as job:
        job.wait_for_training(2)
        assert_refused(launch(tmp_path, PACED.replace("100000", "7")), "--steps is 100000, not 7")
        assert len(job.events("generation")) == 1


def test_the_program_gets_its_arguments_untouched(tmp_path):
    arguments = ["[1,2]", "--", "report", "--help", "{}", ""]
    done = stint("run", "-n", 1, "--run-dir", tmp_path, "--", "printf", "%s|", *arguments)
    assert done.stdout.split("|")[:-1] == arguments


def test_a_program_that_always_fails_is_given_up_on(tmp_path):
    done = stint("run", "-n", 2, "--run-dir", tmp_path, "--", "false")
    assert done.returncode == 1
    assert "without a step of progress" in done.stderr


def test_the_launcher_sees_progress_without_the_event_log(tmp_path):
    # By this log, the job never gets further than it has been.
    (tmp_path / "events").mkdir()
    decoy = {"time": 0, "event": "step", "generation": 99999999, "step": 10**12}
    (tmp_path / "events/99999999-0.jsonl").write_text(json.dumps(decoy) + "\n")
    path = tmp_path / "generations/beat"

    def beat():
        return json.loads(path.read_text()) if path.exists() else {"step": 0}

    with Job(tmp_path, "-n 1 --heartbeat-timeout 2 --checkpoint-every 1", PACED) as job:
        step = 0
        for _ in range(9):
            job.wait_for(lambda before=step: beat()["step"] > before)
            pid = beat()["coordinator"]["pid"]
            os.kill(pid, signal.SIGSTOP)
            step = beat()["step"]
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_launcher(tmp_path, how):
    """The ranks are grandchildren here, under a wrapper script that does not exec."""
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f"#!/bin/sh\n{BIN}/{PACED}\nexit $?\n")
    wrapper.chmod(0o755)
    with Job(tmp_path / "run", "-n 3", str(wrapper)) as job:
        ranks = [member["pid"] for member in job.wait_for_training(3)["members"]]
        shared = [
            line
            for line in Path(f"/proc/{ranks[0]}/maps").read_text().splitlines()
            if line.split()[1].endswith("s") and "w" in line.split()[1]
        ]
        job.launcher.send_signal(how)
        assert job.wait() == {signal.SIGKILL: -9, signal.SIGINT: 130, signal.SIGTERM: 85}[how]
    deadline = time.monotonic() + 30
    while any(map(is_running, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert shared
    assert all("/memfd:" in line for line in shared), "memory with a name could outlive the job"


def test_ranks_start_without_a_launcher_and_listen_on_loopback_only(tmp_path):
    variables = {"STINT_RUN_DIR": str(tmp_path), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    command = [BIN / "paced_job", "--steps=200", "--step-ms=5", "--state-mib=1"]
    ranks = [subprocess.Popen(command, env=os.environ | variables) for _ in range(2)]
    addresses = set()
    while not steps(tmp_path) and ranks[0].poll() is None:
        time.sleep(0.01)
    sockets = {Path(os.path.realpath(fd)).name for fd in Path(f"/proc/{ranks[0].pid}/fd").iterdir()}
    for table in ("tcp", "tcp6"):
        for row in map(str.split, Path(f"/proc/net/{table}").read_text().splitlines()[1:]):
            if f"socket:[{row[9]}]" in sockets:
                addresses.add(row[1].split(":")[0])
    assert [rank.wait(60) for rank in ranks] == [0, 0]
    assert addresses == {"0100007F"}
    assert each_step_once(tmp_path, 200)
    assert (tmp_path / "secret").stat().st_mode & 0o077 == 0


def test_the_secret_and_the_generations_can_live_elsewhere(tmp_path):
    (tmp_path / "key").write_text("a secret of the user's own\n")
    options = f"-n 2 --secret-file {tmp_path}/key --rendezvous {tmp_path}/meet"
    assert "y = 3x + 1" in run_to_end(tmp_path / "run", options, "minimal").output
    folders = sorted(f"{f.parent.name}/{f.name}" for f in tmp_path.glob("*/*") if f.is_dir())
    assert folders == ["meet/generations", "run/checkpoints", "run/events"]
    assert not list(tmp_path.glob("*/secret"))
    assert (tmp_path / "meet/generations").is_dir()

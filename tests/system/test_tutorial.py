"""The tutorial shows its programs as they are, and its commands do what it says."""

import os
import re
import signal
import subprocess

import pytest

from pages import texts, whole_diff
from stint_job import BIN, BUILD, ROOT, Job

PAGE = ROOT / "docs/tutorial.md"
PROGRAMS = ROOT / "examples/tutorial"
SETUP, KILL_REPLICATED, KILL_SHARDED, *LARGER_MODELS = texts(PAGE, "sh")
PLAIN, JOB, PARALLEL, KILLED, INTERRUPTED, RESUMED, SHARDED, REPORT = re.findall(
    r"^\$ (.*)", "".join(texts(PAGE, "console")), re.MULTILINE
)


def results(output):
    return set(re.findall(r"^final loss .*", output, re.MULTILINE))


def shell(commands, folder):
    variables = {"HOME": str(folder), "PATH": f"{BIN}:{os.environ['PATH']}", "STEP_MS": "0"}
    command = ["bash", "-ec", commands]
    return subprocess.check_output(
        command, cwd=folder, env=os.environ | variables, text=True, timeout=120
    )


def start(command, folder):
    parts = re.fullmatch(r"stint run (.*) --run-dir (\S+) -- build/(.*)", command)
    return Job(folder / parts[2], parts[1], parts[3])


def press_ctrl_c(job):
    job.launcher.send_signal(signal.SIGINT)
    assert job.wait() == 128 + signal.SIGINT
    assert results(job.output) == set()


def assert_ends_as_the_plain_loop(command, folder):
    [shown] = results(PAGE.read_text())
    assert shell(command, folder) == f"{shown}\n"


def restores(job):
    return [(each["ranks"], each["source"]) for each in job.events("restore")]


def run_with_a_kill(command, kill, folder):
    """At the page's pace until the replacement trains. The rest of the run does not sleep."""
    with start(command, folder) as job:
        first = job.wait_for_training(ranks=4, step=10)
        shell(kill, folder)
        job.wait_for_training(ranks=4, after=first["generation"])
        press_ctrl_c(job)
    sources = restores(job)
    assert_ends_as_the_plain_loop(command, folder)
    assert [[each["rank"] for each in fault["culprits"]] for fault in job.events("fault")] == [[2]]
    return sources


@pytest.fixture
def project(tmp_path):
    """The reader's folder, with the programs that stint's own build has compiled."""
    (tmp_path / "build").symlink_to(BIN)
    return tmp_path


def test_the_page_shows_the_files():
    plain, job, parallel, sharded = (
        PROGRAMS / f"{name}.cpp" for name in ("plain", "job", "parallel", "sharded")
    )
    assert texts(PAGE, "cmake") == [(PROGRAMS / "CMakeLists.txt").read_text()]
    assert texts(PAGE, "cpp")[:2] == [plain.read_text(), job.read_text()]
    programs = " ".join("".join(each.read_text() for each in PROGRAMS.glob("*.cpp")).split())
    assert [each for each in texts(PAGE, "cpp") if " ".join(each.split()) not in programs] == []
    assert texts(PAGE, "diff") == [whole_diff(job, parallel), whole_diff(parallel, sharded)]


def test_the_project_finds_an_installed_stint(tmp_path):
    """Without the two commands that compile the library, which take minutes."""
    (tmp_path / "build").symlink_to(BUILD)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    first, *between, last = SETUP.splitlines()
    assert (first, last) == ("examples/run", "cmake --build build")
    shell("\n".join(between), tmp_path)
    assert f"={tmp_path}/opt/stint/" in (tmp_path / "tutorial/build/CMakeCache.txt").read_text()


@pytest.mark.parametrize("command", [PLAIN, JOB, PARALLEL])
def test_an_undisturbed_run_gives_the_one_result_on_the_page(project, command):
    assert_ends_as_the_plain_loop(command, project)


def test_a_killed_rank_is_healed_and_the_report_accounts_for_it(project):
    assert run_with_a_kill(KILLED, KILL_REPLICATED, project)[-1] == (4, "peers")

    def words(text):
        return " ".join(re.sub(r"[\d.]+", "", text).split())

    report = shell(REPORT, project)
    assert re.search(r"^faults +1$", report, re.MULTILINE)
    shown, _, _ = texts(PAGE, "console")[-1].partition("what to change first")
    assert [line for line in shown.splitlines()[1:] if words(line) not in words(report)] == []


@pytest.mark.parametrize("program", ["parallel", "sharded"])
def test_ctrl_c_saves_and_either_program_resumes_on_two_ranks(project, program):
    with start(INTERRUPTED, project) as job:
        job.wait_for_training(ranks=4, step=10)
        press_ctrl_c(job)
    assert_ends_as_the_plain_loop(RESUMED.replace("parallel", program), project)
    assert restores(job) == [(4, "initial values"), (2, "checkpoint")]


def test_the_shards_follow_the_world_through_a_kill(project):
    assert run_with_a_kill(SHARDED, KILL_SHARDED, project)[-1] == (4, "snapshot")


@pytest.mark.parametrize("line", LARGER_MODELS, ids=["fsdp", "stages", "experts"])
def test_a_larger_model_ends_at_the_loss_on_the_page(project, line):
    assert shell(line, project) == line.partition("# ")[2]

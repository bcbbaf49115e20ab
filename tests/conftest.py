import contextlib
import os
import shutil
import subprocess

import pytest

from stint_job import BIN, count_gpus
from support import BACKEND

pytest.register_assert_rewrite("s3_fixtures")

# Ranks share cores with other tests, and this machine's own kernel is none of their business.
os.environ.update(
    STINT_STRAGGLER_FACTOR="0", STINT_SLOW_LINK_FACTOR="0", STINT_KERNEL_LOG="/dev/null"
)
# The tiny model's gradient has real spikes, whose replays would add generations to those counted.
os.environ["STINT_REPLAY_SPIKES"] = "0"


def pytest_collection_modifyitems(items):
    if BACKEND == "cuda" and count_gpus() == 0:
        for item in items:
            item.add_marker(pytest.mark.skip("there is no GPU"))


def pytest_runtest_logreport(report):
    """ctest hides the output of a script that passes, so tests/run lists these at its end."""
    if report.skipped and "STINT_SKIPPED_LIST" in os.environ:
        reason = report.longrepr[2].removeprefix("Skipped: ")
        with open(os.environ["STINT_SKIPPED_LIST"], "a") as skipped:
            print(f"{report.nodeid.partition('[')[0]}: {reason}", file=skipped)


class DoublesLog:
    """What the GPU doubles have noted in all processes, as (pid, text)."""

    def __init__(self, folder):
        self.path = folder / "log"

    def lines(self, start=""):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        pairs = (line.split(" ", 1) for line in lines)
        return [(int(pid), text) for pid, text in pairs if text.startswith(start)]

    def texts(self, start=""):
        return [text for _, text in self.lines(start)]

    def clear(self):
        shutil.rmtree(self.path.parent)
        self.path.parent.mkdir()


@pytest.fixture(scope="session")
def doubles_log(tmp_path_factory):
    log = DoublesLog(tmp_path_factory.mktemp("doubles"))
    os.environ["DOUBLES_LOG"] = str(log.path)
    return log


@pytest.fixture(autouse=True)
def doubles(doubles_log):
    """A violation ends its process, which the launcher would replace as if nothing had happened."""
    yield doubles_log
    found = doubles_log.texts("violation")
    doubles_log.clear()
    assert found == []


class Client:
    """A process with one store. Calling it runs a command of tests/programs/store_client.cpp."""

    def __init__(self, process):
        self.process = process

    def __call__(self, command):
        print(command, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def start(url, variables=None):
            env = os.environ | {name: str(value) for name, value in (variables or {}).items()}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen([BIN / "store_client", url], env=env, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return Client(process)

        yield start

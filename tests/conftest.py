import os
import shutil

import pytest

from stint_job import count_gpus
from support import BACKEND


def pytest_collection_modifyitems(items):
    if BACKEND == "cuda" and count_gpus() == 0:
        for item in items:
            item.add_marker(pytest.mark.skip("there is no GPU"))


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

"""Rules about the source tree."""

import re

from stint_job import ROOT

LAYERS = [
    "core",
    "device",
    "net",
    "store",
    "topology",
    "metrics",
    "data",
    "comm",
    "checkpoint",
    "parallel",
    "elastic",
    "health",
    "control",
    "job",
    "launch",
    "adapters",
    "testing",
]
HEADERS = ROOT / "include/stint"


def includes(path):
    return re.findall(r"^#include <(.+)>", path.read_text(), re.MULTILINE)


def reached_from(header):
    """All that it includes under separate compilation, directly or not."""
    found, pending = set(), [header]
    while pending:
        for name in includes(ROOT / "include" / pending.pop()):
            if name.startswith("stint/") and name.endswith(".hpp") and name not in found:
                pending.append(name)
            found.add(name)
    return found


def test_a_layer_includes_only_itself_and_those_below():
    uses = {
        (path.relative_to(HEADERS).parts[0], name.split("/")[1])
        for path in HEADERS.glob("*/**/*.*")
        for name in includes(path)
        if name.startswith("stint/")
    }
    assert ("job", "elastic") in uses
    assert [(user, used) for user, used in uses if LAYERS.index(used) > LAYERS.index(user)] == []


def test_the_main_header_needs_no_library_under_separate_compilation():
    heavy = re.compile("boost|curl|fmt|nlohmann|openssl|xxhash|cuda|nccl")
    assert [name for name in reached_from("stint/stint.hpp") if heavy.search(name)] == []
    assert any(map(heavy.search, reached_from("stint/job/detail/job_impl.ipp")))


def test_the_command_uses_public_headers_alone():
    sources = [path for path in (ROOT / "tools").rglob("*pp") if path.is_file()]
    assert sources
    private = re.compile(r"/detail/|stint::detail")
    assert [path.name for path in sources if private.search(path.read_text())] == []

"""The manual's snippets compile, and what it points to is there."""

import json
import re
import shlex
import subprocess

import pytest

from pages import blocks, texts, whole_diff
from stint_job import BUILD, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ON_GPUS = ["discovery.md", "gpu.md"]


def snippets(on_gpus):
    """The C++ blocks, but for the whole programs that the README and the tutorial show."""
    for page in PAGES:
        if page.name in ("README.md", "tutorial.md"):
            continue
        for line, code in blocks(page, "cpp"):
            if (page.name in ON_GPUS or "stint::cuda" in code) == on_gpus:
                yield page, line, code


def unit_of(found):
    """Each snippet is the body of a function, unless it defines a class."""
    includes, functions = ['#include "context.hpp"'], []
    for page, line, code in found:
        includes += re.findall(r"^#include <.*>", code, re.MULTILINE)
        body = re.sub(r"^#include.*", "", code, flags=re.MULTILINE)
        body = f'\n#line {line} "{page}"\n{body}'
        is_class = code.startswith("class ")
        functions.append(body if is_class else f"void snippet{len(functions)}() {{{body}}}")
    assert functions
    return "\n".join(includes + functions)


def check_syntax(source, like):
    """With the compiler, the definitions and the include paths of one of the build's files."""
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    model = next((each["command"] for each in commands if like in each["command"]), None)
    if model is None:
        pytest.skip("CUDA is not installed")
    compiler = shlex.split(model)[0]
    flags = shlex.split(" ".join(re.findall(r" (-[DI]\S+|-isystem \S+)", model)))
    command = [
        compiler,
        "-std=c++20",
        "-fsyntax-only",
        *flags,
        f"-I{ROOT}/tests/manual",
        "-xc++",
        "-",
    ]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("on_gpus", [False, True])
def test_the_snippets_compile(on_gpus):
    like = "scripted_job_objects" if on_gpus else "minimal.dir"
    done = check_syntax(unit_of(snippets(on_gpus)), like)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("header", "change", "use", "words"),
    [
        ("job/job", "host { using host::host; mine split(int, int); void wait() = delete; }",
         "stint::job<mine>* job", "c.wait()"),
        ("comm/reducer", "host { using host::host; }", "stint::reducer<mine>* sums", "c.split("),
        ("checkpoint/checkpointer", "cpu { using event = int; }",
         "stint::checkpointer<mine>* saver", "event"),
        ("store/directory", "directory_store { void list(); }",
         "static_assert(stint::store<mine>)", "s.list(key)"),
    ],
)  # fmt: skip
def test_a_type_that_misses_a_concept_gets_a_short_error(header, change, use, words):
    includes = f"#include <stint/comm/host.hpp>\n#include <stint/{header}.hpp>\n"
    done = check_syntax(f"{includes}struct mine : stint::{change};\n{use};", "minimal.dir")
    assert words in done.stderr
    assert done.stderr.count("error:") == 1
    assert len(done.stderr.splitlines()) <= 25


def test_the_readme_shows_the_minimal_example():
    example = (ROOT / "examples/minimal/minimal.cpp").read_text()
    assert len(example.splitlines()) < 60
    assert texts(PAGES[0], "cpp") == [example]


def test_the_libtorch_page_shows_all_that_makes_a_loop_elastic():
    folder = ROOT / "examples/libtorch"
    diff = whole_diff(folder / "plain.cpp", folder / "elastic.cpp")
    assert texts(ROOT / "docs/libtorch.md", "diff") == [diff]
    assert 0 < sum(each.startswith(("+", "-")) for each in diff.splitlines()) <= 20


def test_so_does_the_pytorch_page():
    diff = whole_diff(*(ROOT / "examples/pytorch" / each for each in ("plain.py", "elastic.py")))
    assert texts(ROOT / "docs/pytorch.md", "diff") == [diff]
    assert 0 < sum(each.startswith(("+", "-")) for each in diff.splitlines()) <= 15


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in titles}


def test_the_events_page_lists_the_names_that_are_reserved():
    table = re.search(r"^\| `event` .*?\n\n", (ROOT / "docs/events.md").read_text(), re.M | re.S)[0]
    rows = re.findall(r"^\| (`(?!stint\.).*?) \|", table, re.MULTILINE)
    header = (ROOT / "include/stint/metrics/event_queries.hpp").read_text()
    reserved = re.search(r"auto names = (.*?);", header, re.DOTALL)[1]
    assert sorted(re.findall(r"\w+", " ".join(rows[1:]))) == re.findall(r'"(\w+)"', reserved)


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []


def test_the_pages_that_the_source_names_exist():
    folders = ["bench", "cmake", "examples", "include", "python", "scripts", "src", "tools"]
    command = ["grep", "-rIohE", r"docs/[a-z0-9/-]+\.md", *folders]
    named = subprocess.check_output(command, cwd=ROOT, text=True).split()
    assert [each for each in named if not (ROOT / each).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [each.name for each in PAGES[1:] if f"({each.relative_to(ROOT)})" not in readme] == []

"""The manual's snippets compile, and what it points to is there."""

import json
import re
import shlex
import subprocess

import pytest

from stint_job import BUILD, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ON_GPUS = ["discovery.md", "gpu.md"]


def blocks(page, language):
    """Each with the number of its first line."""
    text = page.read_text()
    for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield text.count("\n", 0, found.start(1)) + 1, found[1]


def unit_of(pages):
    """Each snippet is the body of a function."""
    includes, functions = ['#include "context.hpp"'], []
    for page in pages:
        for line, code in blocks(page, "cpp"):
            includes += re.findall(r"^#include <.*>", code, re.MULTILINE)
            body = re.sub(r"^#include.*", "", code, flags=re.MULTILINE)
            functions.append(f'void snippet{len(functions)}() {{\n#line {line} "{page}"\n{body}}}')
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
    pages = [each for each in PAGES[1:] if (each.name in ON_GPUS) == on_gpus]
    done = check_syntax(unit_of(pages), "scripted_job_objects" if on_gpus else "minimal.dir")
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
    assert [code for _, code in blocks(PAGES[0], "cpp")] == [example]


def test_the_libtorch_page_shows_all_that_makes_a_loop_elastic():
    command = ["diff", "--unified=99", "plain.cpp", "elastic.cpp"]
    done = subprocess.run(
        command, cwd=ROOT / "examples/libtorch", stdout=subprocess.PIPE, check=False
    )
    lines = [each.rstrip() for each in done.stdout.decode().splitlines()[3:]]
    [(_, shown)] = blocks(ROOT / "docs/libtorch.md", "diff")
    assert shown.splitlines() == lines
    assert 0 < sum(each.startswith(("+", "-")) for each in lines) <= 20


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in titles}


def test_the_events_page_lists_the_names_that_are_reserved():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/events.md").read_text(), re.MULTILINE)
    header = (ROOT / "include/stint/metrics/detail/reserved_names.hpp").read_text()
    reserved = re.search(r"reserved_events = (.*?);", header, re.DOTALL)[1]
    assert sorted(re.findall(r"\w+", " ".join(rows[1:]))) == re.findall(r'"(\w+)"', reserved)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    readme = PAGES[0].read_text()
    assert [each.name for each in PAGES[1:] if f"({each.relative_to(ROOT)})" not in readme] == []

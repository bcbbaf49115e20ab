"""Reads a part's status and detail from what its command printed."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

Status = Literal["pass", "fail", "skipped"]


@dataclass(frozen=True)
class Ending:
    """Of a command that has ended by itself."""

    status: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str
    data: Any = None  # The command's own JSON, if it prints any.


def failure(ending: Ending, lines: list[str] | None = None) -> Verdict:
    """With the first of the lines that say why, or else with the end of the output."""
    lines = lines or (ending.stderr.strip() or ending.stdout.strip()).splitlines()[-3:]
    return Verdict("fail", "; ".join([f"status {ending.status}", *lines[:3]]))


def of_doctest(ending: Ending) -> Verdict:
    if ending.status != 0:
        return failure(ending, re.findall(r"^TEST CASE: +(.*)", ending.stdout, re.M))
    passed = int(re.findall(r"test cases: +\d+ \| +(\d+) passed", ending.stdout)[-1])
    return Verdict("pass" if passed else "fail", f"{passed} cases passed")


def of_pytest(ending: Ending) -> Verdict:
    """A test adds to the detail by printing a line with "result: "."""
    if ending.status != 0:
        tests = re.findall(r"^(?:FAILED|ERROR) .*?::(\S+)", ending.stdout, re.M)
        return failure(ending, tests[:1] + re.findall(r"^E +(.*)", ending.stdout, re.M))
    summary = ending.stdout.splitlines()[-1].strip("= ")
    detail = "; ".join(re.findall(r"result: (.*)", ending.stdout) or [summary])
    return Verdict("pass" if "passed" in summary else "skipped", detail)


def of_discovery(gpus: int, ending: Ending) -> Verdict:
    """Of `stint topo --json`, which must find at least as many GPUs as CUDA does."""
    if ending.status != 0:
        return failure(ending)
    host = json.loads(ending.stdout)["hosts"][0]
    models = [each["model"] for each in host["gpus"] if each["uuid"]]
    if len(models) < gpus:
        detail = f"NVML shows {len(models)} GPUs and CUDA {gpus}"
        return Verdict("fail", "; ".join([detail, *host["unknowns"]]), host)
    found = f"{len(models)} x {', '.join(sorted(set(models)))}; {len(host['nics'])} NICs"
    return Verdict("pass", found, host)


def of_check(ending: Ending) -> Verdict:
    """Of `stint check --json`, which must not have left the GPUs out."""
    if not ending.stdout:
        return failure(ending)
    checks = json.loads(ending.stdout)
    on_gpus = [each for each in checks if each["name"].startswith("gpu_")]
    bad = [each for each in checks if each["status"] == "fail"]
    bad += [each for each in on_gpus if each["status"] == "skipped"]
    shown = bad or [each for each in checks if each in on_gpus or each["status"] == "warn"]
    detail = "; ".join("{name} {status}: {detail}".format_map(each) for each in shown)
    return Verdict("fail" if bad or ending.status != 0 else "pass", detail, checks)


def of_benchmark(ending: Ending) -> Verdict:
    """Of `bench/gpu.py --json`. A missed target is a failure."""
    if not ending.stdout:
        return failure(ending)
    rows = json.loads(ending.stdout)
    detail = "; ".join("{measure} {status}: {detail}".format_map(each) for each in rows)
    if ending.status != 0:
        return Verdict("fail", detail, rows)
    is_skipped = all(each["status"] == "skipped" for each in rows)
    return Verdict("skipped" if is_skipped else "pass", detail, rows)

"""What the commands make of a run's event log, and the programs that read their outputs."""

import contextlib
import csv
import json
import os
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from xml.etree import ElementTree

import pytest

from etcd_cluster import CACHE, endpoint_of, reserve_port, wait_until
from hosts import can_make_hosts
from old_run import SyntheticLog
from stint_job import BIN, ISOLATED, ROOT
from support import TINY_GPT, Job, kill, paced, pids, stint, stint_json

HOSTILE = "<img src=x onerror=alert(1)>\"'\x1b[2J\\"
PROMETHEUS = CACHE / "stint/daemons/usr/bin/prometheus"
VIEWERS = CACHE / "stint/viewers/bin"


def needs(program):
    is_there = shutil.which(program) and can_make_hosts()
    return pytest.mark.skipif(not is_there, reason=f"it needs root and {program}; see .ci/run")


def isolated(*command, cwd, **variables):
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(cwd), **variables}
    options = {"cwd": cwd, "env": env, "text": True, "timeout": 300}
    return subprocess.check_output([*ISOLATED, *command], **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """With a fault on a host of a hostile name, and a hostile name for a value and a section."""
    run_dir = tmp_path_factory.mktemp("run")
    program = f"{TINY_GPT} --steps 1000000 --validate-every 20"
    with Job(run_dir, "-n 2 --spares 1", program, {"STINT_HOST": HOSTILE}) as job:
        first = job.wait_for_training(2, step=30)
        kill(first["coordinator_pid"])
        job.wait_for_training(2, step=70, after=first["generation"])
        stint_json("ctl", run_dir, "stop")
        assert job.wait() == 0
    assert "\x1b" not in job.output
    last = job.events("step")[-1]
    own = {"event": HOSTILE, "time": last["time"], "generation": last["generation"], "norm": 1.5}
    (run_dir / "events/own.jsonl").write_text(json.dumps(own) + "\n")
    for log in run_dir.glob("events/*"):
        renamed = json.dumps(f"section.{HOSTILE}")
        log.write_text(log.read_text().replace('"section.validation"', renamed, 1))
    return run_dir


def test_the_ledger_adds_up(run):
    report = stint_json("report", run)
    assert report["productive"] + sum(report["badput"].values()) == pytest.approx(
        report["allocated"]
    )
    for cause in ("startup", "detection", "restore", "section.validation", f"section.{HOSTILE}"):
        assert report["badput"][cause] > 0
    assert 0 < report["goodput_with_spares"] < report["goodput"] < 1
    assert min(report["mean_step"].values()) > 0
    assert report["values"].keys() >= {"loss", "mfu", "validation.loss", f"{HOSTILE}.norm"}


def test_a_clock_that_is_an_hour_off_changes_nothing(run, tmp_path):
    """The survivor's clock is ahead. It has the steps of the first generation to link to."""
    (tmp_path / "events").mkdir()
    for log in run.glob("events/*"):
        events = [json.loads(line) for line in log.read_text().splitlines()]
        for each in events:
            if each["generation"] > 1 or each["event"] == "fault":
                each.update({key: each[key] + 3600 for key in ("time", "started") if key in each})
        (tmp_path / "events" / log.name).write_text("".join(json.dumps(e) + "\n" for e in events))
    exact, skewed = stint_json("report", run), stint_json("report", tmp_path)
    assert skewed["badput"] == pytest.approx(exact["badput"], abs=0.5)


@pytest.mark.parametrize(
    ("bound", "status", "words"),
    [
        ("goodput>=0.001", 0, ""),
        ("faults<=1", 0, ""),
        ("faults<1", 1, "faults<1 is not met: it is 1"),
        ("badput.detection<=0", 1, "is not met"),
        ("goodput", 2, "did the shell get it?"),
        ("goodput>=nan", 2, "does not read"),
        ("godput>=0.9", 2, "no figure"),
    ],
)
def test_requirements(run, bound, status, words):
    done = stint("report", "--require", bound, run)
    assert (done.returncode, words in done.stderr) == (status, True)


@pytest.mark.parametrize("command", [["report"], ["report", "--prometheus"], ["status"]])
def test_a_hostile_name_cannot_steer_a_terminal(run, command):
    output = stint(*command, run).stdout
    assert "onerror" in output
    assert "\x1b" not in output


def test_every_output_tells_of_the_incident_and_its_texts_stay_text(run, tmp_path):
    report = stint_json("report", run, "--html", tmp_path / "page")
    [fault] = [each for each in report["incidents"] if each["kind"] == "fault"]
    assert fault["hosts"] == [HOSTILE]
    assert "was killed by SIGKILL" in fault["evidence"][-2]
    assert "on 2 of 2 ranks" in fault["actions"][-1]
    assert 0 < fault["lost"] < sum(report["badput"].values())
    assert stint_json("status", run)["incidents"] == report["incidents"][-5:]
    page = (tmp_path / "page").read_text()
    for shown in (stint("status", run).stdout, stint("report", run).stdout, page):
        cost = f"{fault['lost']:.2f} rank-seconds"
        assert all(part in shown for part in (fault["what"], *fault["actions"], cost, "kernel log"))
    assert not re.search("<img|\x1b", page)


def test_the_trace_has_slices_that_do_not_overlap(run, tmp_path):
    report = stint_json("report", run, "--trace", tmp_path / "trace.json")
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ledger = [each for each in entries if each["ph"] == "X" and each["tid"] == 1]
    assert [each["ts"] + each["dur"] for each in ledger[:-1]] == [each["ts"] for each in ledger[1:]]
    assert sum(each["dur"] for each in ledger) / 1e6 == pytest.approx(report["wall_s"], abs=1e-3)
    assert {each["name"] for each in entries if each["ph"] == "C"} == report["values"].keys()
    assert any(HOSTILE in each["args"]["what"] for each in entries if each["name"] == "fault")


@needs("chromium")
def test_the_page_in_chromium(run, tmp_path):
    report = stint_json("report", run, "--html", tmp_path / "page.html")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--dump-dom"]
    page = isolated("chromium", *flags, f"file://{tmp_path}/page.html", cwd=tmp_path)
    assert f"<b>{report['goodput']:.1%}</b>goodput" in page
    assert not re.search("<img|<script", page)
    assert "<h3>&lt;img src=x" in page
    assert '<td class="label">host</td><td>&lt;img src=x' in page
    pictures = [ElementTree.fromstring(each) for each in re.findall("<svg.*?</svg>", page, re.S)]
    assert len(pictures) == 1 + len(report["values"])
    assert len(pictures[0].findall("g/circle")) == 1


@needs(VIEWERS / "wandb")
def test_weights_and_biases_offline(run, tmp_path):
    script = ROOT / "examples/exports/to_wandb.py"
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    isolated(VIEWERS / "python", script, run, cwd=tmp_path, **offline)
    stored = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(name in stored for name in (b"validation.loss", b"onerror", b"goodput_with_spares"))


@needs(VIEWERS / "marimo")
def test_the_notebook_runs_headless(run, tmp_path):
    notebook = shutil.copy(ROOT / "examples/exports/notebook.py", tmp_path)
    export = [VIEWERS / "marimo", "export", "html", notebook, "--no-include-code"]
    page = isolated(*export, "--", "--run-dir", run, cwd=tmp_path)
    assert f"Goodput {stint_json('report', run)['goodput']:.1%}" in page
    assert page.count("image/png") >= 6
    assert "<img src=x" not in page


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.skipif(not PROMETHEUS.exists(), reason="there is no Prometheus; tests/run fetches it")
def test_prometheus_scrapes_a_live_job_and_a_hostile_one(run, tmp_path):
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(Job(tmp_path / "live", "-n 2", paced(10**6)))
        first = job.wait_for_training(2)
        targets = []
        for run_dir in (job.run_dir, run):
            server = stack.enter_context(
                running(BIN / "stint", "serve", run_dir, "--listen=127.0.0.1:0")
            )
            targets.append(server.stdout.readline().split("/")[2])
        scrape = {
            "job_name": "stint",
            "scrape_interval": "1s",
            "static_configs": [{"targets": targets}],
        }
        (tmp_path / "config").write_text(json.dumps({"scrape_configs": [scrape]}))
        address = endpoint_of(stack.enter_context(reserve_port()))
        flags = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]
        stack.enter_context(running(PROMETHEUS, *flags, f"--web.listen-address={address}"))

        def query(text):
            url = f"http://{address}/api/v1/query?query={urllib.parse.quote(text)}"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with contextlib.suppress(OSError), direct.open(url) as reply:
                return json.load(reply)["data"]["result"]

        live = f'{{instance="{targets[0]}"}}'
        wait_until(lambda: query(f"stint_faults{live} == 0"))
        kill(pids(first)[1])
        wait_until(lambda: query(f"stint_faults{live} == 1"))
        [own] = wait_until(lambda: query('stint_value{name=~".*norm"}'))
        assert (own["metric"]["name"], own["value"][1]) == (
            HOSTILE.replace("\x1b", r"\x1b") + ".norm",
            "1.5",
        )


def test_the_checkpoint_interval_tunes_itself(tmp_path):
    env = {"STINT_EXPECTED_MTBF": 5}
    with Job(tmp_path, "-n 2 --tune-checkpoints", paced(10**6), env) as job:
        job.wait_for(lambda: len(job.events("interval")) >= 3)
    chosen = job.events("interval")[:2]
    saves = [each["step"] for each in job.events("checkpoint") if each["status"] == "staged"]
    assert saves[:3] == [
        10,
        *(
            max(save + each["steps"], each["step"] + 1)
            for save, each in zip(saves, chosen, strict=False)
        ),
    ]


def test_a_job_that_stands_still_loses_goodput(tmp_path):
    with Job(tmp_path, "-n 2 --min 2 --no-respawn", paced(10**6)) as job:
        kill(pids(job.wait_for_training(2, step=20))[1])
        job.wait_for(lambda: stint_json("report", tmp_path)["badput"]["missing_ranks"] > 8)
        status = stint_json("status", tmp_path)
        assert (status["state"], len(status["members"])) == ("regrouping", 1)
    assert stint_json("report", tmp_path, "--until-now")["badput"]["missing_ranks"] > 8


def test_a_rollback_takes_the_abandoned_steps_out_of_every_output(tmp_path):
    with Job(tmp_path, "-n 1 --keep-checkpoints 9", paced(100, "--checkpoint-every 20")) as job:
        assert job.wait() == 0
    stint_json("rollback", tmp_path, "--to", 20)
    status = stint_json("status", tmp_path)
    assert (status["step"], status["checkpoint_step"]) == (20, 20)
    assert len(stint_json("report", tmp_path, "--series")["series"]["step_s"]) == 20


def test_a_copy_of_a_log_changes_nothing(run, tmp_path):
    shutil.copytree(run / "events", tmp_path / "events")
    for log in list(tmp_path.glob("events/*")):
        shutil.copy(log, log.with_suffix(".copy.jsonl"))
    assert stint_json("report", tmp_path)["badput"] == stint_json("report", run)["badput"]


def test_the_table_has_the_samples_of_the_json(run, tmp_path):
    series = stint_json("report", run, "--series", "--csv", tmp_path / "table")["series"]
    with (tmp_path / "table").open(newline="") as table:
        heading, *rows = csv.reader(table)
    assert heading == ["series", "step", "time", "value"]
    assert f"{HOSTILE}.norm" in series
    assert [[name, *map(float, numbers)] for name, *numbers in rows] == [
        [name, *sample] for name, samples in series.items() for sample in samples
    ]


def test_series_that_are_kept_on_disk_follow_the_run_back(tmp_path):
    """Launches and faults go back by up to 320 steps, which is more than stays in memory."""
    SyntheticLog(tmp_path, ranks=2).write(steps=3540, generations=12)
    report = stint_json("report", tmp_path, "--series")
    assert report["repeated_steps"] > 600
    lines = (line for log in sorted(tmp_path.glob("events/*")) for line in log.open())
    losses = {e["step"]: e["loss"] for e in map(json.loads, lines) if e["event"] == "step"}
    assert [(step, loss) for step, _, loss in report["series"]["loss"]] == sorted(losses.items())

    nowhere = os.environ | {"TMPDIR": str(tmp_path / "absent")}
    command = [BIN / "stint", "report", tmp_path, "--json"]
    subprocess.run(command, env=nowhere, capture_output=True, check=True)
    done = subprocess.run([*command, "--series"], env=nowhere, capture_output=True, check=False)
    assert (done.returncode, b"set TMPDIR" in done.stderr) == (2, True)


def test_a_job_keeps_the_summary_that_status_reads(tmp_path):
    summary = tmp_path / "events-summary"
    with Job(tmp_path, "-n 2", "paced_job --steps 1000000 --step-ms 0 --state-mib 0.01") as job:
        first = job.wait_for_training(2)
        kill(first["coordinator_pid"])
        job.wait_for_training(2, after=first["generation"])
        summary.unlink(missing_ok=True)
        job.wait_for(summary.exists)
        stint_json("ctl", tmp_path, "stop")
        assert job.wait() == 0
    quick = stint_json("status", tmp_path)
    assert (quick["faults"], quick["step"]) == (1, job.events("step")[-1]["step"])
    summary.rename(tmp_path / "aside")
    assert stint_json("status", tmp_path) == quick

    # With the summary, nothing reads the start of the log.
    (tmp_path / "aside").rename(summary)
    for log in tmp_path.glob("events/00000001-*"):
        log.write_text(log.read_text().replace('"event":"step"', '"event":"gone"'))
    assert stint_json("status", tmp_path) == quick
    assert stint_json("report", tmp_path)["goodput"] != quick["goodput"]


@pytest.mark.parametrize("command", [["topo"], ["place", "--gpus-per-host=1", "--mesh=data=*"]])
def test_a_hostile_name_in_a_topology(tmp_path, command):
    labels = {"ds.coreweave.com/nvlink.domain": HOSTILE + "\nforged"}
    node = {"kind": "Node", "metadata": {"name": HOSTILE + "\nforged", "labels": labels}}
    (tmp_path / "nodes").write_text(json.dumps({"kind": "NodeList", "items": [node]}))
    output = stint(*command, tmp_path / "nodes").stdout
    assert "onerror" in output
    assert not re.search("\x1b|\nforged", output)

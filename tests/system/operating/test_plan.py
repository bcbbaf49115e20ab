"""The command stint plan."""

import json

import pytest

from public_data import FAULT_TRACE, needs_fault_trace
from support import Job, kill, paced, pids, stint, stint_json

DAY = 86_400
FREE = ["--detection=0", "--regrouping=0", "--restore=0", "--repeated=0", "--rejoin=0", "--save=0"]


def trace(folder, *outages):
    """Each outage is a node, and its start and end in days."""
    events = [
        {"node_id": node, "event_time": time, "event_type": kind}
        for node, *times in outages
        for kind, time in zip(("fault_start", "fault_end"), times, strict=False)
    ]
    (folder / "trace.json").write_text(json.dumps(events))
    return ["--faults", folder / "trace.json"]


def plan(*flags):
    return stint_json("plan", *FREE, *flags)


def test_a_missing_host_costs_its_replica_unless_there_is_a_spare(tmp_path):
    flags = [
        *trace(tmp_path, ("a", 1, 3), ("a", 2, 2.5)),
        "--trace-hosts=4",
        "--trace-days=10",
        "--gpus=32",
    ]
    assert plan(*flags, "--spares=0")["goodput"] == pytest.approx(1 - 0.2 / 4)
    assert plan(*flags, "--spares=0", "--hosts-per-replica=2")["goodput"] == pytest.approx(0.9)
    chosen = plan(*flags)
    assert (chosen["spares"], chosen["faults"], chosen["simulated"]) == (1, 1, True)
    assert (chosen["goodput"], chosen["goodput_with_spares"]) == pytest.approx((1, 0.8))


def test_a_larger_job_has_as_many_more_faults(tmp_path):
    flags = [*trace(tmp_path, ("a", 1, 2), ("b", 5)), "--trace-hosts=2", "--trace-days=10"]
    assert plan(*flags, "--gpus=1600")["faults"] == 200


def test_a_rate_gives_youngs_interval_and_its_loss():
    flags = ["--gpus=8000", "--mtbf-days=100", "--repair-hours=0", "--no-snapshots", "--days=2000"]
    found = stint_json("plan", *flags, *FREE[:-1], "--save=5", "--write=0", "--load=0")
    interval = (2 * 5 * DAY / 10) ** 0.5
    assert found["checkpoint_interval_s"] == pytest.approx(interval, rel=0.02)
    assert 1 - found["goodput"] == pytest.approx(2 * 5 / interval, rel=0.05)


def test_shrinking_and_growing_each_cost_a_warm_up(tmp_path):
    flags = [*trace(tmp_path, ("a", 1, 1)), "--trace-days=10", "--gpus=8", "--spares=0"]
    found = plan(*flags, f"--warm-up={DAY / 10}")
    assert found["goodput"] == pytest.approx(0.98)
    assert found["badput"]["warm_up"] == found["badput"]["rejoining"] == pytest.approx(0.01)


def test_the_warm_up_is_what_first_steps_take_beyond_their_generations_others(tmp_path):
    """Generation 1 is start-up, 3 makes no step, 4 is slow throughout, and 5 makes one step."""
    lines, now, step = [], 1000, 0
    for generation, lengths in enumerate([(9, 1, 1), (3, 1, 1), (), (8, 4, 4), (7,)], 1):
        now += 1
        members = [{"rank": 0, "pid": 1, "host": "a"}]
        common = {"generation": generation, "time": now, "wanted": 1}
        lines.append(common | {"event": "generation", "members": members})
        lines.append(common | {"event": "restore", "step": step, "ranks": 1, "source": "peers"})
        for length in lengths:
            now, step = now + length, step + 1
            lines.append({"event": "step", "generation": generation, "time": now, "step": step})
    (tmp_path / "events").mkdir()
    (tmp_path / "events/a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    said = stint_json("plan", "--gpus=64", "--mtbf-days=9", "--from-run", tmp_path)["assumptions"]
    assert any(line.startswith("3 s") and "--warm-up: measured" in line for line in said)


def test_slow_steps_come_from_a_flag_or_a_run_and_the_losses_are_in_order(tmp_path):
    flags = ["--gpus=8", "--mtbf-days=1e6", "--days=1", *FREE]
    assert plan(*flags[:3], "--slow-steps=0.05")["goodput"] == pytest.approx(0.95)
    assert "time went to\n  slow steps " in stint("plan", *flags, "--slow-steps=0.05").stdout
    assert stint("plan", *flags, "--slow-steps=5").returncode == 2

    members = [{"rank": 0, "pid": 1, "host": "a"}]
    lines = [{"event": "generation", "members": members}, {"event": "restore", "ranks": 1}]
    lines += [{"event": "step", "step": n, "time": n + max(0, n - 100)} for n in range(1, 151)]
    (tmp_path / "events").mkdir()
    text = "".join(json.dumps({"generation": 1, "time": 0} | each) + "\n" for each in lines)
    (tmp_path / "events/a.jsonl").write_text(text)
    found = plan(*flags[:3], "--from-run", tmp_path)
    assert found["badput"]["slow_steps"] == pytest.approx(50 / 200)


def test_it_says_that_it_is_simulated_and_what_it_assumes():
    output = stint("plan", "--gpus=131072", "--mtbf-days=238", "--detection=3").stdout
    assert output.startswith("Simulated, not measured")
    assert "(--detection: given)" in output
    assert "(--restore: a guess)" in output


def test_costs_come_from_a_run(tmp_path):
    with Job(tmp_path, "-n 2", paced(10**6)) as job:
        first = job.wait_for_training(2)
        kill(pids(first)[1])
        job.wait_for_training(2, after=first["generation"])
    restore = stint_json("report", tmp_path)["recoveries"][0]["restore_s"]
    said = stint_json("plan", "--gpus=64", "--mtbf-days=9", "--from-run", tmp_path)["assumptions"]
    assert any(
        line.startswith(f"{restore:.3g} s") and "--restore: measured" in line for line in said
    )


@needs_fault_trace
def test_the_published_trace_of_400_servers():
    found = plan("--faults", FAULT_TRACE, "--trace-hosts=400", "--gpus=3200")
    assert found["faults"] == 584 - 2  # Two begin on a node that is down.
    assert 10 < found["spares"] <= 35


@pytest.mark.parametrize(
    ("text", "words"),
    [("{}", "no list of"), ("[]", "no fault_start"), ('[{"node_id": 1}]', "event_type")],
)
def test_a_bad_trace_is_refused(tmp_path, text, words):
    (tmp_path / "trace").write_text(text)
    done = stint("plan", "--gpus=8", "--faults", tmp_path / "trace")
    assert (done.returncode, words in done.stderr) == (2, True)

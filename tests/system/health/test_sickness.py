"""Jobs in which a host falls ill. sick_job fails unless it ends with the right weights."""

import pytest

from launchers import hosts, hosts_of
from support import Job, each_step_once, paced, run_to_end, stint, stint_json

XID = "NVRM: Xid (PCI:0000:3b:00): {}, pid=1, name=trainer\n"


def run_with(run_dir, illness, options="-n 4", **more):
    env = {"ILLNESS": illness, "SICK_HOST": "host2", "STINT_CHECKPOINT_EVERY": 10, **more}
    with hosts(run_dir, 4, options, "sick_job", env) as jobs:
        assert [job.wait() for job in jobs.values()] == [0] * 4
    return jobs["host0"]


def findings(job):
    return {(each["host"], each["check"], each["remedy"]) for each in job.events("finding")}


@pytest.mark.parametrize(("illness", "skipped"), [("nan_batch", [26]), ("nan_once", [])])
def test_no_host_is_blamed_for_a_bad_batch_or_a_single_slip(tmp_path, illness, skipped):
    job = run_with(tmp_path, illness)
    assert [each["step"] for each in job.events("step") if "status" in each] == skipped
    assert findings(job) == set()
    assert "not finite" in job.events("warning")[0]["cause"]


def test_a_rank_that_is_30_percent_slower_is_named_within_50_steps(tmp_path):
    more = {"STEP_MS": 100, "STEPS": 60, "SICK_FROM": 5, "STINT_STRAGGLER_FACTOR": 1.2}
    job = run_with(tmp_path, "slow", **more)
    assert findings(job) == {("host2", "straggler", "ignore")}
    assert job.events("finding")[0]["time"] < job.events("step")[54]["time"]
    assert stint_json("report", tmp_path)["mean_step"]["waiting_s"] > 0.01


def test_a_straggler_gives_way_to_a_spare(tmp_path):
    env = {"ILLNESS": "slow", "SICK_HOST": "host1", "STEP_MS": 60, "STEPS": 10**6}
    env |= {"SICK_FROM": 5, "STINT_STRAGGLER_FACTOR": 1.2}
    with hosts(tmp_path, 3, "-n 3", "sick_job", env) as jobs:
        job = jobs["host0"]
        job.wait_for(lambda: job.events("finding"))
        with Job(tmp_path, "--processes 1 -n 3", "sick_job", env | {"STINT_HOST": "spare"}):
            [quarantine] = job.wait_for(lambda: job.events("quarantine"))
            healed = job.wait_for_training(3, after=quarantine["generation"])
            last = stint_json("ctl", tmp_path, "stop")["step"]
            assert job.wait() == 0
    assert findings(job) == {("host1", "straggler", "ignore"), ("host1", "straggler", "evict")}
    assert hosts_of(healed) == ["host0", "host2", "spare"]
    assert each_step_once(tmp_path, last)


def test_ten_thousand_clean_steps_raise_no_alarm(tmp_path):
    env = {"STEPS": 10_000, "STEP_MS": 1, "STINT_COMPARE_EVERY": 5, "STINT_STRAGGLER_FACTOR": 1.2}
    job = run_to_end(tmp_path, "-n 4", "sick_job", env | {"STINT_BIND": 0})
    assert [each for each in findings(job) if each[1] not in ("disk", "host_memory")] == []
    assert len(job.events("generation")) == 1


def test_a_node_that_keeps_needing_restarts_is_evicted_and_no_step_is_lost(tmp_path):
    env = {"ILLNESS": "reports", "SICK_HOST": "host1", "STEPS": 10**6}
    with hosts(tmp_path, 2, "-n 2", "sick_job", env) as jobs:
        job = jobs["host0"]
        job.wait_for(lambda: len(job.events("departure")) == 3)
        last = stint_json("ctl", tmp_path, "stop")["step"]
        assert job.wait() == 0
    assert [each["remedy"] for each in job.events("finding")] == ["restart", "restart", "evict"]
    assert each_step_once(tmp_path, last)


def test_the_policy_can_be_replaced(tmp_path):
    job = run_with(tmp_path, "reports", LENIENT=1)
    assert findings(job) == {("host2", "own", "ignore")}
    assert len(job.events("generation")) == 1


def test_an_xid_evicts_its_host_for_good_but_only_up_to_the_cap(tmp_path):
    env = {
        "STINT_KERNEL_LOG": tmp_path / "{host}.log",
        "STINT_MONITOR_INTERVAL": 0.05,
        "STINT_MAX_QUARANTINED": 1,
        "STINT_ON_QUARANTINE": 'echo "$STINT_SICK_NODE" # Bearer token',
        "STINT_NODE": "tray-of-{host}",
    }
    for i in range(4):
        (tmp_path / f"host{i}.log").write_text(XID.format(79))  # From before the job.
    run_dir, program = tmp_path / "run", paced(10**6, "--sharded")

    def fail(host):
        with (tmp_path / f"{host}.log").open("a") as log:
            log.write(XID.format(79))

    with hosts(run_dir, 4, "-n 3", program, env) as jobs:
        job = jobs["host0"]
        first = job.wait_for_training(3, step=50)
        sick, other = hosts_of(first)[:2]
        job.wait_for(lambda: job.events("step")[-1].get("spares"))
        assert job.events("finding") == []
        fail(sick)
        assert sick not in hosts_of(job.wait_for_training(3, after=first["generation"]))
        fail(other)
        job.wait_for(lambda: len(job.events("quarantine")) == 2)
        last = stint_json("ctl", run_dir, "stop")["step"]
        assert [each.wait() for each in jobs.values()] == [0] * 4
    assert [each["status"] for each in job.events("quarantine")] == ["done", "capped"]
    assert [each["output"] for each in job.events("action")] == [f"tray-of-{sick}"]
    assert "Xid 79" in job.events("action")[0]["evidence"]
    assert "Bearer" not in str(job.events("action")) + jobs[sick].output
    assert other in hosts_of(job.events("generation")[-1])
    assert each_step_once(run_dir, last)

    with Job(run_dir, "-n 1", program, {"STINT_NODE": f"tray-of-{sick}"}) as again:
        again.wait_for(lambda: "is in quarantine" in again.output)
        assert stint("ctl", run_dir, "unquarantine", f"tray-of-{sick}").returncode == 0
        again.wait_for_training(1, step=last + 1)


def test_a_host_that_fails_its_checks_is_refused_with_the_evidence(tmp_path):
    with Job(tmp_path, "-n 1 --expect memory_gbyte=1e9", paced(10)) as job:
        assert job.wait() == 2
    assert "but memory_gbyte=1e+09 is expected" in job.output
    [refusal] = job.events("admission")
    assert (refusal["status"], refusal["check.cpu_gemm"][:4]) == ("refused", "pass")
    assert job.events("generation") == []

"""The health checks that use a GPU."""

import json
import os
import subprocess

import pytest

from launchers import hosts
from stint_job import BIN, BUILD, ROOT, SHARING_A_GPU
from support import BACKEND, TINY_GPT, Job, each_step_once, paced, run_to_end, stint_json

needs_doubles = pytest.mark.skipif(
    BACKEND != "doubles", reason="not here: only a double errs on request"
)


def test_a_sound_gpu_is_admitted_and_agrees_with_its_replicas(tmp_path):
    program = f"{TINY_GPT} --steps 12 --sample 0 --cross-check-every 3"
    job = run_to_end(tmp_path, "-n 3", program, {"STINT_COMPARE_EVERY": 2})
    for each in job.events("admission"):
        assert each["check.gpu_gemm"].startswith(("pass", "warn"))
        assert each["check.gpu_bandwidth"].startswith("pass")
    assert (len(job.events("admission")), len(job.events("generation"))) == (3, 1)
    assert all(each["compute_s"] > 0 for each in job.events("step")[1:])


@needs_doubles
def test_a_gpu_that_multiplies_wrongly_is_refused(tmp_path):
    with Job(tmp_path, "-n 1", paced(5), {"DOUBLES_WRONG_GEMM": 0}) as job:
        assert job.wait() == 2
    assert job.events("admission")[0]["check.gpu_gemm"].startswith("fail")


@needs_doubles
def test_a_cross_check_finds_it_if_it_was_let_in(tmp_path):
    program = f"{TINY_GPT} --steps 100000 --sample 0 --cross-check-every 3"
    variables = {"DOUBLES_GPUS": 3, "DOUBLES_WRONG_GEMM": 1}
    with Job(tmp_path, "-n 3 --checks none", program, variables) as job:
        [quarantine] = job.wait_for(lambda: job.events("quarantine"))
    assert quarantine["evidence"].startswith("cross_check")


def check_on_doubles(*arguments, **variables):
    env = {"LD_PRELOAD": BUILD / "tests/doubles/libgpu_doubles.so", "DOUBLES_GPUS": 1} | variables
    done = subprocess.run(
        [BIN / "stint", "check", "--quick", "--json", *arguments],
        env=os.environ | {name: str(value) for name, value in env.items()},
        capture_output=True,
        check=False,
    )
    return {row["name"]: row for row in json.loads(done.stdout)}


@needs_doubles
def test_the_hosts_latency_is_no_part_of_a_gpus_rates():
    """By the host's clock no product of 256 cubed, and no copy of 4 MiB, could be so fast."""
    latency = 0.3
    results = check_on_doubles(DOUBLES_LAUNCH_US=int(latency * 1e6))
    tflops = float(results["gpu_gemm"]["detail"].split(" at ")[1].split()[0])
    gbyte = float(results["gpu_bandwidth"]["detail"].split(" takes ")[1].split()[0])
    assert tflops > 2 * 256**3 / latency / 1e12
    assert gbyte > (4 << 20) / latency / 1e9


@needs_doubles
@pytest.mark.parametrize(
    ("error", "status"), [(802, "fail"), (999, "fail"), (35, "skipped"), (100, "skipped")]
)
def test_a_driver_that_errs_fails_but_one_that_is_absent_does_not(error, status):
    results = check_on_doubles(DOUBLES_DRIVER_ERROR=error)
    assert (results["gpu_gemm"]["status"], results["gpu_bandwidth"]["status"]) == (status, status)


def test_pairs_on_nccl(tmp_path):
    checks = [
        subprocess.Popen(
            [*SHARING_A_GPU, BIN / f"check_pairs_{BACKEND}", tmp_path],
            env=os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    assert all(" pass: with " in each.communicate(timeout=300)[0] for each in checks)


def remapping(tag):
    return f"<remapped_rows><remapped_row_{tag}>Yes</remapped_row_{tag}></remapped_rows>"


def recovery(action):
    return f"<gpu_recovery_action>{action}</gpu_recovery_action>"


def slowdown(cause):
    tag = f"clocks_event_reason_{cause}"
    return f"<clocks_event_reasons><{tag}>Active</{tag}></clocks_event_reasons>"


ECC = "<ecc_errors><volatile><dram_uncorrectable>2</dram_uncorrectable></volatile></ecc_errors>"


@needs_doubles
@pytest.mark.parametrize(
    ("change", "check", "words", "remedy"),
    [
        (ECC, "ecc", "has had 2 uncorrectable ECC errors", "restart"),
        (remapping("pending"), "row_remap", "needs a reset", "evict"),
        (remapping("failure"), "row_remap", "has failed to remap", "evict"),
        (slowdown("hw_thermal_slowdown"), "throttling", "by heat", "ignore"),
        (slowdown("hw_power_brake_slowdown"), "throttling", "by its hardware", "ignore"),
        ("<xid>119</xid>", "xid", "Xid 119", "evict"),
        ("<xid>31</xid>", "xid", "Xid 31", "restart"),
        (recovery("Reset"), "gpu_recovery", "needs a reset", "evict"),
        (recovery("Reboot"), "gpu_recovery", "needs a reboot", "evict"),
        ("<xid>154</xid>", "xid", "Xid 154", "ignore"),
        ("<lost/>", "gpu_lost", "does not answer", "evict"),
    ],
)
def test_a_gpu_that_falls_ill_in_the_double_of_nvml(tmp_path, change, check, words, remedy):
    healthy = (ROOT / "tests/topology/superchip.smi.xml").read_text()
    for host in ("host0", "host1"):
        (tmp_path / host).write_text(healthy)
    env = {
        "LD_LIBRARY_PATH": BUILD / "nvml/current",
        "NVML_DOUBLE_FILE": tmp_path / "{host}",
        "HWLOC_XMLFILE": ROOT / "tests/topology/superchip.hwloc.xml",
        "STINT_BIND": 0,
        "STINT_KERNEL_LOG": tmp_path / "unreadable",
        "STINT_MONITOR_INTERVAL": 0.05,
    }
    with hosts(tmp_path / "run", 2, "-n 2", paced(10**6), env) as jobs:
        job = jobs["host0"]
        first = job.wait_for_training(2, step=30)
        (tmp_path / "new").write_text(healthy.replace("<uuid>", change + "<uuid>", 1))
        (tmp_path / "new").replace(tmp_path / "host1")
        found = job.wait_for(lambda: job.events("finding"))[0]
        assert (found["host"], found["check"], found["remedy"]) == ("host1", check, remedy)
        assert words in found["evidence"]
        if remedy != "ignore":
            job.wait_for_training(2 if remedy == "restart" else 1, after=first["generation"])
        last = stint_json("ctl", job.run_dir, "stop")["step"]
        assert job.wait() == 0
    assert len(job.events("finding")) == 1
    assert len(job.events("quarantine")) == (remedy == "evict")
    assert each_step_once(job.run_dir, last)

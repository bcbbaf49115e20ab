"""The command stint check, and the checks that go on during a job."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

import stint_job
from hosts import Cluster, can_make_hosts
from public_data import HEALTH, needs_health
from stint_job import BIN, BUILD, ROOT
from support import Job, paced, stint


def by_name(output):
    return {row["name"]: (row["status"], row["detail"]) for row in json.loads(output)}


def check(*arguments, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    command = [BIN / "stint", "check", "--json", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    results = by_name(done.stdout)
    assert done.returncode == any(status == "fail" for status, _ in results.values())
    return results


def write_port(sysfs, device, **files):
    usual = {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
    for name, text in (usual | {"pkeys/0": "0xffff", "counters/link_downed": 0} | files).items():
        path = sysfs / device / "ports/1" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(f"{text}\n")
        path.with_suffix(".new").replace(path)


def test_what_cannot_run_is_skipped(tmp_path):
    none = tmp_path / "none"
    results = check("--storage", tmp_path, "--infiniband-sysfs", none, "--kernel-log", none)
    statuses = {name: status for name, (status, _) in results.items()}
    assert {statuses[name] for name in ("cpu_gemm", "host_memory", "storage")} == {"pass"}
    assert {statuses[name] for name in ("rdma_ports", "kernel_log", "pairs")} == {"skipped"}
    assert list(tmp_path.iterdir()) == []
    assert check("--quick", "--expect", "gpus=99")["gpu_state"][0] == "fail"
    assert check("--quick", "--expect", "gpu_tflops=1e9")["gpu_gemm"][0] == "fail"
    assert "one can expect gpus" in stint("check", "--expect", "gpu=4").stderr


def test_ports_are_held_to_what_is_expected(tmp_path):
    write_port(tmp_path, "ibp0")
    write_port(tmp_path, "ibp1", rate="100 Gb/sec (1X NDR)")
    write_port(tmp_path, "ibp2", state="1: DOWN")
    flags = ["--quick", "--infiniband-sysfs", tmp_path]
    assert check(*flags)["rdma_ports"][0] == "warn"
    results = check(*flags, "--expect", "ports=2,port_gbit=400,pkey=0x12")
    assert "1 of 3 ports are active at 400 Gb/s or more, but ports=2" in results["rdma_ports"][1]
    assert results["partition_keys"][1].startswith("ibp0 has 0xffff, but not 0x8012")


@pytest.mark.parametrize("layer", ["InfiniBand", "Ethernet"])
def test_the_front_ends_ports_do_not_stand_in_for_the_compute_fabrics(tmp_path, layer):
    def status_with(state):
        for index in range(4):
            write_port(tmp_path, f"rail{index}", link_layer=layer, state=state)
            write_port(tmp_path, f"front{index}", link_layer="Ethernet", rate="200 Gb/sec (2X NDR)")
            (tmp_path / f"rail{index}/hca_type").write_text("MT4129\n")
            (tmp_path / f"front{index}/hca_type").write_text("MT41692\n")
        flags = ["--quick", "--infiniband-sysfs", tmp_path, "--expect"]
        return [check(*flags, f"{name}=4")["rdma_ports"][0] for name in ("ports", "roce_ports")]

    assert "fail" not in status_with("4: ACTIVE")
    assert status_with("1: DOWN") == ["fail", "warn" if layer == "InfiniBand" else "fail"]


@pytest.mark.parametrize(
    ("state", "expected", "is_blamed"),
    [
        ("1: DOWN", "ports=1", True),
        ("2: INIT", "ports=1", False),
        ("4: ACTIVE", "pkey=0x12", False),
        ("4: ACTIVE", "storage_mbyte=1e9", False),
    ],
)
def test_no_node_is_blamed_for_a_shared_service(tmp_path, state, expected, is_blamed):
    write_port(tmp_path / "sysfs", "ibp0", state=state)
    places = ["--infiniband-sysfs", tmp_path / "sysfs", "--kernel-log", os.devnull]
    check(*places, "--storage", tmp_path, "--expect", expected, "--run-dir", tmp_path / "run")
    events = {each["event"]: each["status"] for each in stint_job.read_events(tmp_path / "run")}
    assert (events["admission"], "quarantine" in events) == ("refused", is_blamed)


@pytest.mark.parametrize(
    ("change", "name", "words"),
    [
        ("<remapped_rows><remapped_row_pending>Yes</remapped_row_pending></remapped_rows>",
         "gpu_state", "needs a reset to remap"),
        ("<lost/>", "gpu_state", "lost"),
        ("<gpu_recovery_action>Drain and Reset</gpu_recovery_action>",
         "gpu_state", "needs a reset"),
        ("<fabric><state>In Progress</state></fabric>", "nvlink", "has not joined its fabric"),
        ("<nvlinks>11110</nvlinks>", "nvlink", "4 links up, but nvlinks=18"),
    ],
)  # fmt: skip
def test_a_sick_gpu_in_the_double_of_nvml(tmp_path, change, name, words):
    healthy = (ROOT / "tests/topology/superchip.smi.xml").read_text()
    query = tmp_path / "smi.xml"
    query.write_text(healthy.replace("<product_name>", change + "<product_name>", 1))
    driver = {"LD_LIBRARY_PATH": BUILD / "nvml/current", "NVML_DOUBLE_FILE": query}
    status, detail = check("--quick", "--expect", "nvlinks=18", **driver)[name]
    assert status == "fail"
    assert words in detail


def driver_with(tmp_path, old, new):
    healthy = (ROOT / "tests/topology/superchip.smi.xml").read_text()
    (tmp_path / "new").write_text(healthy.replace(old, new))
    query = (tmp_path / "new").replace(tmp_path / "smi.xml")
    return {"LD_LIBRARY_PATH": BUILD / "nvml/current", "NVML_DOUBLE_FILE": query}


def test_a_fabric_at_limited_capacity_only_warns(tmp_path):
    status, detail = check("--quick", **driver_with(tmp_path, "Healthy", "Limited Capacity"))[
        "nvlink"
    ]
    assert (status, "limited capacity" in detail) == ("warn", True)


def test_a_driver_that_has_no_recovery_action_is_not_misread(tmp_path):
    assert check("--quick", **driver_with(tmp_path, "580.10", "560.10"))["gpu_state"][0] == "pass"


def test_an_init_container_waits_for_a_fabric_that_is_probed(tmp_path):
    driver = driver_with(tmp_path, "Completed", "In Progress")
    env = os.environ | {name: str(value) for name, value in driver.items()}
    command = [BIN / "stint", "check", "--quick", "--run-dir", tmp_path / "run"]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as container:
        while container.poll() is None and not stint_job.read_events(tmp_path / "run"):
            time.sleep(0.01)
        driver_with(tmp_path, "", "")
        assert container.wait(120) == 0
    events = stint_job.read_events(tmp_path / "run")
    assert [each.get("status", each["event"]) for each in events] == ["waiting", "admitted"]


def test_the_verdict_of_a_double_of_dcgmi(tmp_path):
    (tmp_path / "dcgmi").write_text("#!/bin/sh\necho '| Page Retirement | Fail - GPU: 1 |'\n")
    (tmp_path / "dcgmi").chmod(0o755)
    assert check(PATH=tmp_path)["dcgm"] == ("fail", "Page Retirement: Fail - GPU: 1")


def test_an_init_container_tells_the_run(tmp_path):
    flags = ["--quick", "--expect", "gpus=99", "--run-dir", tmp_path]
    check(*flags, "--on-quarantine", f"touch {tmp_path}/acted", STINT_NODE="tray")
    assert (tmp_path / "acted").exists()
    with Job(tmp_path, "-n 1", paced(10), {"STINT_NODE": "tray"}) as job:
        job.wait_for(lambda: "tray is in quarantine" in job.output)


def test_a_port_that_flaps_and_then_stays_down_during_a_job(tmp_path):
    write_port(tmp_path, "ibp0")
    env = {"STINT_INFINIBAND_SYSFS": tmp_path, "STINT_MONITOR_INTERVAL": 0.05}
    with Job(tmp_path / "run", "-n 1", paced(10**6), env) as job:
        job.wait_for_training(1, step=50)
        write_port(tmp_path, "ibp0", **{"counters/link_downed": 1})
        job.wait_for(lambda: job.events("finding"))
        write_port(tmp_path, "ibp0", state="1: DOWN")
        job.wait_for(lambda: job.events("quarantine"))
    assert [(each["evidence"], each["remedy"]) for each in job.events("finding")] == [
        ("link_downed of ibp0 rose from 0 to 1", "ignore"),
        ("ibp0 is DOWN", "evict"),
    ]


@pytest.mark.skipif(not can_make_hosts(), reason="it needs root")
def test_a_disk_that_fills_during_a_job_is_reported(tmp_path):
    mount = f'mount -t tmpfs -o size=64m none {tmp_path}/disk && exec "$@"'
    (tmp_path / "disk").mkdir()
    env = {"STINT_CHECKPOINT_DIR": tmp_path / "disk", "STINT_MONITOR_INTERVAL": 0.05}
    wrapper = ["unshare", "--mount", "sh", "-c", mount, "-"]
    with stint_job.Job(tmp_path / "run", "-n 1", paced(10**6), env, wrapper) as job:
        job.wait_for_training(1, step=20)
        assert job.events("finding") == []
        Path(f"/proc/{job.launcher.pid}/root{tmp_path}/disk/filler").write_bytes(bytes(63 << 20))
        [found] = job.wait_for(lambda: job.events("finding"))
    assert (found["check"], found["remedy"]) == ("disk", "ignore")
    assert found["evidence"] == f"{tmp_path}/disk has 1 of 64 MiB left"


@needs_health
@pytest.mark.parametrize(
    ("name", "gpu", "counts", "status"),
    [
        ("xid119-ctime", "9b", {119: 5}, "fail"),
        ("xid13-43-oom", "38", {13: 16, 43: 1}, "warn"),
        ("xid48-63-94", "19", {48: 1, 63: 1, 94: 9}, "fail"),
        ("xid-burst", "38", {13: 629, 43: 7}, "warn"),
    ],
)
def test_real_kernel_logs(name, gpu, counts, status):
    found, detail = check("--kernel-log", HEALTH / f"xid/{name}.log")["kernel_log"]
    assert (found, detail.count("Xid ")) == (status, len(counts))
    for code, count in counts.items():
        assert f"Xid {code} x{count} on 0000:{gpu}:00" in detail


@needs_health
def test_real_infiniband_counters():
    results = check("--quick", "--infiniband-sysfs", HEALTH / "ib-sysfs/h100")
    assert results["rdma_counters"] == ("warn", "link_downed is 255 on mlx5_1")
    assert results["rdma_ports"][0] == "pass"
    assert "Ethernet at 200 Gb/s: mlx5_bond_0" in results["rdma_ports"][1]
    assert "8 of 8 ports are active in the compute fabric" in results["rdma_ports"][1]


class IdleHosts(Cluster):
    def launch(self, name):
        pass


@pytest.mark.skipif(not can_make_hosts(), reason="it needs root, and nftables")
def test_pairs_isolate_a_host_that_is_cut_off(tmp_path):
    with IdleHosts(4, tmp_path, "", "") as cluster:
        cluster.partition(["host3"])
        command = [BIN / "stint", "check", "--quick", "--json", "--timeout=4", "--pairs", tmp_path]
        checks = [
            subprocess.Popen(
                [*host.enter, *command, "--address", cluster.addresses[name]],
                env=os.environ | {"STINT_HOST": name, "WORLD_SIZE": "4", "RANK": str(rank)},
                stdout=subprocess.PIPE,
            )
            for rank, (name, host) in enumerate(cluster.hosts.items())
        ]
        results = [by_name(each.communicate(timeout=120)[0])["pairs"] for each in checks]
    assert [status == "fail" for status, _ in results] == [False, False, True, False], results
    assert [each.returncode for each in checks] == [0, 0, 1, 0]

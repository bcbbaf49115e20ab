"""Jobs over the doubles whose NCCL, or whose hosts' settings for it, rule something out."""

import subprocess
from pathlib import Path

import pytest

from stint_job import BIN, BUILD, ROOT
from support import Job, kill, paced, pids, run_to_end, stint_json

ENDLESS = {"STEPS": 10**8}


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"DOUBLES_NCCL_VERSION": 22807}, "NCCL 2.28.7 can crash"),
        ({"NCCL_CTA_POLICY": "efficiency|zero"}, "copy-engine collectives"),
        ({"DOUBLES_NCCL_VERSION": 22903, "NCCL_WIN_ENABLE": 1}, "symmetric kernels"),
    ],
)
def test_processes_restart_where_nccl_cannot_be_aborted(tmp_path, variables, reason):
    with Job(tmp_path, "-n 3", paced(10**8), variables) as job:
        first = job.wait_for_training(3, step=5)
        kill(pids(first)[1])
        second = job.wait_for_training(3, step=10, after=first["generation"])
        stint_json("ctl", tmp_path, "stop")
        assert job.wait() == 0
    assert set(pids(first)).isdisjoint(pids(second))
    assert job.events("restore")[-1]["source"] == "snapshot"
    assert reason in job.events("warning")[0]["cause"]


def test_a_hang_on_an_nccl_that_crashes_at_an_abort_restarts_the_processes(tmp_path):
    variables = {"DOUBLES_NCCL_VERSION": 22807, "DOUBLES_FAULT": "hang@20"}
    job = run_to_end(tmp_path, "-n 3 --hang-timeout 2", paced(40), variables)
    assert job.events("restore")[-1]["source"] == "snapshot"
    assert all(each["cause"].startswith("restarting") for each in job.events("fatal"))


def test_such_an_nccl_is_refused_if_no_snapshot_would_outlive_the_process(tmp_path):
    variables = {"DOUBLES_NCCL_VERSION": "22807", "STINT_RUN_DIR": tmp_path, "STEPS": "1"}
    alone = subprocess.run(
        [BIN / "scripted_job_doubles"], env=variables, capture_output=True, text=True, check=False
    )
    assert alone.returncode == 2
    assert "NCCL 2.28.7 can crash" in alone.stderr
    assert "start this program with `stint run`" in alone.stderr


class WithNcclsDefaults(Job):
    """Its processes do not turn NVLink off, as those that share a GPU otherwise do."""

    def command_for(self, program):
        return [word for word in super().command_for(program) if not word.endswith("_ENABLE=0")]


@pytest.mark.parametrize("name", ["NCCL_MNNVL_ENABLE", "NCCL_NVLS_ENABLE"])
def test_a_host_with_other_nvlink_settings_in_its_file_is_refused(tmp_path, name):
    (tmp_path / "nccl.conf").write_text(f"{name}=0\n")
    odd = ENDLESS | {"NCCL_CONF_FILE": tmp_path / "nccl.conf"}
    run = tmp_path / "run"
    with WithNcclsDefaults(run, "-n 2 --processes 2", "scripted_job", ENDLESS) as job:
        job.wait_for_training(2)
        with WithNcclsDefaults(run, "-n 2 --processes 1", "scripted_job", odd) as stranger:
            assert stranger.wait() == 2
    assert f"its {name} is unset, not 0" in stranger.output


@pytest.mark.skipif(
    Path("/dev/nvidia-caps-imex-channels").exists(), reason="not here: this host has IMEX"
)
@pytest.mark.parametrize(("hosts", "status"), [(1, 0), (2, 2)])
def test_a_host_without_an_imex_channel_is_refused_if_there_are_others(tmp_path, hosts, status):
    variables = {
        "LD_LIBRARY_PATH": BUILD / "nvml/current",
        "NVML_DOUBLE_FILE": ROOT / "tests/topology/superchip.smi.xml",
        "HWLOC_XMLFILE": ROOT / "tests/topology/superchip.hwloc.xml",
        "STINT_BIND": 0,
        "STEPS": 2,
    }
    options = f"-n {2 * hosts} --processes 2 --checks none"
    with WithNcclsDefaults(tmp_path, options, "scripted_job", variables) as job:
        assert job.wait() == status
    assert ("no IMEX channel" in job.output) == (hosts > 1)

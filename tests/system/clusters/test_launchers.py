"""Jobs that mpirun, torchrun or a pod start, and the MPI backend."""

import contextlib
import os
import pty
import subprocess

import pytest

from etcd_cluster import CACHE, wait_until
from hosts import can_make_hosts
from stint_job import BIN, ISOLATED, MPIRUN, read_events
from support import each_step_once, kill, paced, pids

TORCHRUN = CACHE / "stint/peers/bin/torchrun"
PACED = [f"{BIN}/paced_job", *paced(30).split()[1:]]

needs_root = pytest.mark.skipif(not can_make_hosts(), reason="it needs root")
needs_mpi = pytest.mark.skipif(not (BIN / "mpi_tests").exists(), reason="built without MPI")


@contextlib.contextmanager
def start(command, run_dir, **variables):
    env = os.environ | {"STINT_RUN_DIR": str(run_dir)} | {k: str(v) for k, v in variables.items()}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def succeeds(command, run_dir, **variables):
    with start(command, run_dir, **variables) as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def generations(run_dir):
    return [each for each in read_events(run_dir) if each["event"] == "generation"]


def check_one_job(run_dir, ranks):
    assert [len(each["members"]) for each in generations(run_dir)] == [ranks]
    assert each_step_once(run_dir, 30)


@needs_root
@needs_mpi
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_mpi_backend_conforms(tmp_path, ranks):
    output = succeeds([*ISOLATED, *MPIRUN, "-n", str(ranks), BIN / "mpi_tests"], tmp_path)
    assert output.count("4 passed") >= ranks


@needs_root
@needs_mpi
def test_a_job_on_mpi_resumes_from_its_checkpoint(tmp_path):
    command = [*ISOLATED, *MPIRUN, "-n", "3", BIN / "minimal_mpi"]
    with start(command, tmp_path, STINT_CHECKPOINT_EVERY=20) as mpirun:
        wait_until(lambda: list(tmp_path.glob("checkpoints/*/manifest.json")))
        kill(pids(generations(tmp_path)[0])[1])
        assert mpirun.wait(120) != 0
    assert "1 + ... + 1000 = 500500" in succeeds(command, tmp_path)
    assert "checkpoint" in {each.get("source") for each in read_events(tmp_path)}


@needs_root
@needs_mpi
def test_mpirun_starts_a_program_that_knows_nothing_of_mpi(tmp_path):
    succeeds([*ISOLATED, *MPIRUN, "-n", "3", *PACED], tmp_path)
    check_one_job(tmp_path, 3)


@needs_root
@pytest.mark.skipif(not TORCHRUN.exists(), reason="there is no PyTorch; .ci/run installs it")
def test_torchrun(tmp_path):
    flags = ["--nproc-per-node=3", "--master-addr=127.0.0.1", "--no-python"]
    succeeds([*ISOLATED, TORCHRUN, *flags, *PACED], tmp_path)
    check_one_job(tmp_path, 3)


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ([], {"STINT_RANKS": 2}),
        (["run", "--ranks=2", "--processes=1", "--"], {}),
        (["run", "--"], {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 1}),
    ],
)
def test_two_processes_with_the_variables_of_pods(tmp_path, launcher, variables):
    command = [BIN / "stint", *launcher, *PACED] if launcher else PACED
    pod = {"STINT_ADDRESS": "127.0.0.1", **variables}
    with start(command, tmp_path, JOB_COMPLETION_INDEX=0, STINT_HOST="pod-0", **pod) as first:
        succeeds(command, tmp_path, JOB_COMPLETION_INDEX=1, STINT_HOST="pod-1", **pod)
        assert first.wait(120) == 0
    check_one_job(tmp_path, 2)


def test_a_pytorchjob_counts_processes_in_its_world_size(tmp_path):
    command = [BIN / "stint", "run", "--", *PACED]
    job = {"STINT_ADDRESS": "127.0.0.1", "WORLD_SIZE": 4, "PET_NNODES": 2, "PET_NPROC_PER_NODE": 2}
    with start(command, tmp_path, RANK=0, PET_NODE_RANK=0, STINT_HOST="pod-0", **job) as first:
        succeeds(command, tmp_path, RANK=1, PET_NODE_RANK=1, STINT_HOST="pod-1", **job)
        assert first.wait(120) == 0
    check_one_job(tmp_path, 4)


def test_what_an_interactive_shell_has_inherited_from_srun_does_not_count(tmp_path):
    srun = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2)", "SLURM_PROCID": "0"}
    line = f"{BIN}/stint run -n 2 --run-dir {tmp_path} -- {' '.join(PACED)}; exit $?\n"
    terminal, its_device = pty.openpty()
    shell = ["setsid", "--ctty", "--wait", "bash", "--norc", "--noprofile"]
    with subprocess.Popen(shell, stdin=its_device, env=os.environ | srun) as typed:
        os.write(terminal, line.encode())
        assert typed.wait(120) == 0
    os.close(terminal)
    os.close(its_device)
    check_one_job(tmp_path, 2)
    in_a_script = subprocess.run(["bash", "-c", line], env=os.environ | srun, check=False)
    assert in_a_script.returncode == 2


@needs_root
@needs_mpi
@pytest.mark.skipif(os.cpu_count() < 2, reason="not here: it needs two CPUs")
@pytest.mark.parametrize("binding", ["hwthread", "none"])
def test_a_launcher_says_when_mpirun_has_bound_all_its_ranks(tmp_path, binding):
    launcher = ["sh", "-c", 'exec "$@" 2>&1', "-", BIN / "stint", "run", "-n", "2", "--", *PACED]
    output = succeeds([*ISOLATED, *MPIRUN, "-n", "1", "--bind-to", binding, *launcher], tmp_path)
    is_narrow = binding != "none" or 2 * len(os.sched_getaffinity(0)) <= os.cpu_count()
    assert ("mpirun has bound this launcher" in output) == is_narrow

"""The Python package under `stint run`. tests/python has what needs no launcher."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest

import support
from stint_job import BIN, BUILD, ON_LOOPBACK, ROOT, SHARING_A_GPU
from support import BACKEND, TEXT, checkpoints, kill, pids

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PYTHON = os.environ.get("STINT_PEER_PYTHON", str(CACHE / "stint/peers/bin/python"))
PACKAGE = BUILD / "package"
EXAMPLES, PROGRAMS = ROOT / "examples/pytorch", ROOT / "tests/python"
ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
ENV |= {} if BACKEND == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}
ARGUMENTS = f"--data {shlex.quote(str(TEXT))} --steps 100"
# In place of torchrun, whose store would listen on every interface.
ON_ONE_RANK = """
import os, runpy, socket, torch.distributed as dist
listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
runpy.run_path("plain.py", run_name="__main__")
"""

pytestmark = pytest.mark.skipif(not any(PACKAGE.glob("stint/_host*.so")), reason="it needs PyTorch")
on_the_cpu = pytest.mark.skipif(BACKEND != "host", reason="not here: it is for the CPU")
with_pytorch = pytest.mark.skipif(BACKEND == "doubles", reason="not here: PyTorch has no doubles")


class Job(support.Job):
    python, variables = PYTHON, (("PYTHONPATH", PACKAGE),)

    def __init__(self, run_dir, options, program, env=None):
        super().__init__(run_dir, options, program, ENV | dict(self.variables) | (env or {}))

    def command_for(self, program):
        wrapper = SHARING_A_GPU if self.shares_gpus else ON_LOOPBACK
        return [*wrapper, self.python, *shlex.split(program)]


def number_after(words, output):
    return float(re.findall(rf"{words} (\S+)", output)[-1])


@pytest.fixture(scope="module")
def plain_loss():
    if BACKEND == "cuda":
        probe = [PYTHON, "-c", "import stint._nccl, torch; assert torch.cuda.is_available()"]
        if subprocess.run(probe, env=os.environ | {"PYTHONPATH": PACKAGE}, check=False).returncode:
            pytest.skip(f"it needs Python {sysconfig.get_python_version()} and PyTorch with CUDA")
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [PYTHON, "-c", ON_ONE_RANK, *shlex.split(ARGUMENTS)]
    output = subprocess.check_output(command, env=os.environ | ENV | place, cwd=EXAMPLES, text=True)
    return number_after("validation loss", output)


def trains_through_a_kill(kind, run_dir, flags, plain_loss):
    program = f"{shlex.quote(str(EXAMPLES / 'elastic.py'))} {ARGUMENTS} {flags}"
    with kind(run_dir, "-n 2", program) as job:
        first = job.wait_for_training(2, step=3)
        kill(pids(first)[0])
        assert job.wait() == 0
    assert [each["culprits"][0]["pid"] for each in job.events("fault")] == pids(first)[:1]
    loss = number_after("validation loss", job.output)
    assert loss == pytest.approx(plain_loss, rel=1e-3 if BACKEND == "cuda" else 1e-5)
    print(f"result: {flags or 'DDP'} ends at {loss} through a kill, the plain loop at {plain_loss}")


@with_pytorch
@pytest.mark.parametrize("flags", ["", "--fsdp"])
def test_the_example_ends_at_the_plain_loops_loss_through_a_kill(tmp_path, flags, plain_loss):
    trains_through_a_kill(Job, tmp_path, flags, plain_loss)


@on_the_cpu
def test_a_frameworks_processes_restart_from_snapshots_and_save_at_a_notice(tmp_path):
    def job_of(run_dir, steps):
        return Job(tmp_path / run_dir, "-n 2 --min 2", f"{PROGRAMS / 'framework.py'} {steps}")

    with job_of("run", 10**9) as job:
        first = job.wait_for_training(2, step=10)
        kill(pids(first)[1])
        job.wait_for_training(2, after=first["generation"])
        kill(job.launcher.pid, how=signal.SIGUSR1)
        assert job.wait() == 85
    assert [each["source"] for each in job.events("restore")] == ["initial values", "snapshot"]
    assert "Traceback" not in job.output
    saved = checkpoints(job.run_dir)[-1][0]
    assert saved == job.events("step")[-1]["step"]

    with job_of("run", saved + 5) as job, job_of("calm", saved + 5) as calm:
        assert [job.wait(), calm.wait()] == [0, 0]
    assert [each["step"] for each in calm.events("step") if each.get("status")] == [6]
    assert number_after("sum of losses", job.output) == number_after("sum of losses", calm.output)


@on_the_cpu
def test_a_refusal_is_printed_once_and_ends_the_job(tmp_path):
    program = "-c 'import stint; stint.Job().run(lambda gen: gen.restore(count=1))'"
    with Job(tmp_path, "-n 2", program) as job:
        assert job.wait() == 2
    assert job.output.count("'count' is of the type int") == 1


@on_the_cpu
@pytest.mark.skipif(not (BIN / "minimal_doubles").exists(), reason="CUDA is not installed")
def test_the_module_for_gpus_heals_a_rank_over_the_doubles(tmp_path):
    class OnDoubles(Job):
        def command_for(self, program):
            preload = f"LD_PRELOAD={BUILD}/tests/doubles/libgpu_doubles.so"
            return ["env", "-u", "CUDA_VISIBLE_DEVICES", preload, *super().command_for(program)]

    with OnDoubles(tmp_path, "-n 2 --min 2", str(PROGRAMS / "on_doubles.py")) as job:
        assert job.wait() == 0
    assert sorted(re.findall("counted (.*)", job.output)) == [
        "40 after 0 aborts",
        "40 after 1 aborts",
    ]


@pytest.mark.by_hand
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(tmp_path, source, plain_loss):
    """It builds the library, which takes minutes. PyTorch is borrowed from the peers."""
    environment, clone = tmp_path / "venv", tmp_path / "clone"
    subprocess.run(["git", "clone", "-q", ROOT, clone], check=True)
    subprocess.run([PYTHON, "-m", "venv", environment], check=True)
    [packages], [peers] = (
        each.glob("lib/*/site-packages") for each in (environment, CACHE / "stint/peers")
    )
    (packages / "peers.pth").write_text(str(peers))
    pip, what = environment / "bin/pip", f"git+file://{clone}"
    if source == "wheel":
        subprocess.run([pip, "wheel", "--no-deps", "-w", tmp_path, clone], check=True)
        [what] = tmp_path.glob("stint-*.whl")
    subprocess.run([pip, "install", what], check=True)
    shutil.rmtree(clone)
    assert {"py.typed", "_host.pyi"} <= set(os.listdir(packages / "stint"))
    for module in packages.glob("stint/*.so"):
        assert "torch" not in subprocess.check_output(["ldd", module], text=True)

    class Installed(Job):
        programs, python, variables = environment / "bin", str(environment / "bin/python"), ()

    for flags in ("", "--fsdp"):
        trains_through_a_kill(Installed, tmp_path / f"run{flags}", flags, plain_loss)

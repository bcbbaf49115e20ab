"""Finds NVIDIA's libraries and the GPUs on the host, and sets the environment for the parts."""

import json
import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.processes import run_briefly
from stint_job import ROOT

DRIVER = "libcuda.so.1"
# Variables that would make the parts' jobs members of an outer job, change their settings, or send
# a debugger to the network.
FOREIGN_VARIABLES = (
    *("STINT_", "DOUBLES_", "PYTEST_", "SLURM", "OMPI_COMM_", "PET_", "TORCHELASTIC_", "RANK"),
    *("LOCAL_", "WORLD_SIZE", "JOB_COMPLETION_INDEX", "KUBERNETES_", "DEBUGINFOD_"),
)
REPORTS = [
    ["nvidia-smi", "--query"],
    ["nvidia-smi", "topo", "--matrix"],
    ["cat", "/etc/os-release"],
    ["lscpu"],
    ["free", "--human"],
    ["df", "--human-readable", "--print-type", "/dev/shm", os.environ.get("TMPDIR", "/tmp")],
]


@dataclass(frozen=True)
class Host:
    gpus: int
    problem: str | None  # What keeps programs from using the GPUs that it has or may have.
    versions: str


def toolkits() -> list[Path]:
    named = [Path(os.environ[each]) for each in ("CUDA_HOME", "CUDA_PATH") if each in os.environ]
    usual = sorted(Path("/usr/local").glob("cuda*"))
    return [*named, *usual, Path("/opt/cuda"), Path("/usr/local/nvidia")]


def library_folders(python: str | None) -> list[Path]:
    """Where NVIDIA's libraries may be, in order of preference: the interpreter's wheels, which its
    PyTorch uses too, and then toolkits."""
    listing = "import sys; print(*sys.path, sep='\\n')"
    packages = run_briefly([python, "-c", listing], 10).splitlines() if python else []
    sites = [Path(each) for each in packages if each.startswith("/")]
    wheels = [folder for each in sites for folder in sorted(each.glob("nvidia/*/lib"))]
    return [*wheels, *(each / folder for each in toolkits() for folder in ("lib64", "lib"))]


def loader_path(sonames: list[str], candidates: list[Path]) -> str:
    """LD_LIBRARY_PATH as it is, followed by the first candidate for each library that it lacks."""
    folders = [Path(each) for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each]
    for name in sonames:
        found = next((each for each in folders + candidates if os.path.exists(each / name)), None)
        if found and found not in folders:
            folders.append(found)
    return ":".join(str(each.absolute()) for each in folders)


def set_environment(sonames: list[str]) -> None:
    python = os.environ.get("STINT_PEER_PYTHON") or shutil.which("python3")
    for name in [each for each in os.environ if each.startswith(FOREIGN_VARIABLES)]:
        del os.environ[name]
    os.environ.update(
        LD_LIBRARY_PATH=loader_path(sonames, library_folders(python)),
        PATH=":".join([*os.get_exec_path(), *(str(each / "bin") for each in toolkits())]),
        STINT_BUILD_DIR=str(ROOT),
        STINT_PEER_PYTHON=os.path.abspath(shutil.which(python) or python)
        if python
        else sys.executable,
        # The host's plugins for these two are not made for the kit's copies.
        HWLOC_PLUGINS_PATH="",
        OPENSSL_CONF="/dev/null",
    )


def probe_cuda(sonames: list[str]) -> dict[str, Any]:
    answer = run_briefly([sys.executable, "-m", "kit.cuda_probe", *sonames], 45)
    try:
        return dict(json.loads(answer.splitlines()[-1]))
    except (IndexError, ValueError):
        return {"problem": f"the driver gave no answer: {answer.strip()}"}


def problem_in(cuda: dict[str, Any]) -> str | None:
    if not cuda.get("gpus"):
        return cuda.get("problem")
    missing = [each["problem"] for each in cuda["libraries"].values() if "problem" in each]
    remedy = "add the folders of NVIDIA's libraries to LD_LIBRARY_PATH"
    return "; ".join([*missing, remedy]) if missing else None


def prepare_host() -> Host:
    """Changes this process's environment, which the parts inherit."""
    manifest = json.loads((ROOT / "manifest.json").read_text())
    sonames = [DRIVER, *manifest["nvidia_libraries"]]
    set_environment(sonames)
    with ThreadPoolExecutor(len(REPORTS)) as pool:
        reports = pool.map(lambda command: run_briefly(command, 20), REPORTS)
        cuda = probe_cuda(sonames)
    shown = ("CUDA_", "NCCL_", "LD_LIBRARY_PATH", "STINT_PEER_PYTHON")
    summary = {
        "kit": manifest,
        "host": " ".join(os.uname()),
        "glibc": platform.libc_ver()[1],
        "cuda": cuda,
        "variables": {name: text for name, text in os.environ.items() if name.startswith(shown)},
    }
    sections = (f"$ {' '.join(each)}\n{text}" for each, text in zip(REPORTS, reports, strict=True))
    versions = "\n\n".join([json.dumps(summary, indent=2), *sections])
    return Host(cuda.get("gpus", 0), problem_in(cuda), versions)

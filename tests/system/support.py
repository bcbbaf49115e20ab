import json
import os
import re
import shlex
import signal
import struct
import subprocess
from pathlib import Path

import stint_job
from stint_job import BIN, ON_LOOPBACK, ROOT, SHARING_A_GPU, count_gpus, read_events, stint_json

# What the jobs' programs run on: host, cuda, or doubles (NCCL over the doubles).
BACKEND = os.environ.get("STINT_TEST_BACKEND", "host")
# Steps and timeouts stretch where a process takes long to start, so that faults land as intended.
SLOWDOWN = 20 if BACKEND == "cuda" else 1

CROSS_BIN = BIN.parent / "aarch64/bin"
TEXT = ROOT / "LICENSE"
TINY_SHAPE = "--layers 2 --width 32 --context 32 --batch 7"
TINY_GPT = f"train_gpt --data {shlex.quote(str(TEXT))} {TINY_SHAPE}"
# At the default rate, the tiny model turns a difference in rounding into one of 1% in the loss
# within 100 steps, for some seeds and texts. At this rate it does not.
STEADY_RATE = "--rate 1.5e-4"


class Job(stint_job.Job):
    def __init__(self, run_dir, options, program, env=None, backend=BACKEND, shares_gpus=False):
        """It shares GPUs if it must, or if asked to because a second launch will use the same."""
        self.backend = backend
        processes = sum(map(int, re.findall(r"(?:-n|--spares) (\d+)", options)))
        self.shares_gpus = shares_gpus or backend != "cuda" or processes > count_gpus()
        super().__init__(run_dir, options, program, {"SLOWDOWN": SLOWDOWN} | (env or {}))

    def command_for(self, program):
        name, *arguments = shlex.split(program)
        if self.backend == "host":
            return super().command_for(program)
        if self.backend == "aarch64":
            return [*os.environ["STINT_TEST_EMULATOR"].split(), f"{CROSS_BIN}/{name}", *arguments]
        wrapper = SHARING_A_GPU if self.shares_gpus else ON_LOOPBACK
        return [*wrapper, f"{BIN}/{name}_{self.backend}", *arguments]

    def wait_for(self, probe, timeout=120):
        return super().wait_for(probe, timeout * SLOWDOWN)

    def wait(self, timeout=120):
        return super().wait(timeout * SLOWDOWN)


def paced(total, more=""):
    return f"paced_job --steps {total} --step-ms {5 * SLOWDOWN} --state-mib 6 {more}"


def stint(*arguments):
    command = [BIN / "stint", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def run_to_end(run_dir, options, program, env=None, backend=BACKEND):
    with Job(run_dir, options, program, env, backend) as job:
        assert job.wait() == 0
    return job


def pids(generation):
    return [member["pid"] for member in generation["members"]]


def kill(*victims, how=signal.SIGKILL):
    for pid in victims:
        os.kill(pid, how)


def steps(run_dir):
    return [event["step"] for event in read_events(run_dir) if event["event"] == "step"]


def each_step_once(run_dir, total):
    return sorted(steps(run_dir)) == list(range(1, total + 1))


def losses(job):
    return [step["loss"] for step in job.events("step")]


def check_bf16_losses(narrow, exact):
    """Holds a GPU's job at STEADY_RATE to the CPU's within BF16's epsilon, 2^-7, and says how close
    they are. Two runs drift apart, so the early steps must be far closer."""
    errors = [abs(a / b - 1) for a, b in zip(losses(narrow), losses(exact), strict=True)]
    early, overall = max(errors[:50]), max(errors)
    words = f"losses within {early:.2g} of the CPU's in 50 steps and {overall:.2g} in {len(errors)}"
    assert 0 < early < 2**-11, words
    assert overall < 2**-7, words
    assert losses(narrow)[-1] < 0.9 * losses(narrow)[0]
    return words


def checkpoints(run_dir):
    return [(row["step"], Path(row["path"])) for row in stint_json("checkpoint", "list", run_dir)]


def contents(folder):
    """Without the empty, hidden file of a process that was killed as it tried the folder out."""
    files = {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
    return {
        f: data for f, data in files.items() if data or not re.match(r"\.(draft|probe)-", f.name)
    }


def final_shards(run_dir):
    return {f.name: f.read_bytes() for f in checkpoints(run_dir)[-1][1].glob("*.safetensors")}


def read_safetensors(path):
    """Each tensor's dtype, shape and bytes."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:start])
    del header["__metadata__"]
    return {
        name: (entry["dtype"], entry["shape"], data[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def flip_byte(path, offset=-100):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)

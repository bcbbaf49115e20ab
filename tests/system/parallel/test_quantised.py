"""FP4 and FP8 tensors and their scales, through faults and checkpoints and to and from PyTorch."""

import subprocess

import pytest

from etcd_cluster import CACHE
from support import Job, checkpoints, kill, pids, read_safetensors, run_to_end, stint

PYTHON = CACHE / "stint/peers/bin/python"
needs_pytorch = pytest.mark.skipif(not PYTHON.exists(), reason="PyTorch is not installed")

TENSORS = """
import json, pathlib, sys, torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

def tensors_at(step):
    def matrix(width, dtype):
        return ((torch.arange(5 * width) + step) % 101).byte().view(5, width).view(dtype)
    return {
        "nvfp4": matrix(96, torch.float4_e2m1fn_x2),
        "nvfp4_scale": matrix(12, torch.float8_e4m3fn),
        "mxfp8": matrix(192, torch.float8_e4m3fn),
        "mxfp8_scale": matrix(6, torch.float8_e8m0fnu),
    }
"""

READER = """
shards, exported = map(pathlib.Path, sys.argv[1:])
expected = tensors_at(3)
whole = {name: torch.full(each.shape, 255, dtype=torch.uint8) for name, each in expected.items()}
for path in shards.glob("*.safetensors"):
    places = json.loads(safe_open(path, "pt").metadata()["DCP_SHARDING_INFO"])
    for name, piece in load_file(path).items():
        assert piece.dtype == expected[name].dtype
        top, left = places[name]["saved_offsets"]
        left //= 2 if name == "nvfp4" else 1
        height, width = piece.shape
        whole[name][top : top + height, left : left + width] = piece.view(torch.uint8)
for name, each in load_file(exported).items():
    assert each.dtype == expected[name].dtype
    assert torch.equal(each.view(torch.uint8), expected[name].view(torch.uint8))
    assert torch.equal(whole.pop(name), expected[name].view(torch.uint8))
assert not whole
"""


def export(run_dir, target):
    assert stint("checkpoint", "export", checkpoints(run_dir)[-1][1], target).returncode == 0
    return target / "model-00001-of-00001.safetensors"


@pytest.mark.parametrize(("script", "source"), [({}, "peers"), ({"FLAT": 1}, "snapshot")])
def test_they_are_restored_after_a_kill_and_under_another_layout(tmp_path, script, source):
    run_dir = tmp_path / "run"
    with Job(run_dir, "-n 4", "quantised_job", {"STEPS": 10**6, "TENSOR": 2} | script) as job:
        kill(pids(job.wait_for_training(4, step=5))[1])
        job.wait_for_training(4, after=1)
        assert stint("ctl", run_dir, "stop").returncode == 0
        assert job.wait() == 0
    assert source in [each["source"] for each in job.events("restore")]
    last = checkpoints(run_dir)[-1][0] + 2
    job = run_to_end(run_dir, "-n 3", "quantised_job", {"STEPS": last, "TENSOR": 3})
    assert job.events("restore")[-1]["source"] == "checkpoint"
    tensors = read_safetensors(export(run_dir, tmp_path / "out"))
    assert tensors["nvfp4"] == ("F4", [5, 192], bytes((i + last) % 101 for i in range(5 * 96)))
    assert tensors["mxfp8_scale"][:2] == ("F8_E8M0", [5, 6])


@needs_pytorch
def test_we_load_what_pytorch_wrote_and_it_loads_our_shards_and_export(tmp_path):
    writer = TENSORS + "save_file(tensors_at(0), sys.argv[1])"
    subprocess.run([PYTHON, "-c", writer, tmp_path / "model.safetensors"], check=True)
    script = {"STEPS": 3, "TENSOR": 2, "FLAT": 1, "PRETRAINED": tmp_path}
    run_to_end(tmp_path / "run", "-n 4", "quantised_job", script)
    shards = checkpoints(tmp_path / "run")[-1][1]
    exported = export(tmp_path / "run", tmp_path / "out")
    subprocess.run([PYTHON, "-c", TENSORS + READER, shards, exported], check=True)

"""What was written against release 0.1, or stored by it, still works. See tests/compatibility."""

import ctypes
import hashlib
import json
import re
import shutil
import subprocess

import pytest

from stint_job import BIN, ROOT
from support import Job, checkpoints, contents, read_safetensors, run_to_end, stint, stint_json

FROZEN = ROOT / "tests/compatibility"


def copy_of(name, tmp_path):
    return shutil.copytree(FROZEN / name, tmp_path / name)


def seen(job):
    """The sum of all samples, which goes wrong if a cursor or a skipped range is lost."""
    return int(re.findall(r"seen (\d+)", job.output)[-1])


def test_the_fixtures_have_not_been_edited():
    digest = hashlib.sha256()
    for path, data in sorted(contents(FROZEN).items()):
        digest.update(f"{path} {len(data)} ".encode() + data)
    assert digest.hexdigest() == "5c34028a69d5733410fab14937aabe230d8e79ba8df78d479797a3efeadc92e2"


def test_the_frozen_program_gives_its_results(tmp_path):
    output = subprocess.check_output([BIN / "frozen_program", "parts", tmp_path], text=True)
    assert output.splitlines() == [
        "seen 5233",
        "digest 815269681744859847",
        "dealt the quic",
        "identity samples 0 to 10 of 43 bytes of text with hash e0d13cdc1270b6cc, "
        "context 4, stride 4, seed 1",
    ]


def test_a_run_directory_of_format_1_is_read_whole(tmp_path):
    run_dir = copy_of("run-1", tmp_path)
    report = stint_json("report", run_dir)
    assert [report[key] for key in ("steps", "generations", "faults")] == [25, 3, 1]
    assert stint_json("status", run_dir)["state"] == "finished"
    stored = checkpoints(run_dir)
    assert [step for step, _ in stored] == [10, 20, 25]
    assert [stint("checkpoint", "verify", path).returncode for _, path in stored] == [0] * len(
        stored
    )
    assert stint("checkpoint", "export", stored[-1][1], tmp_path / "out").returncode == 0
    [file] = (tmp_path / "out").glob("*.safetensors")
    flat = b"".join((2500 + place).to_bytes(8, "little") for place in range(20))
    assert read_safetensors(file)["flat"] == ("I64", [5, 4], flat)


def test_it_resumes_at_another_size_and_keeps_its_rollback(tmp_path):
    job = run_to_end(copy_of("run-1", tmp_path), "-n 2", "frozen_program train 40")
    assert (job.events("restore")[-1]["step"], seen(job)) == (25, 116645)


def test_an_encrypted_checkpoint_of_format_1_resumes(tmp_path):
    key = shutil.copy(FROZEN / "key", tmp_path)
    (tmp_path / "key").chmod(0o600)
    run_dir = copy_of("encrypted-1", tmp_path)
    job = run_to_end(run_dir, f"-n 2 --key-file {key}", "frozen_program train 12")
    assert (job.events("restore")[-1]["step"], seen(job)) == (5, 34441)


def as_format_2(path):
    """A manifest's checksum is made anew, as a later release would make it."""
    text = path.read_text().replace('"format":1', '"format":2')
    if path.name == "manifest.json":
        covered = text.partition(",")[2].encode()
        xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
        xxh3.restype = ctypes.c_uint64
        text = f'{{"xxh3":"{xxh3(covered, ctypes.c_size_t(len(covered))):016x}",{covered.decode()}'
    assert json.loads(text)["format"] == 2
    path.write_text(text)


@pytest.mark.parametrize("pattern", ["*/manifest.json", "history-*.json"])
def test_a_later_format_is_refused_by_name_and_left_alone(tmp_path, pattern):
    stored = copy_of("run-1", tmp_path) / "checkpoints"
    newest = max(stored.glob(pattern))
    as_format_2(newest)
    before = contents(stored)
    with Job(stored.parent, "-n 2", "frozen_program train 40") as job:
        assert job.wait() == 2
    assert f"{newest} has format version 2, but this release reads only 1" in job.output
    assert contents(stored) == before

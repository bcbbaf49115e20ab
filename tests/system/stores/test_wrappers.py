"""The caching and encrypting stores, between real processes."""

import base64
import contextlib
import json
import os
import random
import subprocess
import time

import pytest

from encrypted_format import data_key, decrypt
from stint_job import BIN, is_running
from support import contents

MIB = 1 << 20
DATA = random.Random(1).randbytes(6 * MIB + 5)
BLOCKS = list(range(0, len(DATA), MIB))
KEY = bytes(range(100, 132))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Site:
    def __init__(self, folder, cleanup):
        self.folder, self.run, self._cleanup = folder, folder / "run", cleanup
        self.settings = {}

    def start(self, *words, wrapper=(), **settings):
        given = {name: str(value) for name, value in (self.settings | settings).items()}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*wrapper, BIN / "wrapped_store", self.run, *words]
        process = self._cleanup.enter_context(
            subprocess.Popen(command, env=os.environ | given, **pipes)
        )
        self._cleanup.callback(process.kill)
        return process

    def call(self, *words, data=b"", **settings):
        process = self.start(*words, **settings)
        out, errors = process.communicate(data, timeout=120)
        assert process.returncode == 0, errors
        return out

    def failure(self, *words, **settings):
        process = self.start(*words, **settings)
        errors = process.communicate(timeout=120)[1].decode()
        return process.returncode, errors

    def fetches(self):
        return sorted(int(line.split()[0]) for line in self.lines("reads"))

    def lines(self, name):
        return (self.folder / name).read_text().splitlines()

    def script(self, body):
        path = self.folder / "kms"
        path.write_text(f'#!/bin/sh\ncd {self.folder}\necho "$@" >>calls\n{body}\n')
        path.chmod(0o700)
        return path


@pytest.fixture
def site(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Site(tmp_path, cleanup)


@pytest.fixture
def cached(site):
    site.call("create", "data", data=DATA)
    site.settings = {"CACHE": site.folder / "cache"}
    # Some file systems give a new file no revision for a moment.
    wait_until(lambda: site.call("read", "data") and site.settings["CACHE"].exists())
    site.settings = {"CACHE": site.folder / "empty", "READ_LOG": site.folder / "reads"}
    return site


def read_at_once(site, count, **settings):
    readers = [site.start("read", "data", **settings) for _ in range(count)]
    for each in readers:
        each.stdin.close()
    return readers


def all_get_the_data(readers):
    """Drains them all at once, so that they race."""
    digests = [
        subprocess.Popen("sha256sum", stdin=r.stdout, stdout=subprocess.PIPE) for r in readers
    ]
    expected = subprocess.run("sha256sum", input=DATA, capture_output=True, check=True).stdout
    return all(each.communicate(timeout=120)[0] == expected for each in digests)


def wait_until_stopped(process):
    assert os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED).si_code == os.CLD_STOPPED


def test_racing_processes_fetch_each_block_once(cached):
    assert all_get_the_data(read_at_once(cached, 8))
    assert cached.fetches() == BLOCKS


def test_racing_processes_keep_to_a_small_capacity(cached):
    assert all_get_the_data(read_at_once(cached, 8, CAPACITY=3 * MIB))
    assert MIB < sum(map(len, contents(cached.settings["CACHE"]).values())) <= 3 * MIB


def test_others_take_over_from_a_process_killed_in_a_fetch(cached):
    (victim,) = read_at_once(cached, 1, STOP_AT_READ=0)
    wait_until_stopped(victim)
    others = read_at_once(cached, 4)
    victim.kill()
    assert all_get_the_data(others)
    assert cached.fetches() == [0, *BLOCKS]


def test_a_frozen_process_only_delays_the_others(cached):
    wait_until_stopped(*read_at_once(cached, 1, STOP_AT_READ=0))
    assert cached.call("read", "data", PATIENCE=0.1) == DATA


def test_processes_killed_at_random_leave_a_sound_cache(cached):
    chance = random.Random(1)
    for _ in range(25):
        victims = [cached.start("read", *["data"] * 9, CAPACITY=4 * MIB) for _ in range(2)]
        for each in victims:
            each.stdin.close()
        victims[0].stdout.read(chance.randrange(1, len(DATA)))
        time.sleep(chance.uniform(0, 0.002))
        for each in victims:
            each.kill()
            each.wait()
        assert sum(map(len, contents(cached.settings["CACHE"]).values())) <= 4 * MIB
    assert cached.call("read", "data", CAPACITY=4 * MIB) == DATA


@pytest.mark.parametrize("mount", ["ro", "size=4k", "size=2500k", "nr_inodes=3"])
def test_a_read_only_or_full_disk_costs_only_speed(cached, mount):
    private = ["unshare", "--mount", "--map-root-user"]
    folder = cached.settings["CACHE"]
    folder.mkdir()
    script = f'mount -t tmpfs -o {mount} cache {folder} && exec "$@"'
    wrapper = [*private, "sh", "-c", script, "-"]
    if subprocess.run([*wrapper, "true"], check=False).returncode != 0:
        pytest.skip("no file system can be mounted here")
    assert cached.call("read", "data", wrapper=wrapper) == DATA
    if mount == "size=2500k":
        assert cached.fetches() == BLOCKS
    else:
        assert cached.fetches() == list(range(0, len(DATA), 700_000))


@pytest.fixture
def encrypted(site):
    site.settings = {"KEY_FILE": site.folder / "key"}
    site.settings["KEY_FILE"].write_text(KEY.hex() + "\n")
    return site


def test_the_documented_format_is_enough_to_read_it(encrypted):
    encrypted.call("create", "checkpoints/a/deep/shard", "checkpoints/b/shard", data=DATA[:200_000])
    encrypted.call("create", "empty")
    for part in DATA[:5], DATA[5:100_000], DATA[100_000:100_009]:
        encrypted.call("append", "events/log", data=part)
    run = encrypted.run
    assert decrypt(run / "checkpoints/a", "deep/shard", KEY) == DATA[:200_000]
    assert decrypt(run, "empty", KEY) == b""
    assert decrypt(run, "events/log", KEY) == DATA[:100_009]
    assert len({data_key(run / each, KEY) for each in ("", "checkpoints/a", "checkpoints/b")}) == 3


def test_a_job_runs_and_resumes_with_nothing_in_the_clear(encrypted):
    for steps, expected in (12, b"from 0 to 12\n"), (20, b"from 12 to 20\n"):
        settings = {"STINT_RANKS": 2, "STINT_LAUNCH_ID": steps, "CACHE": encrypted.folder / "cache"}
        ranks = [encrypted.start("job", STEPS=steps, **settings) for _ in range(2)]
        assert b"".join(each.communicate(timeout=120)[0] for each in ranks) == expected
    run = encrypted.run
    assert {stored[:8] for stored in contents(run).values()} == {b"stintenc", b"stintkey"}
    logs = [decrypt(run, f"events/{each.name}", KEY) for each in (run / "events").iterdir()]
    events = [json.loads(line) for log in logs for line in log.splitlines()]
    assert sorted(e["step"] for e in events if e["event"] == "step") == list(range(1, 21))

    encrypted.settings["KEY_FILE"].write_text("0" * 64)
    before = contents(run)
    status, errors = encrypted.failure("job", STEPS=30, STINT_RANKS=1)
    assert (status, "wrong key" in errors) == (2, True)
    assert contents(run) == before


@pytest.mark.parametrize(
    "text",
    [
        KEY,
        base64.b64encode(KEY) + b"\n",
        b"\xef\xbb\xbf " + KEY.hex().upper().encode() + b"\r\n\r\n",
    ],
)
def test_a_key_file_in_any_usual_form_is_the_same_key(encrypted, text):
    encrypted.settings["KEY_FILE"].write_bytes(text)
    encrypted.call("create", "a", data=b"text")
    assert decrypt(encrypted.run, "a", KEY) == b"text"


@pytest.mark.parametrize(
    "text", ["", "5a" * 16, "5a" * 33, "5a" * 31 + "5g", ("5a" * 32 + "\n") * 2]
)
def test_a_bad_key_file_is_refused_without_being_quoted(encrypted, text):
    encrypted.settings["KEY_FILE"].write_text(text)
    status, errors = encrypted.failure("create", "a")
    assert status == 2
    assert "openssl rand -hex 32" in errors
    assert "5a5a" not in errors


# Stands in for a KMS: RFC 3394 key wrapping under a key that only the command has.
KMS = """[ "$2" = wrap ] && way=-e || way=-d
openssl enc $way -id-aes256-wrap -iv A6A6A6A6A6A6A6A6 -K {} || exit 2"""


def test_racing_writers_agree_on_a_key_and_a_reader_asks_for_it_once(site):
    site.settings = {"KEY_COMMAND": site.script(KMS.format(KEY.hex()))}
    shards = [[f"checkpoints/a/{rank}-{part}" for part in range(10)] for rank in range(6)]
    writers = [site.start("create", *own) for own in shards]
    for each in writers:
        each.stdin.write(b"shard")
    for each in writers:
        each.stdin.close()
    assert [each.wait(120) for each in writers] == [0] * 6
    assert len(site.lines("calls")) <= 6 * 2 * 3  # For the run's key and the checkpoint's.

    (site.folder / "calls").unlink()
    assert site.call("read", *(name for own in shards for name in own)) == b"shard" * 60
    assert site.lines("calls") == ["an argument unwrap"]

    site.script(KMS.format("00" * 32))
    status, errors = site.failure("read", shards[0][0])
    assert (status, "wrong key" in errors) == (2, True)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("echo hunter2; echo hunter2 >&2; exit 1", 1, "ended `wrap` with status 1"),
        ("kill -9 $$", 1, "killed by signal 9"),
        ("exit 2", 2, "refused to wrap"),
        ("cat", 2, "with the key itself"),
        ("echo hunter2", 2, "with 8 bytes"),
        ("head -c 32 /dev/zero", 2, "does not unwrap what it has wrapped"),
        ("yes hunter2", 2, "over 4096 bytes"),
    ],
)
def test_a_faulty_key_command_is_named_and_nothing_is_stored(site, body, status, cause):
    found, errors = site.failure("create", "a", KEY_COMMAND=site.script(body))
    assert found == status
    assert cause in errors
    assert "hunter2" not in errors
    assert "an argument" not in errors
    assert not site.run.exists()


def test_a_key_command_that_hangs_is_stopped_with_its_children(site):
    command = site.script("sleep 600 & echo $! >child; wait")
    status, errors = site.failure("create", "a", KEY_COMMAND=command, TIMEOUT=1)
    assert (status, "has not answered in 1 s" in errors) == (1, True)
    # Under load, it may not have got as far as a child.
    children = [int(pid) for file in site.folder.glob("child") for pid in file.read_text().split()]
    wait_until(lambda: not any(map(is_running, children)))


def test_a_missing_key_is_named(site):
    for setting in "KEY_FILE", "KEY_COMMAND":
        status, errors = site.failure("create", "a", **{setting: site.folder / "none"})
        assert (status, "none: No such file" in errors) == (2, True)

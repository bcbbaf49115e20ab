"""Jobs that keep their runs, checkpoints or data in S3."""

import random
import threading
import time
import uuid

from etcd_cluster import wait_until
from s3_fixtures import ON_S3, SLOW_DOWN
from s3_servers import BUCKET, SECRET
from stint_job import BIN, read_events
from support import (
    TEXT,
    TINY_GPT,
    Job,
    checkpoints,
    contents,
    kill,
    paced,
    pids,
    run_to_end,
    stint,
    stint_json,
)

pytest_plugins = ["s3_fixtures"]
pytestmark = ON_S3


class JobOnS3(Job):
    """Its `run_dir` gets a copy of the event log whenever the test waits for something."""

    def __init__(self, server, prefix, folder, options, program):
        (folder / "secret").write_text("a secret of some length")
        super().__init__(
            f"s3://{BUCKET}/{prefix}", f"{options} --secret-file {folder}/secret", program
        )
        self.server, self.prefix, self.run_dir = server, prefix, folder / "copy"
        (self.run_dir / "events").mkdir(parents=True, exist_ok=True)

    def copy_events(self):
        for key in self.server.keys(f"{self.prefix}/events/"):
            (self.run_dir / key.partition("/")[2]).write_bytes(self.server.call("GET", key)[1])
        return read_events(self.run_dir)

    def wait_for(self, probe, timeout=120):
        def probe_a_new_copy():
            time.sleep(0.05)
            self.copy_events()
            return probe()

        return super().wait_for(probe_a_new_copy, timeout)

    def steps(self):
        return [each["step"] for each in self.copy_events() if each["event"] == "step"]


def exported(run, out):
    newest = stint_json("checkpoint", "list", run)[-1]["path"]
    assert stint_json("checkpoint", "verify", newest)["ok"]
    stint_json("checkpoint", "export", newest, out)
    return contents(out)


def test_the_record_of_a_crash_reaches_a_bucket_only_encrypted(
    minio, prefix, url, tmp_path, monkeypatch
):
    (tmp_path / "key").write_text("a" * 64)
    for name, value in {"CRASH": "null", "STEPS": "6", "TMPDIR": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    with JobOnS3(minio, prefix, tmp_path, "-n 2", "incident_job") as job:
        assert job.wait() == 0
    [local] = tmp_path.glob("stint-crashes-*")
    assert (local.stat().st_mode & 0o077, "made-up-token" in local.read_text()) == (0, True)
    assert str(local) in job.output
    [incident] = stint_json("report", url)["incidents"]
    assert f"its record is {local}" in incident["evidence"]
    assert "no record" in stint("crashes", url).stdout

    key = f"--key-file={tmp_path}/key"
    with JobOnS3(minio, f"{prefix}/other", tmp_path, f"-n 2 {key}", "incident_job") as job:
        assert job.wait() == 0
    assert list(tmp_path.glob("stint-crashes-*")) == [local]
    assert "is encrypted" in stint("crashes", f"{url}/other").stderr
    assert "made-up-token" in stint("crashes", f"{url}/other", key).stdout


def test_training_survives_a_bad_server_and_a_killed_rank(proxy, minio, prefix, url, tmp_path):
    first, second = (f"{TINY_GPT} --exact --checkpoint-every 20 --steps {n}" for n in (100, 130))
    faults = {
        "503": lambda _: SLOW_DOWN,
        "cut": proxy.cut_reply,
        "lost": proxy.lose_reply,
        "dropped": lambda _: None,
    }
    chance, met = random.Random(1), set()
    saving, struck = threading.Event(), threading.Event()

    def mistreat(request):
        if request.path.endswith(".safetensors"):  # The job cannot end before it is struck.
            saving.set()
            struck.wait(120)
        name = chance.choice([*faults, *["none"] * 16])
        met.add(name)
        return faults.get(name, proxy.forward)(request)

    proxy.handle = mistreat
    with JobOnS3(minio, prefix, tmp_path, "-n 2", first) as job:
        assert saving.wait(120)
        minio.kill()
        kill(job.processes()[0])
        asked = len(proxy.seen)
        struck.set()
        wait_until(lambda: len(proxy.seen) > asked + 10)
        minio.start()
        assert job.wait() == 0
    with JobOnS3(minio, prefix, tmp_path, "-n 2", second) as later:
        assert later.wait() == 0
    assert met == {"none", *faults}
    assert SECRET not in job.output + later.output + str(later.copy_events())
    assert later.events("restore")[-1]["step"] == 100

    proxy.handle = proxy.forward
    report = stint_json("report", url)
    assert (report["steps"], report["faults"] > 0) == (130, True)
    for trainer in (first, second):
        run_to_end(tmp_path / "calm", "-n 2", trainer)
    assert (
        exported(url, tmp_path / "ours") == exported(tmp_path / "calm", tmp_path / "theirs") != {}
    )


def test_a_live_job_can_be_followed_in_its_log(minio, prefix, tmp_path):
    with JobOnS3(
        minio, prefix, tmp_path, "-n 2", "paced_job --steps 1000000 --step-ms 200 --state-mib 1"
    ) as job:
        generation = job.wait_for_training(2, step=3)
        kill(pids(generation)[0])
        job.wait_for_training(2, after=generation["generation"])
    assert job.steps() == list(range(1, len(job.steps()) + 1))


def test_a_long_log_takes_few_pages_and_few_uploads(proxy, minio, prefix, tmp_path):
    quick = "paced_job --steps 6000 --step-ms 0 --state-mib 0.01"
    start = time.monotonic()
    with JobOnS3(minio, prefix, tmp_path, "-n 1", quick) as job:
        assert job.wait() == 0
    assert job.steps() == list(range(1, 6001))
    pages = [each.stat().st_size for each in job.run_dir.glob("events/*.jsonl")]
    assert 2 <= len(pages) <= 2 + sum(pages) / (256 << 10)
    uploads = [each for each in proxy.seen if each.step == "put" and "/events/" in each.path]
    assert len(uploads) < 6000 / 64 + 10 + time.monotonic() - start
    assert [each.path for each in uploads] == sorted(each.path for each in uploads)


def test_a_run_on_s3_resumes_in_another_layout(minio, prefix, url, tmp_path):
    sharded = "paced_job --step-ms 0 --state-mib 12 --sharded --checkpoint-every 5 --steps"
    for ranks, steps in ((2, 6), (3, 8)):
        with JobOnS3(minio, prefix, tmp_path, f"-n {ranks}", f"{sharded} {steps}") as job:
            assert job.wait() == 0
    job.copy_events()
    (newest,) = stint_json("checkpoint", "list", url)
    assert job.events("restore")[-1]["step"] == newest["step"] == 5

    stint_json("checkpoint", "export", newest["path"], f"{url}/export")
    assert len(minio.keys(f"{prefix}/export/")) == 2
    shard = next(key for key in minio.keys(newest["path"].split("/", 3)[3]) if "safetensors" in key)
    minio.call("PUT", shard, body=minio.call("GET", shard)[1][:-1] + b"!")
    damage = stint("checkpoint", "verify", newest["path"])
    assert (damage.returncode, shard in damage.stdout) == (1, True)


def shard_bytes_fetched(proxy, action):
    sizes = []

    def count(request):
        reply = proxy.forward(request)
        if request.method == "GET" and request.path.endswith(".safetensors"):
            sizes.append(len(reply.body))
        return reply

    proxy.handle = count
    assert action().events("restore")[-1]["source"] == "checkpoint"
    return sum(sizes)


def test_ten_ranks_read_replicated_bytes_once_between_them(proxy, url, tmp_path):
    trainer = f"train_gpt --data {TEXT} --layers 2 --width 256 --context 32 --exact --steps"
    stored = run_to_end(tmp_path / "a", f"-n 2 --checkpoint-dir {url}", f"{trainer} 2")
    parameters = (256 + 32 + 2) * 256 + 2 * (12 * 256 + 13) * 256
    again = (tmp_path / "b", f"-n 10 --checkpoint-dir {url}", f"{trainer} 2")
    fetched = shard_bytes_fetched(proxy, lambda: run_to_end(*again))
    assert 1 <= fetched / (3 * 4 * parameters) < 1.03
    assert [e["loss"] for e in read_events(tmp_path / "b") if e["event"] == "validation"] == [
        stored.events("validation")[-1]["loss"]
    ]


def test_a_host_fetches_an_encrypted_checkpoint_once(proxy, minio, prefix, url, tmp_path):
    (tmp_path / "key").write_text("5a" * 32)
    options = f"--checkpoint-dir {url} --key-file {tmp_path}/key --cache-dir {tmp_path}/cache"
    program = "paced_job --step-ms 0 --state-mib 24 --sharded --checkpoint-every 5 --steps"
    run_to_end(tmp_path / "first", f"-n 1 {options}", f"{program} 5")
    assert proxy.steps().count("part") == 5
    (shard,) = (key for key in minio.keys(prefix) if key.endswith(".safetensors"))
    assert b"DCP_SHARDING_INFO" not in minio.call("GET", shard)[1]
    cold, warm = (
        shard_bytes_fetched(
            proxy, lambda n=n: run_to_end(tmp_path / str(n), f"-n {n} {options}", f"{program} 5")
        )
        for n in (5, 3)
    )
    assert (cold // 2**20, warm // 2**10) == (24, 0)


def test_training_reads_many_files_of_data_from_a_bucket(minio, prefix, url, tmp_path):
    (tmp_path / "data").mkdir()
    for number, half in enumerate((TEXT.read_bytes()[:5000], TEXT.read_bytes()[5000:6000])):
        minio.call("PUT", f"{prefix}/part-{number}.txt", body=half)
        (tmp_path / f"data/part-{number}.txt").write_bytes(half)
    trainer = "train_gpt --layers 1 --width 16 --context 16 --steps 10 --exact --data"
    run_to_end(tmp_path / "far", "-n 3", f"{trainer} {url}/part-*.txt")
    run_to_end(tmp_path / "near", "-n 1", f"{trainer} {tmp_path}/data/*")
    far, near = (exported(tmp_path / each, tmp_path / f"{each}.out") for each in ("far", "near"))
    assert far == near != {}


def test_training_waits_for_its_data(proxy, minio, prefix, url, tmp_path):
    minio.call("PUT", f"{prefix}/text", body=TEXT.read_bytes())
    trainer = f"train_gpt --layers 1 --width 16 --context 16 --steps 100000 --data {url}/text"
    with Job(tmp_path / "run", "-n 2", trainer, {"STINT_S3_TIMEOUT": 0.1}) as job:
        job.wait_for_training(2)
        proxy.handle = lambda _: SLOW_DOWN
        job.wait_for(lambda: "waiting for data" in job.output)
        proxy.handle = proxy.forward
        job.wait_for_training(2, step=job.events("step")[-1]["step"] + 10)
    assert len(job.events("generation")) == 1


def test_a_snapshot_is_restored_without_asking_the_store_of_the_checkpoints(proxy, url, tmp_path):
    options = f"-n 3 --no-respawn --checkpoint-dir {url}"
    with Job(tmp_path / "run", options, paced(10**8, "--sharded")) as job:
        first = job.wait_for_training(3, step=10)
        asked = len(proxy.seen)
        kill(first["coordinator_pid"])
        job.wait_for_training(2)
    assert (job.events("restore")[-1]["source"], len(proxy.seen)) == ("snapshot", asked)


def test_checkpoints_can_have_a_store_of_their_own(minio, prefix, url, tmp_path):
    for place in (url, tmp_path / "apart"):
        run = tmp_path / uuid.uuid4().hex
        run_to_end(run, f"-n 2 --checkpoint-dir {place}", f"{TINY_GPT} --steps 5")
        assert not (run / "checkpoints").exists()
        # Even a new run directory goes on from them.
        job = run_to_end(
            run / "next", "-n 1", f"{TINY_GPT} --steps 8", {"STINT_CHECKPOINT_DIR": place}
        )
        assert job.events("restore")[0]["step"] == 5
        assert [step for step, _ in checkpoints(place)] == [5, 8]
    assert {key.split("/")[1] for key in minio.keys(prefix)} == {"checkpoints"}


def test_a_job_is_refused_before_it_trains(url, tmp_path):
    trainer = ["--", *f"{BIN}/{paced(10)}".split()]
    for options, words in [
        (["--run-dir", url], "give --secret-file"),
        (["--run-dir", "s3://absent/run"], "NoSuchBucket"),
        (["--run-dir", tmp_path, "--checkpoint-dir", "s3://absent/run"], "NoSuchBucket"),
    ]:
        done = stint("run", "-n", 2, *options, *trainer)
        assert (done.returncode, words in done.stderr) == (2, True), done.stderr

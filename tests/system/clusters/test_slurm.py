"""The shipped batch script, on a real Slurm cluster."""

import json
import re
import time
from pathlib import Path

import pytest

from chaos import last_checkpoint
from etcd_cluster import wait_until
from hosts import can_make_hosts
from launchers import hosts_of
from slurm_cluster import NEWER, NODES, UNPACKED, Slurm, SlurmWithBlocks
from stint_job import ROOT, read_events
from support import TINY_GPT, Job, each_step_once, kill, paced, steps, stint_json

pytestmark = pytest.mark.skipif(
    not (can_make_hosts() and UNPACKED.exists()), reason="it needs root, and what tests/run fetches"
)

SCRIPTS = ROOT / "examples/slurm"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        slurm.start()
        yield slurm


@pytest.fixture
def slurm(cluster, tmp_path):
    yield cluster
    for each in (*tmp_path.glob("*.out"), cluster.folder / "daemons.log"):
        print(each.read_text()[-5000:])
    cluster.reset()


class Batch:
    def __init__(self, slurm, folder, script, *arguments, **variables):
        self.slurm, self.run_dir = slurm, folder / "run"
        flags = ["--parsable", "--nodes=4", f"--output={folder}/job.out"]
        command = ["sbatch", *flags, script, self.run_dir, *arguments]
        self.number = slurm(*command, cwd=SCRIPTS, **variables)

    def events(self, name):
        return [each for each in read_events(self.run_dir) if each["event"] == name]

    def training(self, after=None, spares=0):
        """The newest generation, once it is later than `after` and makes steps on three ranks."""

        def probe():
            last = next(reversed(self.events("step")), {})
            if last.get("generation", 0) <= (after or {}).get("generation", 0):
                return None
            newest = self.events("generation")[-1]
            is_whole = len(newest["members"]) == 3 and last.get("spares", 0) >= spares
            return newest if is_whole and newest["generation"] == last["generation"] else None

        return wait_until(probe)

    def await_state(self, state):
        wait_until(lambda: self.slurm.job(self.number)["JobState"] == state)

    def start_again(self):
        """Not after two minutes, nor in the second in which its credentials were revoked."""
        self.await_state("PENDING")
        self.slurm("scontrol", "update", f"JobId={self.number}", "StartTime=now+2")

    def stop(self):
        last = json.loads(self.slurm("stint", "ctl", self.run_dir, "stop", "--json"))["step"]
        self.await_state("COMPLETED")
        return last

    def member_off_the_batch_host(self, generation):
        home = self.slurm.job(self.number)["BatchHost"]
        others = (each for each in generation["members"] if each["host"] != home)
        return next(each for each in others if each["pid"] != generation["coordinator_pid"])


def test_a_weekend_ends_with_the_weights_of_an_undisturbed_run(slurm, tmp_path):
    program = f"{TINY_GPT} --exact --steps 1000000 --validate-every 0"
    for node in NODES:
        (tmp_path / f"{node}.kmsg").touch()
    own_log = f"STINT_KERNEL_LOG={tmp_path}/$SLURMD_NODENAME.kmsg exec {program}"
    options = ["-n", 3, "--processes", 1, "--on-quarantine", "stint drain", "--", "sh", "-c"]
    job = Batch(slurm, tmp_path, "train.sbatch", *options, own_log, STINT_MONITOR_INTERVAL=0.1)

    # A node goes down, and the spare takes its place.
    now = job.training(spares=1)
    lost = job.member_off_the_batch_host(now)
    kill(int(Path(f"/proc/{lost['pid']}/stat").read_text().split()[3]))  # Its launcher.
    slurm("scontrol", "update", f"NodeName={lost['host']}", "State=DOWN", "Reason=power")
    now = job.training(after=now)
    assert lost["host"] not in hosts_of(now)
    assert [each["culprits"] for each in job.events("fault")] == [[lost]]

    # A more urgent job preempts it.
    slurm("scontrol", "update", f"NodeName={lost['host']}", "State=RESUME")
    slurm("srun", "--partition=urgent", "--nodes=4", "--exclusive", "true")
    assert stint_json("status", job.run_dir)["state"] == "preempted"
    job.start_again()
    now = job.training(after=now, spares=1)
    assert job.events("restore")[-1]["step"] == job.events("preemption")[0]["step"]

    # A GPU falls off the bus.
    sick = hosts_of(now)[1]
    (tmp_path / f"{sick}.kmsg").write_text("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off\n")
    assert sick not in hosts_of(job.training(after=now))
    assert slurm.states()[sick] == "draining"
    assert slurm("sinfo", "-hn", sick, "-o", "%E").startswith("stint: xid: Xid 79")

    last = job.stop()
    assert each_step_once(job.run_dir, last)
    with Job(tmp_path / "calm", "-n 1", f"{program} --checkpoint-every {last}") as calm:
        calm.wait_for(lambda: list(calm.run_dir.glob("checkpoints/*/manifest.json")), 900)
    assert last_checkpoint(calm.run_dir, last) == last_checkpoint(job.run_dir)


def test_at_the_signal_of_its_time_limit_the_job_requeues_itself(slurm, tmp_path):
    (tmp_path / "name").write_text("tray-7\n")
    script = tmp_path / "sunk.sbatch"  # This cluster has no GPUs to ask for.
    script.write_text((SCRIPTS / "sunk.sbatch").read_text().replace("#SBATCH --gpus", "# "))
    options = ["-n", 3, "--processes", 1, "--", *paced(10**6, "--sharded").split()]
    job = Batch(slurm, tmp_path, script, *options, STINT_NODE_FILE=tmp_path / "name")
    first = job.training(spares=1)
    slurm("scancel", "--signal=USR1", job.number)
    job.start_again()
    job.training(after=first, spares=1)
    assert each_step_once(job.run_dir, job.stop())
    assert {(each["host"], each["node"]) for each in job.events("admission")} == {
        (node, "tray-7") for node in NODES
    }


@pytest.mark.skipif(not (NEWER / "complete").exists(), reason="it needs Debian 13's Slurm")
def test_the_gb200_script_keeps_tensor_groups_in_their_racks(tmp_path):
    """Scaled down to segments of two nodes, and expecting no hardware."""
    text = (SCRIPTS / "gb200.sbatch").read_text().replace("--segment=16", "--segment=2")
    script = tmp_path / "gb200.sbatch"
    script.write_text(re.sub(r"--checks full --expect \S+", "", text))
    with SlurmWithBlocks(tmp_path) as slurm:
        slurm.start()
        slurm.callback(slurm.reset)
        job = Batch(slurm, tmp_path, script, "scripted_job", STEPS=10**6, TENSOR=4, SHOW_CLUSTER=1)
        wait_until(lambda: job.events("step") and job.events("step")[-1].get("spares") == 4)
        job.stop()
    generation = job.events("generation")[-1]
    hosts = [member["host"] for member in generation["members"]]
    racks = {"n1": "rack1", "n2": "rack2", "n3": "rack1", "n4": "rack2"}
    assert (len(hosts), generation["confined"]) == (12, 4)
    assert [len({racks[each] for each in hosts[at : at + 4]}) for at in (0, 4, 8)] == [1, 1, 1]
    assert f"{hosts[0]}@{racks[hosts[0]]}" in (tmp_path / "job.out").read_text()


def test_srun_starts_the_program_itself_or_a_launcher_on_each_node(slurm, tmp_path):
    slurm("srun", "-N2", "-n4", *paced(10).split(), STINT_RUN_DIR=tmp_path)
    slurm(
        "srun",
        "-N2",
        "stint",
        "run",
        "--processes=2",
        "--",
        *paced(20).split(),
        STINT_RUN_DIR=tmp_path,
    )
    generations = [each for each in read_events(tmp_path) if each["event"] == "generation"]
    assert [(len(hosts_of(each)), len(set(hosts_of(each)))) for each in generations] == [(4, 2)] * 2
    assert len(steps(tmp_path)) == 30


def test_a_job_follows_a_time_limit_that_is_moved(slurm, tmp_path):
    """Its variable has the limit from before an extension, and then the limit is cut short."""
    stale = ["env", f"SLURM_JOB_END_TIME={time.time() - 1}", *paced(10**6).split()]
    options = ["-n", 3, "--processes", 1, "--", *stale]
    script = tmp_path / "train.sbatch"
    script.write_text((SCRIPTS / "train.sbatch").read_text().replace("--signal=USR1@180", "-t 60"))
    job = Batch(slurm, tmp_path, script, *options, STINT_STOP_MARGIN=6)
    job.training(spares=1)
    wait_until(lambda: len(steps(job.run_dir)) > 100)
    assert job.events("preemption") == []
    slurm("scontrol", "update", f"JobId={job.number}", "EndTime=now+10")
    assert "time is nearly up" in wait_until(lambda: job.events("preemption"))[0]["cause"]


def test_pairs_under_srun(slurm, tmp_path):
    output = slurm.run("srun", "-N4", "stint", "check", "--quick", "--pairs", tmp_path).stdout
    assert all(output.count(f"with {node} (rank") == 3 for node in NODES)


def test_draining_is_capped_and_takes_only_a_node_by_its_name(slurm):
    assert slurm("stint", "drain", "n1") == "n1 is drained"
    assert slurm("stint", "drain", "n1") == "n1 is drained already"
    assert "at most 1" in slurm.run("stint", "drain", "n2").stderr
    assert "no node 'n[2-4]'" in slurm.run("stint", "drain", "n[2-4]", "--max=9").stderr
    slurm("stint", "drain", "n3", "--max=2")
    assert list(slurm.states().values()) == ["drained", "idle", "drained", "idle"]


@pytest.mark.parametrize("earlier", ["finished", "preempted"])
def test_a_launch_that_fails_is_neither_requeued_nor_a_success(slurm, tmp_path, earlier):
    with Job(tmp_path / "run", "-n 1", paced(10 if earlier == "finished" else 10**6)) as first:
        first.wait_for_training(1)
        if earlier == "preempted":
            first.launcher.terminate()
        first.wait()
    job = Batch(slurm, tmp_path, "train.sbatch", "-n", 4, "--", "paced_job", "--typo")
    job.await_state("FAILED")
    assert slurm.job(job.number)["Restarts"] == "0"

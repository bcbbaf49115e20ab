"""A real Slurm cluster of four nodes, in a network namespace of its own."""

import contextlib
import os
import subprocess
from typing import ClassVar

from etcd_cluster import CACHE, wait_until
from hosts import Namespace
from stint_job import BIN

UNPACKED = CACHE / "stint/daemons/usr"
NEWER = CACHE / "stint/newer-slurm"
NODES = ["n1", "n2", "n3", "n4"]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
PluginDir={plugins}
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
MessageTimeout=60
NodeName=n[1-4] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17004] CPUs=4
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
TREE = """
SwitchName=leaf1 Nodes=n[1-2]
SwitchName=leaf2 Nodes=n[3-4]
SwitchName=spine Switches=leaf[1-2]
"""


class Slurm(contextlib.ExitStack):
    root = UNPACKED
    suffix = "-wlm"
    programs = f"{UNPACKED}/bin:{UNPACKED}/sbin"
    files: ClassVar = {
        "slurm.conf": CONFIGURATION + "TopologyPlugin=topology/tree",
        "topology.conf": TREE,
    }

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        plugins = next(self.root.glob("lib/*/slurm-wlm"))
        self.env = os.environ | {
            "SLURM_CONF": f"{folder}/slurm.conf",
            "LD_LIBRARY_PATH": str(plugins),
            "PATH": f"{BIN}:{self.programs}:{os.environ['PATH']}",
            "STINT_ADDRESS": "127.0.0.1",
        }
        for name, text in self.files.items():
            (folder / name).write_text(text.format(folder=folder, plugins=plugins) + "\n")

    def start(self):
        self.network = Namespace()
        self.enter_context(self.network.keeper)
        self.network.run("ip", "link set lo up\naddr add 127.0.0.2/8 dev lo")
        self("mungekey", "--create", "--keyfile=munge.key")
        files = (f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed"))
        self.start_daemon("munged", "-F", "--force", f"--socket={self.folder}/munge.sock", *files)
        wait_until((self.folder / "munge.sock").exists)
        self.start_daemon(f"slurmctld{self.suffix}", "-D", "-c")
        for node in NODES:
            self.start_daemon(
                f"slurmd{self.suffix}",
                "-D",
                "-N",
                node,
                "-d",
                self.root / f"sbin/slurmstepd{self.suffix}",
            )
        self.await_idle()

    def start_daemon(self, *command):
        with (self.folder / "daemons.log").open("a") as log:
            options = {"env": self.env, "cwd": self.folder, "stdout": log, "stderr": log}
            daemon = self.enter_context(
                subprocess.Popen([*self.network.enter, *command], **options)
            )
        self.callback(daemon.kill)

    def run(self, *command, cwd=None, **variables):
        return subprocess.run(
            [*self.network.enter, *map(str, command)],
            env=self.env | {name: str(value) for name, value in variables.items()},
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )

    def __call__(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def states(self):
        return dict(line.split() for line in self("sinfo", "-Nho", "%N %T").splitlines())

    def await_idle(self):
        wait_until(lambda: set(self.states().values()) == {"idle"})

    def job(self, number):
        """What `scontrol` knows of it."""
        words = self("scontrol", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def reset(self):
        self("scancel", "--user=root", "--full", "--signal=KILL")
        self("scancel", "--user=root")
        wait_until(lambda: not self("squeue", "--noheader"))
        for node in NODES:
            self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
        self.await_idle()


class SlurmWithBlocks(Slurm):
    """Two racks of two nodes, whose names are interleaved. Its GPUs are names only."""

    root = NEWER / "usr"
    suffix = ""
    programs = NEWER
    files: ClassVar = {
        "slurm.conf": CONFIGURATION.replace("CPUs=4", "CPUs=4 Gres=gpu:4")
        + "TopologyPlugin=topology/block\nGresTypes=gpu",
        "topology.conf": "BlockName=rack1 Nodes=n1,n3\nBlockName=rack2 Nodes=n2,n4\nBlockSizes=2",
        "gres.conf": "Name=gpu File=/dev/null,/dev/zero,/dev/random,/dev/urandom",
        "cgroup.conf": "CgroupPlugin=disabled",
    }

"""Runs one workload under stint and then under PyTorch, on the same host or hosts."""

import contextlib
import json
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hosts import Cluster, can_make_hosts
from rows import PEER_PYTHON, Workbench

Workload = Mapping[str, float]
Samples = dict[str, list[float]]  # Seconds, by the name of what was timed.


class Contest(NamedTuple):
    ours: Samples
    theirs: Samples


class LimitedLinks(Cluster):
    """One rank on each host. A host's link to the switch has that rate each way, or no limit."""

    def __init__(self, count: int, megabits: int | None, run_dir: Path, program: str) -> None:
        if not can_make_hosts():
            raise RuntimeError("emulated hosts need root or user namespaces, and nftables")
        self.megabits = megabits
        super().__init__(count, run_dir, f"-n {count} --min {count} --processes 1", program)

    def launch(self, name: str) -> None:
        if self.megabits:
            bucket = f"root tbf rate {self.megabits}mbit burst {self.megabits * 125} latency 50ms"
            self.hosts[name].run("tc", f"qdisc replace dev eth0 {bucket}")
            self.switch.run("tc", f"qdisc replace dev {name} {bucket}")
        super().launch(name)


def samples_in(output: str) -> Samples:
    (line,) = (each for each in output.splitlines() if each.startswith("{"))
    samples: Samples = json.loads(line)
    return samples


def program_for(work: Workload) -> str:
    return "parallel_bench " + shlex.quote(json.dumps(work))


def run_peer(folder: Path, work: Workload, hosts: Sequence[Sequence[str]], device: str) -> Samples:
    """`hosts` has the command through which each rank is started."""
    script = [PEER_PYTHON, str(Path(__file__).with_name("peer.py")), str(folder / "store")]
    env = os.environ | {"GLOO_SOCKET_IFNAME": device, "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, enter in enumerate(hosts):
            command = [*enter, *script, str(rank), str(len(hosts)), json.dumps(work)]
            process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [each.communicate(timeout=300)[0] for each in ranks]
        if any(each.returncode != 0 for each in ranks):
            raise RuntimeError("a rank of PyTorch's failed")
    return samples_in(outputs[0])


def within_a_host(bench: Workbench, ranks: int, work: Workload) -> Contest:
    ours = samples_in(bench.finished_job(f"-n {ranks}", program_for(work)).output)
    return Contest(ours, run_peer(bench.folder(), work, [[]] * ranks, "lo"))


def between_hosts(bench: Workbench, ranks: int, work: Workload, megabits: int | None) -> Contest:
    with LimitedLinks(ranks, megabits, bench.folder(), program_for(work)) as cluster:
        if any(job.wait() != 0 for job in cluster.jobs.values()):
            raise RuntimeError("parallel_bench failed")
        hosts = [each.enter for each in cluster.hosts.values()]
        return Contest(samples_in(cluster.output), run_peer(bench.folder(), work, hosts, "eth0"))

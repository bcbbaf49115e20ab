"""Hosts in network namespaces of their own, on one switch. The tests use it too."""

import contextlib
import subprocess
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Self

from stint_job import Job


def can_make_hosts() -> bool:
    probe = ["unshare", "--net", "nft", "add", "table", "inet", "probe"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


class Namespace:
    """It lasts while its keeper does, which ends when this process closes its input."""

    def __init__(self) -> None:
        self.keeper = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        path = Path(f"/proc/{self.keeper.pid}/ns/net")
        while path.readlink() == Path("/proc/self/ns/net").readlink():
            time.sleep(0.005)
        self.enter = ["nsenter", f"--net={path}"]

    def run(self, program: str, script: str) -> None:
        flag = "-batch" if program == "ip" else "-f"
        subprocess.run([*self.enter, program, flag, "-"], input=script, text=True, check=True)


class Cluster:
    """Each host runs one launcher of the same job. Leaving its `with` block ends them all."""

    def __init__(
        self,
        count: int,
        run_dir: Path,
        options: str,
        program: str,
        env: Mapping[str, object] | None = None,
    ) -> None:
        self.run_dir, self.options, self.program, self.env = run_dir, options, program, env or {}
        self.switch = Namespace()
        self.switch.run("ip", "link add name switch up type bridge")
        self.hosts = {f"host{i + 1}": Namespace() for i in range(count)}
        self.addresses = {name: f"192.0.2.{i + 1}" for i, name in enumerate(self.hosts)}
        self.jobs: dict[str, Job] = {}
        self.earlier_output = ""
        for name, host in self.hosts.items():
            cable = f"type veth peer name eth0 netns {host.keeper.pid}"
            self.switch.run("ip", f"link add name {name} up master switch {cable}")
            host.run(
                "ip",
                f"link set lo up\nlink set eth0 up\naddr add {self.addresses[name]}/24 dev eth0",
            )
        for name in self.hosts:
            self.launch(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        with contextlib.ExitStack() as stack:
            for each in (self.switch, *self.hosts.values()):
                stack.enter_context(each.keeper)
            for job in self.jobs.values():
                stack.callback(job.kill_everything)
        if error is not None:
            print(self.output[-20000:])

    @property
    def output(self) -> str:
        return self.earlier_output + "".join(job.output for job in self.jobs.values())

    def launch(self, name: str) -> None:
        if name in self.jobs:
            self.earlier_output += self.jobs[name].output
        self.jobs[name] = Job(
            self.run_dir,
            f"{self.options} --address {self.addresses[name]}",
            self.program,
            {**self.env, "STINT_HOST": name},
            self.hosts[name].enter,
        )

    def partition(self, side: Iterable[str]) -> None:
        """Packets between those hosts and the others vanish. An empty side heals the network."""
        inside = set(side)
        for name, host in self.hosts.items():
            beyond = (self.addresses[o] for o in self.hosts if (o in inside) != (name in inside))
            rules = "".join(f"ip saddr {address} drop; " for address in beyond)
            chain = f"chain input {{ type filter hook input priority 0; {rules}}}"
            host.run("nft", f"flush ruleset\ntable inet cut {{ {chain}; }}\n")

    def cut_power(self, name: str) -> None:
        """Its launcher, processes and memory are gone, and no peer is told."""
        self.partition([name])
        self.jobs[name].kill_everything()

"""Hosts in network namespaces of their own, on one switch or in racks. The tests use it too."""

import contextlib
import json
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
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
        flag = "-f" if program == "nft" else "-batch"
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
        self.make_switches()
        self.hosts = {f"host{i + 1}": Namespace() for i in range(count)}
        self.addresses = {name: f"192.0.2.{i + 1}" for i, name in enumerate(self.hosts)}
        self.jobs: dict[str, Job] = {}
        self.earlier_output = ""
        self.limited: set[tuple[str, str]] = set()
        for name, host in self.hosts.items():
            cable = f"type veth peer name eth0 netns {host.keeper.pid}"
            self.switch.run("ip", f"link add name {name} up master {self.switch_of(name)} {cable}")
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

    def make_switches(self) -> None:
        self.switch.run("ip", "link add name switch up type bridge")

    def switch_of(self, name: str) -> str:
        return "switch"

    def env_of(self, name: str) -> dict[str, object]:
        return {**self.env, "STINT_HOST": name}

    def launch(self, name: str) -> None:
        if name in self.jobs:
            self.earlier_output += self.jobs[name].output
        self.jobs[name] = Job(
            self.run_dir,
            f"{self.options} --address {self.addresses[name]}",
            self.program,
            self.env_of(name),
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

    def cut_link(self, one: str, other: str) -> None:
        """Packets between those two hosts vanish, until `partition` heals the network."""
        for name, peer in ((one, other), (other, one)):
            rule = f"type filter hook input priority 0; ip saddr {self.addresses[peer]} drop;"
            self.hosts[name].run("nft", f"table inet cut {{ chain input {{ {rule} }}; }}\n")

    def limit_path(self, one: str, other: str, megabits: float) -> None:
        """To that many a second in each direction between those two hosts."""
        for name, peer in ((one, other), (other, one)):
            flow = f"1:{list(self.hosts).index(peer) + 1}"
            shape = f"htb rate {megabits}mbit burst 16k cburst 16k quantum 16000"
            script = f"class replace dev eth0 parent 1: classid {flow} {shape}\n"
            if not any(source == name for source, _ in self.limited):
                script = f"qdisc add dev eth0 root handle 1: htb\n{script}"
            if (name, peer) not in self.limited:
                match = f"u32 match ip dst {self.addresses[peer]} flowid {flow}"
                script += f"filter add dev eth0 parent 1: protocol ip {match}\n"
            self.limited.add((name, peer))
            self.hosts[name].run("tc", script)

    def limit_port(self, name: str, megabits: float) -> None:
        """To that many a second for all that the host receives."""
        bucket = f"tbf rate {megabits}mbit burst 16k latency 500ms"
        self.switch.run("tc", f"qdisc replace dev {name} root {bucket}\n")

    def cut_power(self, name: str) -> None:
        """Its launcher, processes and memory are gone, and no peer is told."""
        self.partition([name])
        self.jobs[name].kill_everything()


class TwoRacks(Cluster):
    """Each rack has a switch, and one link of limited rate joins the two.

    `racks` has 1 or 2 for each host. With `told`, a host learns its rack as it would from Slurm.
    """

    def __init__(
        self,
        racks: Sequence[int],
        megabits: int,
        run_dir: Path,
        options: str,
        program: str,
        env: Mapping[str, object] | None = None,
        told: bool = True,
    ) -> None:
        if not can_make_hosts():
            raise RuntimeError("emulated racks need root or user namespaces, and nftables")
        self.racks = {f"host{i + 1}": f"rack{rack}" for i, rack in enumerate(racks)}
        self.megabits, self.told = megabits, told
        super().__init__(len(racks), run_dir, options, program, env)

    def make_switches(self) -> None:
        self.switch.run("ip", "link add name uplink1 type veth peer name uplink2")
        for rack in (1, 2):
            self.switch.run("ip", f"link add name rack{rack} up type bridge")
            self.switch.run("ip", f"link set uplink{rack} up master rack{rack}")
        self.limit_link(self.megabits)

    def switch_of(self, name: str) -> str:
        return self.racks[name]

    def env_of(self, name: str) -> dict[str, object]:
        place = {
            "SLURM_TOPOLOGY_ADDR": f"{self.racks[name]}.{name}" if self.told else name,
            "SLURM_TOPOLOGY_ADDR_PATTERN": "block.node" if self.told else "node",
        }
        return {**super().env_of(name), **place}

    def limit_link(self, megabits: int) -> None:
        """To that many a second in each direction, in bursts of at most a millisecond's worth."""
        self.megabits = megabits
        bucket = f"tbf rate {megabits}mbit burst {megabits * 125} latency 50ms"
        self.switch.run("tc", "".join(f"qdisc replace dev uplink{i} root {bucket}\n" for i in "12"))

    def bytes_between_racks(self) -> int:
        """So far, in both directions together."""
        command = [*self.switch.enter, "tc", "-json", "-statistics", "qdisc", "show"]
        queues = json.loads(subprocess.check_output(command))
        return sum(each["bytes"] for each in queues if each["kind"] == "tbf")

"""The fabric reader against the real ibnetdiscover, on a fabric that ibsim simulates."""

import os
import shutil
import subprocess
import time
import uuid
from collections import defaultdict
from itertools import product

import pytest

from support import stint_json

PATH = f"{os.environ['PATH']}:/usr/sbin"
UNITS, HOSTS, RAILS, SPINES = range(2), range(3), range(2), range(2)

pytestmark = pytest.mark.skipif(
    not all(shutil.which(name, path=PATH) for name in ["ibsim", "ibsim-run", "ibnetdiscover"]),
    reason="ibsim-utils or infiniband-diags is not installed",
)


def net_file():
    """Two units of three hosts on two rails. Each leaf has two cables to each of two spines."""
    ports = defaultdict(list)

    def cable(a, b):
        ports[a].append(f'"{b}"[{len(ports[b]) + 1}]')
        ports[b].append(f'"{a}"[{len(ports[a])}]')

    for unit, rail in product(UNITS, RAILS):
        for host in HOSTS:
            cable(f"u{unit}n{host} mlx5_{rail}", f"u{unit}leaf{rail}")
        for spine in [*SPINES, *SPINES]:
            cable(f"u{unit}leaf{rail}", f"spine{spine}")
    return "\n".join(
        f'{"Hca" if " " in name else "Switch"} {len(peers)} "{name}"\n'
        + "".join(f"[{port}] {peer}\n" for port, peer in enumerate(peers, 1))
        for name, peers in ports.items()
    )


class Fabric:
    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {"PATH": PATH, "IBSIM_SOCKNAME": uuid.uuid4().hex[:12]}
        (folder / "net").write_text(net_file())
        self.simulator = subprocess.Popen(
            ["ibsim", "-s", "net"], cwd=folder, env=self.env, stdin=subprocess.PIPE, text=True
        )

    def tell(self, command):
        print(command, file=self.simulator.stdin, flush=True)

    def discover(self, *options, until=lambda _: True):
        """Asks again while the simulator starts, or has yet to act on a command."""
        command = ["ibsim-run", "ibnetdiscover", *options]
        deadline = time.monotonic() + 120
        while True:
            done = subprocess.run(
                command,
                cwd=self.folder,
                env=self.env,
                capture_output=True,
                timeout=120,
                check=False,
            )
            if done.returncode == 0:
                (self.folder / "printed").write_bytes(done.stdout)
                whole = stint_json("topo", self.folder / "printed")
                if until(whole):
                    return whole
            assert time.monotonic() < deadline, done.stderr


@pytest.fixture
def fabric(tmp_path):
    running = Fabric(tmp_path)
    with running.simulator:
        yield running
        running.simulator.kill()


def paths(whole):
    return {host["name"]: host["switches"] for host in whole["hosts"]}


def test_a_rail_optimised_fabric_is_read_as_it_is_cabled(fabric):
    whole = fabric.discover()
    assert paths(whole) == {
        f"u{unit}n{host}": ["spine[0-1]", f"u{unit}leaf[0-1]"]
        for unit, host in product(UNITS, HOSTS)
    }
    for host in whole["hosts"]:
        leaves = {nic["name"]: nic["leaf_switch"] for nic in host["nics"]}
        assert leaves == {f"mlx5_{rail}": f"{host['name'][:2]}leaf{rail}" for rail in RAILS}
    nics = [nic for host in whole["hosts"] for nic in host["nics"]]
    assert len({nic["guid"] for nic in nics}) == 12
    # ibsim's links are 4xSDR, and no subnet manager has brought them up.
    assert {(nic["gbit_per_s"], nic["is_active"]) for nic in nics} == {(10, False)}
    assert whole["switches"][2]["neighbours"] == ["spine0", "spine0", "spine1", "spine1"]
    assert fabric.discover("--grouping") == whole
    assert fabric.discover("--full") == whole


def test_a_host_that_has_lost_a_rail_keeps_its_place(fabric):
    before = fabric.discover()
    fabric.tell('Unlink "u1leaf0"[2]')
    after = fabric.discover(until=lambda whole: whole["summary"]["nics"] == 11)
    assert [nic["leaf_switch"] for nic in after["hosts"][4]["nics"]] == ["u1leaf1"]
    assert paths(after) == paths(before)

"""How long `stint topo` takes over 25,002 hosts, in each format that names many."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from rows import Row, spread
from stint_job import BIN

RACKS, TRAYS, RAILS = range(1389), range(18), range(4)
RACKS_IN_A_POD = 32
PODS = range(-(-len(RACKS) // RACKS_IN_A_POD))


def racks_of(pod: int) -> range:
    return RACKS[pod * RACKS_IN_A_POD :][:RACKS_IN_A_POD]


def topology_conf() -> Iterator[str]:
    for rack in RACKS:
        yield f"SwitchName=leaf{rack} Nodes=r{rack}-t[0-17]"
        yield f"BlockName=rack{rack} Nodes=r{rack}-t[0-17]"
    for pod in PODS:
        yield f"SwitchName=spine{pod} Switches=leaf[{racks_of(pod)[0]}-{racks_of(pod)[-1]}]"
    yield f"SwitchName=core Switches=spine[0-{PODS[-1]}]"


def ibnetdiscover() -> Iterator[str]:
    """Four rails and three levels, with as many cables up from each switch as down."""
    ports: dict[str, list[str]] = {}

    def cable(a: str, b: str) -> None:
        for near, far in ((a, b), (b, a)):
            lines = ports.setdefault(near, [])
            lines.append(f'[{len(lines) + 1}]\t"S-{far}"[1]\t\t# "{far}" lid 1 4xNDR')

    for guid, (rack, tray, rail) in enumerate(product(RACKS, TRAYS, RAILS)):
        leaf, name = f"leaf{rack}-{rail}", f"r{rack}-t{tray} mlx5_{rail}"
        yield f'Ca\t1 "H-{guid:016x}"\t\t# "{name}"'
        yield f'[1]({guid:x})\t"S-{leaf}"[{tray + 1}]\t\t# lid 1 lmc 0 "{leaf}" lid 1 4xNDR\n'
        line = f'[{tray + 1}]\t"H-{guid:016x}"[1]({guid:x})\t\t# "{name}" lid 1 4xNDR'
        ports.setdefault(leaf, []).append(line)
    for pod, rail, plane in product(PODS, RAILS, TRAYS):
        for i, rack in enumerate(racks_of(pod)):
            cable(f"spine{pod}-{rail}-{plane}", f"leaf{rack}-{rail}")
            cable(f"spine{pod}-{rail}-{plane}", f"core{rail}-{plane}-{i}")
    for name, lines in ports.items():
        yield "\n".join([f'Switch\t64 "S-{name}"\t\t# "{name}" lid 1 lmc 0', *lines, ""])


def kubernetes_nodes() -> Iterator[str]:
    def node(rack: int, tray: int) -> object:
        labels = {"nvidia.com/gpu.clique": f"{rack}.1", "fabric.topograph.run/tier-0": f"l{rack}"}
        metadata = {"name": f"r{rack}-t{tray}", "labels": labels}
        return {"metadata": metadata, "status": {"capacity": {"nvidia.com/gpu": "4"}}}

    yield json.dumps({"items": [node(*each) for each in product(RACKS, TRAYS)]}, indent=4)


def measure(what: str, argument: str, rounds: int) -> Row:
    samples = []
    for _ in range(rounds):
        start = time.perf_counter()
        tree = subprocess.check_output([BIN / "stint", "topo", argument], text=True)
        samples.append(time.perf_counter() - start)
        if not tree.startswith(f"{len(RACKS) * len(TRAYS)} hosts"):
            raise RuntimeError(f"{what} was misread: {tree.splitlines()[0]}")
    is_fast = sorted(samples)[rounds // 2] < 1
    return Row(what, spread(samples, "ms", 1000), target="under 1 s", met=is_fast)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    rows = [measure("a model", f"gb200-nvl72:{len(RACKS)}", rounds)]
    with tempfile.TemporaryDirectory() as scratch:
        for write in (topology_conf, ibnetdiscover, kubernetes_nodes):
            path = Path(scratch) / write.__name__
            size = path.write_text("\n".join(write()))
            rows.append(measure(f"{path.name}, {size / 1e6:.1f} MB", str(path), rounds))
    print(*rows, sep="\n")
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())

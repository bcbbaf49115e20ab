"""The real libibverbs and a real kernel, in a QEMU guest with Soft-RoCE and three NUMA nodes."""

import json
import shutil
import subprocess

import pytest

from etcd_cluster import CACHE
from probe import PROBE, each, unknown
from stint_job import BIN

GUEST = CACHE / "stint/guest"
ODD_NAME = "fabric-B.7"

pytestmark = pytest.mark.skipif(
    not (GUEST / "vmlinuz").exists(), reason="there is no guest; tests/run fetches it on x86-64"
)

INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /*.ko; do insmod $module; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc; mount -t sysfs sys /host/sys; mount -t devtmpfs dev /host/dev
chroot /host /bin/sh -ec "$(cat /script)"
poweroff -f
"""

SCRIPT = f"""
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
show() {{ name=$1; shift; echo; echo "@$name $("$@")"; }}
await() {{ until grep -q $2 /sys/class/infiniband/$1/ports/1/state; do sleep 0.1; done; }}
add() {{
  ip link add $2 address $3 type dummy
  ip link set $2 up
  ip address add $4/24 dev $2
  rdma link add $1 type rxe netdev $2
  await $1 ACTIVE
}}
ip link set lo up
mount -t tmpfs scratch /run
add rxe0 d0 02:00:00:00:00:01 192.0.2.1
add {ODD_NAME} d1 02:00:00:00:00:02 198.51.100.1
show rate cut -d" " -f1 /sys/class/infiniband/rxe0/ports/1/rate
show up {PROBE} 2 1
show check {BIN}/stint check --json
STINT_RUN_DIR=/run STINT_MONITOR_INTERVAL=0.2 STINT_HEARTBEAT_TIMEOUT=600 \\
  {BIN}/paced_job --steps 1000000 --step-ms 200 --state-mib 1 &
logged() {{ for _ in $(seq 240); do grep -sh $1 /run/events/* && break; sleep 0.5; done; }}
logged '"step":5,'
ip link set d1 down
show event logged rdma_event
kill -KILL $! || true # A job whose port is down leaves by itself, and may have gone by now.
ip link set d1 up
await {ODD_NAME} ACTIVE
ip link set d0 down
await rxe0 DOWN
show down taskset -c 0 {PROBE} 2 1
rm /dev/infiniband/uverbs1
show withheld {PROBE}
"""

# Node 2 has memory and a NIC but no CPU. The other NIC is on the root bus, which has no node.
MACHINE = """
-accel tcg,thread=single -machine q35 -smp 2,sockets=2 -m 768 -nic none -vga none -display none
-monitor none -serial stdio -no-reboot
-object memory-backend-ram,id=m0,size=256M -numa node,nodeid=0,cpus=0,memdev=m0
-object memory-backend-ram,id=m1,size=256M -numa node,nodeid=1,cpus=1,memdev=m1
-object memory-backend-ram,id=m2,size=256M -numa node,nodeid=2,memdev=m2
-numa dist,src=0,dst=1,val=40 -numa dist,src=0,dst=2,val=120 -numa dist,src=1,dst=2,val=80
-device pxb-pcie,id=far,bus_nr=64,numa_node=2 -device pcie-root-port,id=root,bus=far,chassis=1
-device e1000e,bus=root,romfile= -device e1000e,bus=pcie.0,addr=9,romfile=
-fsdev local,id=host,path=/,security_model=none,readonly=on,multidevs=remap
-device virtio-9p-pci,bus=pcie.0,fsdev=host,mount_tag=host
"""


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    root = tmp_path_factory.mktemp("guest") / "root"
    shutil.copytree(GUEST / "initrd", root)
    (root / "script").write_text(SCRIPT)
    (root / "init").write_text(INIT)
    (root / "init").chmod(0o755)
    subprocess.run("find . | cpio --quiet -o -H newc >../initrd", shell=True, cwd=root, check=True)
    boot = ["-kernel", GUEST / "vmlinuz", "-initrd", root.parent / "initrd"]
    boot += ["-append", "console=ttyS0 loglevel=1 panic=-1 no_timer_check mitigations=off"]
    console = subprocess.check_output(
        ["qemu-system-x86_64", *MACHINE.split(), *boot],
        stdin=subprocess.DEVNULL,
        text=True,
        errors="replace",
        timeout=1200,
    )
    shown_names = ["rate", "up", "check", "event", "down", "withheld"]
    pairs = [line[1:].split(" ", 1) for line in console.splitlines() if line.startswith("@")]
    assert [name for name, text in pairs if text] == shown_names, console
    return {name: json.loads(text) for name, text in pairs}


def ports(host):
    return {nic["name"]: nic for nic in host["nics"] if nic["layer"] == "roce"}


def test_ports_are_found_whatever_their_names(shown):
    found = ports(shown["up"])
    assert list(found) == [ODD_NAME, "rxe0"]
    for port in found.values():
        assert (port["port"], port["active"], port["gbit"]) == (1, True, shown["rate"])
        assert (port["address"], port["node"]) == ("", None)
    assert each(found.values(), "guid") == ["000000fffe000002", "000000fffe000001"]
    assert unknown(shown["up"], "libibverbs") == ""
    assert each(shown["up"]["ranks"], "nics") == [[ODD_NAME], ["rxe0"]]


def test_a_port_that_is_down_is_listed_and_not_chosen(shown):
    port = ports(shown["down"])["rxe0"]
    assert (port["active"], port["gbit"]) == (False, None)
    assert each(shown["down"]["ranks"], "nics") == [[ODD_NAME], [ODD_NAME]]


def test_a_device_without_its_file_is_left_out(shown):
    assert list(ports(shown["withheld"])) == ["rxe0"]


def test_nodes_without_cpus_and_devices_without_nodes(shown):
    host = shown["up"]
    assert each(host["nodes"], "cpus") == [[0], [1], []]
    assert host["nodes"][2]["distances"] == [120, 80, 10]
    adapters = [(nic["address"], nic["node"], nic["bridges"]) for nic in host["nics"][2:]]
    assert adapters == [("0000:00:09.0", None, []), ("0000:41:00.0", 2, ["0000:40:00.0"])]


def test_cpus_and_memory_are_bound_within_what_was_given(shown):
    assert shown["up"]["applied"] == {
        "main": {"cpus": [1], "policy": "prefer:1"},
        "later": {"cpus": [1], "policy": "prefer:1"},
        "earlier": {"cpus": [1], "policy": "default"},
    }
    assert list(shown["down"]["applied"].values()) == [{"cpus": [0], "policy": "default"}] * 3


def test_a_verbs_write_goes_through_each_port(shown):
    [write] = [row for row in shown["check"] if row["name"] == "rdma_write"]
    assert (write["status"], write["detail"].count("writes to itself")) == ("pass", 2)


def test_a_sound_kernels_log_has_no_finding(shown):
    assert [row["status"] for row in shown["check"] if row["name"] == "kernel_log"] == ["pass"]


def test_a_job_hears_of_a_link_that_is_lost(shown):
    assert shown["event"]["evidence"] == f"{ODD_NAME} lost the link of a port"

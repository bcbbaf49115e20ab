"""Connections that are not a member's, made to the ports of a job that this test has started."""

import contextlib
import random
import resource
import socket
import struct
import subprocess
from collections import Counter
from pathlib import Path

from support import Job, paced, pids, steps


def listening_ports(pid):
    links = set()
    for each in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            links.add(str(each.readlink()))
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return [int(r[1][-4:], 16) for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in links]


def is_dropped(connection):
    connection.settimeout(60)
    with connection, contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


def send_over_tls(port, secret, data):
    """Returns once the other end has closed the connection."""
    key = subprocess.check_output(["sha256sum"], input=secret.strip()).split()[0].decode()
    command = ["openssl", "s_client", "-quiet", "-psk", key, "-connect", f"127.0.0.1:{port}"]
    subprocess.run(command, input=data, capture_output=True, timeout=60, check=False)


def frame(data):
    return struct.pack("<I", len(data)) + data


def test_strangers_are_dropped_and_logged_and_disturb_nothing(tmp_path):
    with Job(tmp_path, "-n 2", paced(10**8)) as job:
        first = job.wait_for_training(2)
        ports = listening_ports(first["coordinator_pid"])
        assert len(ports) == 3  # Control, state and collectives.
        silent = [socket.create_connection(("127.0.0.1", port)) for port in ports]
        for port in ports:
            noisy = socket.create_connection(("127.0.0.1", port))
            noisy.sendall(random.Random(port).randbytes(2000))
            assert is_dropped(noisy)
            send_over_tls(port, b"not the job's secret", frame(b"hello"))
            send_over_tls(port, (tmp_path / "secret").read_bytes(), struct.pack("<I", 1 << 31))
        assert all(map(is_dropped, silent))
        job.wait_for(lambda: len(job.events("rejected")) == 12)
        last = job.wait_for_training(2, step=max(steps(tmp_path)) + 10)
    assert (last, job.events("fault")) == (first, [])
    causes = Counter(each["cause"].partition(" (")[0] for each in job.events("rejected"))
    assert causes == {
        "it said nothing": 3,
        "TLS failed": 4,
        "oversized frame": 2,
        "it does not have the communicator's token": 3,
    }


def test_a_crowd_that_says_nothing_cannot_use_up_the_descriptors(tmp_path):
    with (
        Job(tmp_path, "-n 2", paced(10**8, "--checkpoint-every 10")) as job,
        contextlib.ExitStack() as crowd,
    ):
        first = job.wait_for_training(2)
        resource.prlimit(first["coordinator_pid"], resource.RLIMIT_NOFILE, (600, 600))
        for port in listening_ports(first["coordinator_pid"]) * 300:
            crowd.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert job.wait_for_training(2, step=max(steps(tmp_path)) + 300) == first
    assert "failed" not in {each["status"] for each in job.events("checkpoint")}


def test_a_process_with_another_secret_is_told_so_and_disturbs_nothing(tmp_path):
    (tmp_path / "guess").write_text("not the job's secret")
    with Job(tmp_path / "run", "-n 2", paced(10**8)) as job:
        first = job.wait_for_training(2)
        options = f"-n 1 --no-respawn --secret-file {tmp_path / 'guess'}"
        with Job(tmp_path / "run", options, paced(10**8), {"STINT_REGROUP_TIMEOUT": 2}) as stranger:
            assert stranger.wait() == 1
        assert "secrets may differ" in stranger.output
        assert pids(job.wait_for_training(2, step=max(steps(tmp_path / "run")) + 10)) == pids(first)
    assert job.events("rejected")
    assert len(job.events("generation")) == 1

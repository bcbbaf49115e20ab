"""Where a job's processes listen, on hosts in network namespaces."""

import time

import pytest

from hosts import Cluster, can_make_hosts
from stint_job import Job
from support import each_step_once, paced

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="it needs root, and nftables")

# As on Debian, the host's name resolves to loopback.
NAMED_LOOPBACK = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]
PYXIS = {
    "SLURM_STEP_NUM_TASKS": 2,
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_LOCALID": 0,
    "WORLD_SIZE": 2,
    "LOCAL_RANK": 0,
}


class WithoutAddresses(Cluster):
    def launch(self, name):
        """Left to `start`, so that a test can change the hosts first."""

    def start(self):
        for index, (name, host) in enumerate(self.hosts.items()):
            ranks = {"SLURM_PROCID": index, "RANK": index} if self.env else {}
            wrapper = [*host.enter, *NAMED_LOOPBACK]
            env = self.env_of(name) | ranks
            self.jobs[name] = Job(self.run_dir, self.options, self.program, env, wrapper)
        return [job.wait() for job in self.jobs.values()]

    def add_bridges(self):
        for host in self.hosts.values():
            bridge = "link add name docker0 up type bridge\naddr add 198.51.100.1/24 dev docker0"
            host.run("ip", bridge)


def trained_together(cluster):
    sizes = [len(each["members"]) for each in cluster.jobs["host1"].events("generation")]
    return sizes == [2] and each_step_once(cluster.run_dir, 10)


@pytest.mark.parametrize(
    ("options", "env"),
    [("-n 2", PYXIS), ("-n 2 --processes 1 --address auto", {})],
)
def test_hosts_find_each_other_although_their_names_resolve_to_loopback(tmp_path, options, env):
    with WithoutAddresses(2, tmp_path, options, paced(10), env) as cluster:
        assert cluster.start() == [0, 0]
        assert trained_together(cluster)


@pytest.mark.parametrize("hint", ["a default route", "an interface", "none"])
def test_of_several_interfaces_the_default_route_or_the_user_chooses(tmp_path, hint):
    options = "-n 2 --address eth0" if hint == "an interface" else "-n 2"
    with WithoutAddresses(2, tmp_path, options, paced(10), PYXIS) as cluster:
        cluster.add_bridges()
        for host in cluster.hosts.values() if hint == "a default route" else ():
            host.run("ip", "route add default dev eth0")
        if hint == "none":
            assert cluster.start() == [2, 2]
            assert "name an interface with --address" in cluster.output
        else:
            assert cluster.start() == [0, 0]
            assert trained_together(cluster)


def test_hosts_that_were_given_no_address_do_not_train_alone(tmp_path):
    with WithoutAddresses(2, tmp_path, "-n 2 --processes 1", paced(10)) as cluster:
        assert cluster.start() == [2, 2]
        assert cluster.output.count("give all of them --address auto") == 2
        assert cluster.jobs["host1"].events("step") == []
        cluster.options += " --address auto"
        assert cluster.start() == [0, 0]


@pytest.mark.parametrize(("age", "status"), [(0, 2), (120, 0)])
def test_the_marker_of_a_killed_launcher_expires(tmp_path, age, status):
    (tmp_path / "loopback").mkdir()
    (tmp_path / "loopback/0123456789abcdef").write_text(str(int(time.time()) - age))
    env = {"STINT_JOIN_TIMEOUT": 1}
    with Job(tmp_path, "-n 2 --min 1 --processes 1", paced(3), env) as job:
        assert job.wait() == status

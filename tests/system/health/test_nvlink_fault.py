"""An NVLink error ruins all processes of a rack, over the doubles of CUDA, NCCL and NVML."""

import contextlib
import time

import pytest

from launchers import hosts_of
from stint_job import BIN, BUILD, ROOT
from support import TINY_GPT, Job, checkpoints, contents, paced, steps, stint, stint_json

pytestmark = pytest.mark.skipif(
    not (BIN / "paced_job_doubles").exists(), reason="CUDA is not installed"
)

HEALTHY = (ROOT / "tests/topology/superchip.smi.xml").read_text()
GPT = f"{TINY_GPT} --steps 100000 --validate-every 100000 --sample 0 --exact"
ENDLESS = paced(10**6)


def asking_for(action):
    return f"<gpu_recovery_action>{action}</gpu_recovery_action>"


def fabric_with(health):
    return HEALTHY.replace("<summary>Healthy</summary>", health)


DRAINING = HEALTHY.replace("<uuid>", asking_for("Drain P2P") + "<xid>94</xid><uuid>")
NEEDS_RESET = HEALTHY.replace("<uuid>", asking_for("Reset") + "<xid>149</xid><uuid>", 1)
PROBING = HEALTHY.replace("Completed", "In Progress")
UNHEALTHY = fabric_with(
    "<summary>Unhealthy</summary><access_timeout_recovery>True</access_timeout_recovery>"
)
REROUTING = fabric_with(
    "<summary>Limited Capacity</summary>"
    "<route_recovery_in_progress>True</route_recovery_in_progress>"
)


class Launcher(Job):
    def command_for(self, program):
        """As with a real driver, CUDA cannot start while a GPU probes its fabric."""
        script = 'grep -q "In Progress" "$NVML_DOUBLE_FILE" && export DOUBLES_DRIVER_ERROR=802'
        return ["sh", "-c", f'{script}; exec "$@"', "-", *super().command_for(program)]


class Racks(contextlib.ExitStack):
    """A job with a launcher on each host. A host's name is its rack's letter and a digit."""

    def __init__(self, folder, hosts, options, program, per_host=1, **env):
        super().__init__()
        self.per_host = per_host
        self.folder, self.run_dir, self.hosts = folder, folder / "run", hosts.split()
        self.launchers = {}
        self.show(HEALTHY, *self.hosts)
        for host in self.hosts:
            (folder / f"{host}.log").touch()
            own = {
                "STINT_HOST": host,
                "STINT_BIND": 0,
                "STINT_KERNEL_LOG": folder / "unreadable",
                "LD_LIBRARY_PATH": BUILD / "nvml/current",
                "HWLOC_XMLFILE": ROOT / "tests/topology/superchip.hwloc.xml",
                "NVML_DOUBLE_FILE": folder / host,
                "DOUBLES_FABRIC": folder / f"{host[0]}.down",
            } | {key: str(value).replace("{host}", host) for key, value in env.items()}
            flags = f"--processes {per_host} {options}"
            launcher = Launcher(self.run_dir, flags, program, own, "doubles")
            self.launchers[host] = self.enter_context(launcher)
        self.job = self.launchers[self.hosts[0]]

    def show(self, state, *hosts):
        """Has NVML tell that state on those hosts."""
        for host in hosts:
            (self.folder / "new").write_text(state.replace("0123abcd", f"0123abc{host[0]}"))
            (self.folder / "new").replace(self.folder / host)

    def log_xid(self, report):
        """In the kernel's log of every host, for both of its GPUs."""
        for host in self.hosts:
            with (self.folder / f"{host}.log").open("a") as log:
                log.writelines(
                    f"NVRM: Xid (PCI:{gpu}:01:00): {report}\n" for gpu in ("0008", "0018")
                )

    def rack(self, letter):
        return [host for host in self.hosts if host[0] == letter]

    def break_fabric(self, letter, state=DRAINING, **others):
        """Returns once all processes of the rack have given up."""
        deaths = len(self.job.events("fatal")) + self.per_host * len(self.rack(letter))
        for host in self.rack(letter):
            self.show(others.get(host, state), host)
        (self.folder / f"{letter}.down").touch()
        self.job.wait_for(lambda: len(self.job.events("fatal")) >= deaths)

    def mend_fabric(self, letter, *hosts):
        (self.folder / f"{letter}.down").unlink(missing_ok=True)
        self.show(HEALTHY, *(hosts or self.rack(letter)))

    def await_waiting(self, *hosts, times=1):
        def all_wait():
            return all(self.launchers[host].output.count("waiting: ") >= times for host in hosts)

        self.job.wait_for(all_wait)

    def stop(self):
        """Gives the last step, once all launchers have succeeded."""
        last = stint_json("ctl", self.run_dir, "stop")["step"]
        assert [each.wait() for each in self.launchers.values()] == [0] * len(self.hosts)
        return last

    def step(self):
        return max(steps(self.run_dir), default=0)

    def sources(self):
        return [each["source"] for each in self.job.events("restore")]

    def quarantined(self):
        return stint_json("status", self.run_dir)["quarantined"]


def exported(run_dir, step):
    out = run_dir.with_suffix(".export")
    assert stint("checkpoint", "export", dict(checkpoints(run_dir))[step], out).returncode == 0
    return contents(out)


def undisturbed(folder, step):
    program = f"{GPT} --checkpoint-every {step}"
    with Job(
        folder / "undisturbed", "-n 1 --keep-checkpoints 1000", program, backend="doubles"
    ) as job:
        job.wait_for(lambda: any(e["status"] == "durable" for e in job.events("checkpoint")))
    return exported(job.run_dir, step)


@pytest.mark.parametrize(
    ("hosts", "flags", "source"),
    [
        ("a0 a1 a2", "", "snapshot"),
        ("a0 a1 a2", "--zero", "snapshot"),
        ("a0 a1 b0 b1", "", "peers"),
        ("a0 a1 b0 b1", "--zero", "snapshot"),
    ],
)
def test_the_job_comes_back_with_the_right_weights(tmp_path, hosts, flags, source):
    size = len(hosts.split())
    with Racks(tmp_path, hosts, f"-n {size}", f"{GPT} --checkpoint-every 0 {flags}") as racks:
        first = racks.job.wait_for_training(size, step=5)
        racks.break_fabric("a")
        racks.await_waiting(*racks.rack("a"))
        for state in (PROBING, UNHEALTHY, REROUTING):
            racks.show(state, *racks.rack("a"))
            time.sleep(0.3)  # So that the replacements see each.
        assert len(racks.job.events("admission")) == size
        racks.mend_fabric("a")
        racks.job.wait_for_training(size, after=first["generation"])
        last = racks.stop()
    assert source in racks.sources()
    assert set(racks.sources()[1:]) <= {source, "peers", "own memory"}
    assert racks.job.events("quarantine") + racks.job.events("damage") == []
    assert exported(racks.run_dir, last) == undisturbed(tmp_path, last)


@pytest.mark.parametrize("at_first", [NEEDS_RESET, DRAINING], ids=["at once", "after the drain"])
def test_only_the_host_whose_gpu_needs_a_reset_is_evicted(tmp_path, at_first):
    program = f"{GPT} --checkpoint-every 0 --zero"
    with Racks(tmp_path, "a0 a1 a2", "-n 3", program, STINT_JOIN_TIMEOUT=3) as racks:
        first = racks.job.wait_for_training(3, step=5)
        racks.break_fabric("a", a1=at_first)
        racks.await_waiting(*racks.hosts)
        racks.show(NEEDS_RESET, "a1")
        racks.mend_fabric("a", "a0", "a2")
        healed = racks.job.wait_for_training(2, after=first["generation"])
        racks.job.wait_for(racks.quarantined)
        last = stint_json("ctl", racks.run_dir, "stop")["step"]
        assert racks.job.wait() == 0
    assert racks.quarantined() == ["a1"]
    assert hosts_of(healed) == ["a0", "a2"]
    assert racks.sources()[-1] == "snapshot"
    assert exported(racks.run_dir, last) == undisturbed(tmp_path, last)


def test_a_fault_that_recurs_uses_up_no_restarts(tmp_path):
    """With so large a state, a snapshot is being copied at nearly every moment."""
    program = "paced_job --steps 1000000 --step-ms 1 --state-mib 32"
    env = {"STINT_KERNEL_LOG": tmp_path / "{host}.log", "STINT_MONITOR_INTERVAL": 1000}
    with Racks(tmp_path, "a0 a1", "-n 4", program, per_host=2, **env) as racks:
        for fault in range(1, 5):
            racks.job.wait_for_training(4, step=racks.step() + 5)
            racks.log_xid("94, Contained")
            racks.break_fabric("a", PROBING)
            racks.await_waiting(*racks.hosts, times=fault)
            racks.mend_fabric("a")
        racks.job.wait_for_training(4, step=racks.step() + 5)
        racks.stop()
    xids = [each["remedy"] for each in racks.job.events("finding") if each["check"] == "xid"]
    assert xids == ["restart"] * 16
    assert racks.sources() == ["initial values", *["snapshot"] * 4]
    assert racks.job.events("damage") + racks.job.events("warning") == []


@pytest.mark.parametrize(
    ("state", "ranks"), [(PROBING, 4), (UNHEALTHY, 2)], ids=["ranks", "spares"]
)
def test_hosts_that_recover_after_the_join_timeout_are_waited_for(tmp_path, state, ranks):
    """The first hosts hold only a part of the snapshot or, as former spares, none."""
    options = f"-n {ranks} --checks none --heartbeat-timeout 4"
    with Racks(tmp_path, "a0 a1 a2 a3", options, ENDLESS, STINT_JOIN_TIMEOUT=1) as racks:
        first = racks.job.wait_for_training(ranks, step=5)
        late = hosts_of(first)[:3]
        early = sorted(set(racks.hosts) - set(late))
        racks.show(state, *racks.hosts)
        (tmp_path / "a.down").touch()
        racks.await_waiting(*racks.hosts)
        racks.mend_fabric("a", *early)
        racks.job.wait_for(
            lambda: any("snapshot" in e["cause"] for e in racks.job.events("waiting"))
        )
        time.sleep(2)  # The join timeout passes.
        racks.mend_fabric("a")
        racks.job.wait_for(lambda: "snapshot" in racks.sources())
    assert racks.sources().count("initial values") == 1
    assert racks.job.events("quarantine") == []


def test_an_outage_that_nvml_does_not_show_is_sat_out(tmp_path):
    with Racks(tmp_path, "a0 a1", "-n 2 --heartbeat-timeout 2", ENDLESS) as racks:
        racks.job.wait_for_training(2, step=5)
        racks.break_fabric("a", HEALTHY)
        racks.job.wait_for(lambda: len(racks.job.events("generation")) > 12)
        racks.mend_fabric("a")
        racks.job.wait_for(lambda: "snapshot" in racks.sources())


def test_a_fabric_that_never_recovers_leaves_a_checkpoint_and_blames_nobody(tmp_path):
    with Racks(tmp_path, "a0 a1", "-n 2", ENDLESS, STINT_FABRIC_TIMEOUT=3) as racks:
        racks.job.wait_for_training(2, step=20)
        racks.break_fabric("a", UNHEALTHY)
        assert [each.wait() for each in racks.launchers.values()] == [2, 2]
    assert "has an unhealthy fabric" in racks.job.output.splitlines()[-1]
    assert checkpoints(racks.run_dir)[-1][0] >= 10
    assert racks.job.events("quarantine") == []


def test_a_fabric_that_stays_down_on_one_host_evicts_it_at_the_deadline(tmp_path):
    env = {"STINT_FABRIC_TIMEOUT": 1, "STINT_MONITOR_INTERVAL": 0.05}
    with Racks(tmp_path, "a0 a1", "-n 2", ENDLESS, **env) as racks:
        first = racks.job.wait_for_training(2, step=30)
        racks.show(UNHEALTHY, "a1")
        racks.job.wait_for_training(1, after=first["generation"])
        assert racks.quarantined() == ["a1"]
    assert [each["remedy"] for each in racks.job.events("finding")] == ["ignore", "evict"]


@pytest.mark.parametrize(("hosts", "evicted"), [("a0 a1", []), ("a0 b0", ["a0", "b0"])])
def test_a_fatal_xid_on_two_hosts_is_one_event_only_within_a_rack(tmp_path, hosts, evicted):
    env = {"STINT_KERNEL_LOG": tmp_path / "{host}.log", "STINT_MONITOR_INTERVAL": 0.5}
    with Racks(tmp_path, hosts, "-n 2", ENDLESS, **env) as racks:
        racks.job.wait_for_training(2, step=30)
        racks.log_xid("149, NETIR_LINK_EVT Fatal XC0 i0 Link 00")
        racks.job.wait_for(lambda: len(racks.job.events("finding")) == 2)
        racks.job.wait_for(lambda: len(racks.job.events("quarantine")) == len(evicted))
    remedies = {each["remedy"] for each in racks.job.events("finding")}
    assert remedies == {"evict" if evicted else "restart"}
    assert sorted(each["node"] for each in racks.job.events("quarantine")) == evicted

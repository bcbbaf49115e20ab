"""The etcd store against real servers, which are killed, frozen and made to lose replies."""

import json
import os
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from etcd_cluster import (
    Authority,
    Cluster,
    Relay,
    encoded,
    endpoint_of,
    post,
    reserve_port,
    wait_until,
)
from stint_job import BIN
from support import Job, each_step_once, kill, pids, steps

PACED = "paced_job --steps 100000000 --step-ms 20 --state-mib 1"
EVERY_CALL = ["size k", "read k", "list k", "create k v", "replace k v", "append k v", "remove k"]
BRIEFLY = {"STINT_ETCD_TIMEOUT": 0.2}
TWO_CHUNKS = 600_000


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("ETCDCTL_CACERT", "ETCDCTL_CERT", "ETCDCTL_KEY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("STINT_ETCD_TIMEOUT", "60")


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("etcd")) as started:
        yield started


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.revive()
    return shared_cluster


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("stranger"))


@pytest.fixture(scope="module")
def tls_cluster(tmp_path_factory, authority):
    with Cluster(tmp_path_factory.mktemp("etcds"), authority=authority) as started:
        yield started


@pytest.fixture
def prefix():
    return f"/{uuid.uuid4().hex}"


def start_job(folder, url, variables=None):
    (folder / "secret").write_text("a secret of some length")
    options = f"-n 3 --rendezvous {url} --secret-file {folder}/secret"
    return Job(folder / "run", options, PACED, variables)


def swaps_a_head(path, body):
    return path == "/v3/kv/txn" and json.loads(body)["failure"] != []


def test_it_passes_the_conformance_suite(cluster, prefix):
    variables = os.environ | {"STINT_TEST_ETCD": cluster.url(prefix)}
    command = [BIN / "etcd_tests", "--test-suite=etcd_cluster"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    assert cluster.members[0].keys(prefix)


def test_racing_creates_have_one_winner_while_the_leader_is_killed(cluster, prefix, connect):
    clients = [connect(cluster.url(prefix, first=each)) for each in cluster.members * 2]
    sizes = [TWO_CHUNKS if race % 10 == 0 else 1 for race in range(30)]
    leader = cluster.leader()

    def run(rank):
        outcomes = []
        for race, size in enumerate(sizes):
            if (rank, race) == (0, 10):
                leader.kill()
            outcomes.append(clients[rank](f"create race/{race} {rank} {size}"))
        return outcomes

    with ThreadPoolExecutor(len(clients)) as pool:
        by_rank = list(pool.map(run, range(len(clients))))
    assert cluster.leader() is not leader
    for race, outcomes in enumerate(zip(*by_rank, strict=True)):
        assert sorted(outcomes) == ["lost"] * 5 + ["won"]
        assert clients[0](f"read race/{race}") == str(outcomes.index("won")) * sizes[race]


def test_a_frozen_leader_is_passed_over(cluster, prefix, connect):
    leader = cluster.leader()
    client = connect(cluster.url(prefix, first=leader))
    assert client("create before 1") == "won"
    leader.freeze()
    assert client("create after 2") == "won"
    assert client("read before") == "1"


def test_without_a_quorum_calls_fail_until_it_is_back(cluster, prefix, connect):
    survivor, *others = cluster.members
    patient = connect(cluster.url(prefix))
    assert patient("create key value") == "won"
    for each in others:
        each.kill()
    wait_until(lambda: not survivor.leader_id())
    hasty = connect(cluster.url(prefix), {"STINT_ETCD_TIMEOUT": 2})
    for command in ("read key", "create other value"):
        failure = hasty(command)
        assert failure.startswith("storage_error: no etcd endpoint answered within 2 s")
        assert f"{survivor.endpoint}: it has no leader, so it is in no quorum" in failure
    cluster.revive()
    assert patient("read key") == "value"


@pytest.mark.parametrize("size", [1, TWO_CHUNKS])
@pytest.mark.parametrize(
    ("verb", "meanwhile", "answer", "stays"),
    [
        ("create", "size key", "won", "a"),
        ("create", "replace key b {size}", "won", "b"),
        ("replace", "size key", "done", "a"),
        ("append", "size key", "done", "a"),
    ],
)
def test_a_write_whose_reply_is_lost_counts_once(
    cluster, prefix, connect, size, verb, meanwhile, answer, stays
):
    member, other, dropped = cluster.members[0], connect(cluster.url(prefix)), []

    def lose_the_reply(path, body):
        reply = post(member.endpoint, path, body)
        if not swaps_a_head(path, body):
            return reply
        dropped.append(json.loads(reply[1]).get("succeeded"))
        other(meanwhile.format(size=size))
        return None

    with Relay(lose_the_reply) as relay:
        client = connect(f"etcd://{relay.endpoint},{member.endpoint}{prefix}")
        assert client(f"{verb} key a {size}") == answer
    assert dropped[0]
    assert other("read key") == stays * size


@pytest.mark.parametrize("command", ["replace key old", "append key old", "remove key"])
def test_a_request_that_arrives_late_changes_nothing(cluster, prefix, connect, command):
    member, held = cluster.members[0], []

    def hold_writes(path, body):
        if path == "/v3/kv/range":
            return post(member.endpoint, path, body)
        held.append((path, body))
        return None

    assert connect(cluster.url(prefix))("create key first") == "won"
    with Relay(hold_writes) as relay:
        client = connect(f"etcd://{relay.endpoint},{member.endpoint}{prefix}")
        assert client(command) == "done"
    assert client("replace key new") == "done"
    assert post(member.endpoint, *held[0])[0] == 200
    assert client("read key") == "new"


def test_a_create_whose_chunks_are_removed_under_it_writes_them_again(cluster, prefix, connect):
    member, other, seen = cluster.members[0], connect(cluster.url(prefix)), []

    def remove_before_the_head(path, body):
        if swaps_a_head(path, body) and not seen:
            seen.extend([other("size a/key"), other("remove a")])
        return post(member.endpoint, path, body)

    with Relay(remove_before_the_head) as relay:
        assert connect(f"etcd://{relay.endpoint}{prefix}")(f"create a/key a {TWO_CHUNKS}") == "won"
    assert seen == ["absent", "done"]
    assert other("read a/key") == "a" * TWO_CHUNKS


def test_no_chunk_outlives_its_object(cluster, prefix, connect):
    client, member = connect(cluster.url(prefix)), cluster.members[0]
    for verb, answer in [("create", "won"), ("create", "lost"), ("replace", "done")]:
        assert client(f"{verb} a/key a {TWO_CHUNKS}") == answer
        assert len(member.keys(prefix)) == 3
    assert client("remove a") == "done"
    assert member.keys(prefix) == []


def test_size_and_list_fetch_little_over_one_connection(cluster, prefix, connect):
    assert connect(cluster.url(prefix))("create a/key a 3000000") == "won"
    fetched = []

    def measure(path, body):
        reply = post(cluster.members[0].endpoint, path, body)
        fetched.append(len(reply[1]))
        return reply

    with Relay(measure) as relay:
        client = connect(f"etcd://{relay.endpoint}{prefix}")
        assert [client("size a/key"), client("list a")] == ["3000000", "key"]
    assert fetched[0] < 10_000
    assert fetched[1] < 1000
    assert relay.connections == 1


def test_its_connections_close_on_exec(cluster, prefix, connect):
    client = connect(cluster.url(prefix))
    assert client("size key") == "absent"
    process = Path(f"/proc/{client.process.pid}")
    tcp = {f"socket:[{row.split()[9]}]" for row in (process / "net/tcp").read_text().splitlines()}
    sockets = [fd.name for fd in (process / "fd").iterdir() if str(fd.readlink()) in tcp]
    flags = [int((process / "fdinfo" / fd).read_text().split()[3], 8) for fd in sockets]
    assert {each & os.O_CLOEXEC for each in flags} == {os.O_CLOEXEC}


def test_a_proxy_in_the_environment_is_not_used(cluster, prefix, connect):
    with Relay(lambda *_: (502, b"")) as proxy:
        variables = dict.fromkeys(["http_proxy", "ALL_PROXY"], f"http://{proxy.endpoint}")
        assert connect(cluster.url(prefix), variables)("create key value") == "won"
    assert proxy.connections == 0


def test_damage_is_not_taken_for_absence(cluster, prefix, connect):
    client, member = connect(cluster.url(prefix)), cluster.members[0]
    assert client(f"create key a {TWO_CHUNKS}") == "won"
    member.call("kv/deleterange", key=encoded(member.keys(prefix)[0]))
    member.call("kv/put", key=encoded(f"{prefix}/foreign"), value=encoded("text"))
    assert client("read key") == f"damage_error: {cluster.url(prefix)}/key has lost a chunk"
    assert client("size foreign").endswith("/foreign was not written by stint")


def test_with_no_endpoint_reachable_every_call_fails_and_names_them(connect):
    with reserve_port() as one, reserve_port() as two:
        client = connect(f"etcd://{endpoint_of(one)},{endpoint_of(two)}/job", BRIEFLY)
        failures = list(map(client, EVERY_CALL))
        assert all(each.startswith("storage_error: no etcd endpoint answered") for each in failures)
        assert any(endpoint_of(one) in each and endpoint_of(two) in each for each in failures)


@pytest.mark.parametrize(
    ("reply", "words"),
    [((200, b"{}"), "its reply is not etcd's"), ((404, b""), "it has no v3 JSON gateway")],
)
def test_a_server_that_is_not_etcd_is_refused(connect, reply, words):
    with Relay(lambda *_: reply) as relay:
        for failure in map(connect(f"etcd://{relay.endpoint}/job"), EVERY_CALL):
            assert failure.startswith("config_error: ")
            assert f"{relay.endpoint}: {words}" in failure


def test_an_endpoint_of_another_cluster_is_not_believed(tmp_path, cluster, prefix, connect):
    with Cluster(tmp_path, size=1) as other:
        behind = [cluster.members[0]]
        with Relay(lambda *request: post(behind[0].endpoint, *request)) as relay:
            client = connect(f"etcd://{relay.endpoint}{prefix}")
            assert client("create key value") == "won"
            behind[0] = other.members[0]
            failure = client("size key")
    assert failure.startswith("storage_error: ")
    assert "belongs to another cluster" in failure


def test_a_full_database_is_named_and_compaction_cures_it(tmp_path, prefix, connect):
    with Cluster(tmp_path, size=1, flags=["--quota-backend-bytes=2000000"]) as small:
        client, member = connect(small.url(prefix)), small.members[0]
        assert client("create seal a 9000") == "won"
        wait_until(lambda: "database is full" in client("replace beat b 200000"))
        member.call("kv/compaction", revision=member.serves()["header"]["revision"], physical=True)
        member.call("maintenance/defragment")
        (alarm,) = member.call("maintenance/alarm")["alarms"]
        member.call("maintenance/alarm", action="DEACTIVATE", **alarm)
        assert client("replace beat c") == "done"
        assert client("read seal") == "a" * 9000


def test_tls_with_a_client_certificate(tls_cluster, authority, prefix, connect):
    client = connect(tls_cluster.url(prefix), authority.variables)
    assert client(f"create key a {TWO_CHUNKS}") == "won"
    assert client("read key") == "a" * TWO_CHUNKS


@pytest.mark.parametrize(
    ("ca", "certificate", "host", "words"),
    [
        ("stranger", "authority", "127.0.0.1", "SSL certificate problem"),
        (None, "authority", "127.0.0.1", "SSL certificate problem"),
        ("authority", "authority", "localhost", "subject name"),
        ("authority", "stranger", "127.0.0.1", "alert"),
        ("authority", None, "127.0.0.1", "alert"),
    ],
)
def test_tls_fails_unless_each_side_trusts_the_other(
    request, tls_cluster, connect, ca, certificate, host, words
):
    variables = dict(request.getfixturevalue(certificate).variables) if certificate else {}
    variables["ETCDCTL_CACERT"] = request.getfixturevalue(ca).ca if ca else ""
    failure = connect(tls_cluster.url("/job").replace("127.0.0.1", host), variables)("size key")
    assert failure.startswith("config_error: etcd cannot be used")
    assert words in failure


def test_a_job_with_the_wrong_ca_ends_as_bad_input(tmp_path, tls_cluster, stranger):
    with start_job(tmp_path, tls_cluster.url("/job"), stranger.variables) as job:
        assert job.wait() == 2
    assert "SSL certificate problem" in job.output


def test_a_job_regroups_when_a_rank_dies_with_etcds_leader(
    tmp_path, tls_cluster, authority, prefix
):
    leader = tls_cluster.leader()
    with start_job(tmp_path, tls_cluster.url(prefix, first=leader), authority.variables) as job:
        first = job.wait_for_training(3, step=5)
        leader.kill()
        kill(first["coordinator_pid"])
        second = job.wait_for_training(3, after=first["generation"])
    tls_cluster.revive()
    assert set(pids(first)) - set(pids(second)) == {first["coordinator_pid"]}
    assert each_step_once(job.run_dir, max(steps(job.run_dir)))
    assert f"{prefix}/generations/{second['generation']:08}.seal.json" in leader.keys(prefix)
    assert not (job.run_dir / "generations").exists()


def test_a_job_trains_on_without_etcd_and_regroups_once_it_is_back(tmp_path, cluster, prefix):
    with start_job(tmp_path, cluster.url(prefix), {"STINT_ETCD_TIMEOUT": 2}) as job:
        first = job.wait_for_training(3)
        for each in cluster.members:
            each.kill()
        # These steps outlast a beat's interval and its timeout, so at least one beat fails.
        assert job.wait_for_training(3, max(steps(job.run_dir)) + 250) == first
        kill(pids(first)[1])
        job.wait_for(lambda: any("no etcd endpoint" in e["cause"] for e in job.events("waiting")))
        cluster.revive()
        second = job.wait_for_training(3, after=first["generation"])
    assert set(pids(first)) - set(pids(second)) == {pids(first)[1]}
    assert each_step_once(job.run_dir, max(steps(job.run_dir)))

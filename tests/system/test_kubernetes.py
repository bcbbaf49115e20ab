"""A node's labels, from a real kube-apiserver on loopback."""

import contextlib
import http.client
import json
import shutil
import ssl
import subprocess

import pytest

from etcd_cluster import CACHE, Authority, Cluster, endpoint_of, reserve_port, wait_until
from probe import probe, run_probe

PROGRAM = shutil.which("kube-apiserver") or shutil.which(
    "kube-apiserver", path=CACHE / "stint/kubernetes/bin"
)
RBAC = "/apis/rbac.authorization.k8s.io/v1"
ACCOUNTS = "/api/v1/namespaces/training/serviceaccounts"
LABELS = {
    "ds.coreweave.com/nvlink.domain": "rack-16",
    "ib.coreweave.cloud/fabric": "f1",
    "ib.coreweave.cloud/leafgroup": "3",
}


class ApiServer:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port
        self.authority = Authority(folder)

    def start(self, etcd):
        subprocess.run(["openssl", "genrsa", "-out", "sa.key"], cwd=self.folder, check=True)
        (self.folder / "tokens.csv").write_text("admin,admin,1,system:masters\n")
        flags = f"""
            --etcd-servers=http://{etcd} --secure-port={self.port} --permit-address-sharing
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens.csv
            --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24
            --service-account-key-file=sa.key --service-account-signing-key-file=sa.key
            --service-account-issuer=https://localhost"""
        with (self.folder / "log").open("w") as log:
            return subprocess.Popen([PROGRAM, *flags.split()], cwd=self.folder, env={}, stderr=log)

    def call(self, path, body=None, token="admin"):
        """None if it fails."""
        tls = ssl.create_default_context(cafile=self.authority.ca)
        to = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=tls)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        with contextlib.closing(to), contextlib.suppress(OSError):
            to.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            reply = to.getresponse()
            return reply.read() if reply.status < 300 else None

    def create(self, path, name, labels=None, **body):
        assert self.call(path, {"metadata": {"name": name, "labels": labels}, **body})

    def add_account(self, name):
        """Lays out its folder as the kubelet does, and returns its token."""
        self.create(ACCOUNTS, name)
        token = json.loads(self.call(f"{ACCOUNTS}/{name}/token", {"spec": {}}))["status"]["token"]
        (self.folder / name).mkdir()
        (self.folder / name / "token").write_text(token)
        shutil.copy(self.authority.ca, self.folder / name / "ca.crt")
        return token

    def pod(self, account="trainer", **more):
        return {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": self.port,
            "STINT_SERVICE_ACCOUNT": self.folder / account,
            "STINT_KUBERNETES_TIMEOUT": 120,
            "NODE_NAME": "tray-1.site",
        } | more

    def populate(self):
        self.create("/api/v1/namespaces", "training")
        self.create("/api/v1/nodes", "tray-1.site", LABELS)
        self.create("/api/v1/nodes", "plain")
        self.add_account("stranger")
        token = self.add_account("trainer")
        rule = {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}
        self.create(f"{RBAC}/clusterroles", "read-nodes", rules=[rule])
        self.create(
            f"{RBAC}/clusterrolebindings",
            "read-nodes",
            roleRef={"kind": "ClusterRole", "name": "read-nodes"},
            subjects=[{"kind": "ServiceAccount", "name": "trainer", "namespace": "training"}],
        )
        wait_until(lambda: self.call("/api/v1/nodes/plain", token=token))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not PROGRAM:
        pytest.skip("there is no kube-apiserver; tests/run fetches it with micromamba")
    folder = tmp_path_factory.mktemp("kubernetes")
    with Cluster(folder, size=1) as etcd, reserve_port() as holder:
        server = ApiServer(folder, holder.getsockname()[1])
        process = server.start(etcd.members[0].endpoint)
        try:
            wait_until(lambda: process.poll() is not None or server.call("/readyz"))
            assert process.poll() is None, (folder / "log").read_text()
            server.populate()
            yield server
        finally:
            process.kill()
            process.wait()


def refusal(status, variables):
    done = run_probe(**variables)
    assert done.returncode == status
    return done.stderr


def test_a_pod_learns_its_place_from_its_node(server):
    host = probe(**server.pod())
    assert (host["domain"], host["switches"]) == ("rack-16", ["f1", "f1/3"])
    assert probe(**server.pod(NODE_NAME="plain"))["switches"] == []
    assert probe(**server.pod(STINT_SWITCHES="mine"))["switches"] == ["mine"]


@pytest.mark.parametrize("absent", ["NODE_NAME", "KUBERNETES_SERVICE_HOST"])
def test_nothing_is_asked_outside_a_pod_or_without_a_node(server, absent):
    assert probe(**server.pod("stranger", **{absent: ""}))["switches"] == []


def test_a_refusal_names_the_rule_that_is_needed(server):
    rule = '{apiGroups: [""], resources: [nodes], verbs: [get]}'
    assert rule in refusal(2, server.pod("stranger"))


def test_other_mistakes_are_named(server, tmp_path):
    assert "no Node other: set NODE_NAME" in refusal(2, server.pod(NODE_NAME="other"))
    assert "cannot name a Node" in refusal(2, server.pod(NODE_NAME="$(NODE_NAME)"))
    assert "not within 0.1 s" in refusal(2, server.pod(STINT_KUBERNETES_TIMEOUT=0))
    pod = server.pod(STINT_SERVICE_ACCOUNT=tmp_path)
    assert "automountServiceAccountToken" in refusal(2, pod)
    (tmp_path / "token").write_text("expired\n")
    shutil.copy(Authority(tmp_path).ca, tmp_path / "ca.crt")
    assert "cannot verify Kubernetes" in refusal(2, pod)
    shutil.copy(server.authority.ca, tmp_path / "ca.crt")
    assert "does not accept the token" in refusal(2, pod)


def test_a_server_that_stays_away_is_given_up_on(server):
    with reserve_port() as closed:
        pod = server.pod(
            KUBERNETES_SERVICE_PORT=closed.getsockname()[1], STINT_KUBERNETES_TIMEOUT=0.3
        )
        assert f"{endpoint_of(closed)} did not answer within 0.3 s" in refusal(1, pod)

"""A node's labels, the shipped manifests and cordoning, on a real kube-apiserver on loopback."""

import contextlib
import http.client
import json
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest
import yaml

from etcd_cluster import CACHE, Authority, Cluster, endpoint_of, reserve_port, wait_until
from probe import probe, run_probe
from stint_job import BIN, ROOT

PROGRAM = shutil.which("kube-apiserver") or shutil.which(
    "kube-apiserver", path=CACHE / "stint/kubernetes/bin"
)
MANIFESTS = ROOT / "examples/kubernetes"
CUSTOM_KINDS = {"ComputeDomain", "JobSet", "TrainJob", "TrainingRuntime"}
ACCOUNTS = "/api/v1/namespaces/training/serviceaccounts"
LABELS = {
    "ds.coreweave.com/nvlink.domain": "rack-16",
    "ib.coreweave.cloud/fabric": "f1",
    "ib.coreweave.cloud/leafgroup": "3",
}


def read_manifests(path):
    return list(yaml.safe_load_all(path.read_text()))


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

    def ask(self, path, body=None, token="admin", method=None):
        """The status and the text of the reply."""
        tls = ssl.create_default_context(cafile=self.authority.ca)
        to = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=tls)
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {token}", "Content-Type": f"application/{kind}"}
        with contextlib.closing(to):
            to.request(
                method or ("POST" if body else "GET"), path, body and json.dumps(body), headers
            )
            reply = to.getresponse()
            return reply.status, reply.read().decode()

    def call(self, *arguments, **options):
        """None if it fails."""
        with contextlib.suppress(OSError):
            status, text = self.ask(*arguments, **options)
            return text if status < 300 else None

    def create(self, path, name, labels=None, **body):
        assert self.call(path, {"metadata": {"name": name, "labels": labels}, **body})

    def submit(self, manifest, query=""):
        version, namespace = manifest["apiVersion"], manifest["metadata"].get("namespace")
        path = "/api/v1" if version == "v1" else f"/apis/{version}"
        path += f"/namespaces/{namespace}" if namespace else ""
        plural = (manifest["kind"].lower() + "s").replace("ys", "ies")
        return self.ask(f"{path}/{plural}?fieldValidation=Strict{query}", manifest)

    def apply(self, name):
        for manifest in read_manifests(MANIFESTS / name):
            status, text = self.submit(manifest)
            assert status == 201, text

    def add_pod(self, name, account, node):
        """Lays out its account's folder as the kubelet does, and returns its token."""
        spec = {"serviceAccountName": account, "nodeName": node}
        spec["containers"] = [{"name": "main", "image": "none"}]
        self.create("/api/v1/namespaces/training/pods", name, spec=spec)
        request = {"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name}}}
        reply = wait_until(lambda: self.call(f"{ACCOUNTS}/{account}/token", request))
        token = json.loads(reply)["status"]["token"]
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
        self.create(ACCOUNTS, "stranger")
        self.add_pod("stranger", "stranger", "tray-1.site")
        self.apply("rbac.yaml")
        self.token = token = self.add_pod("trainer", "stint", "tray-1.site")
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


def jobs_within(manifest):
    spec = manifest["spec"].get("template", manifest)["spec"]
    head = {"apiVersion": "batch/v1", "kind": "Job", "metadata": manifest["metadata"]}
    return [head | {"spec": each["template"]["spec"]} for each in spec.get("replicatedJobs", [])]


@pytest.mark.parametrize(
    "name", ["cks", "gb200", "indexed-job", "jobset", "kubeflow-trainer", "network-policy"]
)
def test_the_manifests_pass_strict_validation(server, name):
    """The server has no definitions of the custom kinds, so it gets only the Jobs within them."""
    given = read_manifests(MANIFESTS / f"{name}.yaml")
    checked = [
        part
        for each in given
        for part in (jobs_within(each) if each["kind"] in CUSTOM_KINDS else [each])
    ]
    assert checked
    for manifest in checked:
        status, text = server.submit(manifest, "&dryRun=All")
        assert status == 201, text
        assert server.submit(manifest | {"speck": {}}, "&dryRun=All")[0] == 400


@contextlib.contextmanager
def controllers(server):
    cluster = {
        "server": f"https://127.0.0.1:{server.port}",
        "certificate-authority": str(server.authority.ca),
    }
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": "admin"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (server.folder / "config").write_text(json.dumps(config))
    flags = "--kubeconfig=config --secure-port=0 --leader-elect=false"
    flags += " --controllers=job-controller,node-lifecycle-controller,taint-eviction-controller"
    flags += " --node-startup-grace-period=1s --node-monitor-grace-period=1h"
    command = [Path(PROGRAM).with_name("kube-controller-manager"), *flags.split()]
    with subprocess.Popen(command, cwd=server.folder, env={}) as manager:
        try:
            yield
        finally:
            manager.kill()


def test_the_real_controllers_replace_each_pod_of_a_node_that_has_died(server):
    """No kubelet confirms that those pods have ended. After eight failures, a back-off for the
    whole Job would last ten minutes."""
    pods = "/api/v1/namespaces/training/pods"

    def of_job(is_ending):
        found = json.loads(server.call(f"{pods}?labelSelector=job-name%3Dgpt"))["items"]
        return {
            each["metadata"]["name"]
            for each in found
            if ("deletionTimestamp" in each["metadata"]) == is_ending
        }

    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    for name in ("plain", "tray-1.site"):
        assert server.call(f"/api/v1/nodes/{name}/status", ready, method="PATCH")
    server.create("/api/v1/nodes", "dying")  # It never reports.
    with controllers(server):
        server.apply("indexed-job.yaml")
        wait_until(lambda: len(of_job(False)) == 9)
        lost = set(sorted(of_job(False))[:8])
        for name in lost:
            server.create(f"{pods}/{name}/binding", name, target={"name": "dying"})
        wait_until(lambda: len(of_job(False) - lost) == 9)
    assert of_job(True) == lost


def test_a_pod_can_cordon_its_own_node_and_change_nothing_else(server):
    def cordon(*arguments, pod="trainer"):
        env = {name: str(value) for name, value in server.pod(pod).items()}
        done = subprocess.run(
            [BIN / "stint", "cordon", *arguments],
            env=env,
            capture_output=True,
            text=True,
            check=False,
        )
        return done.stdout + done.stderr

    def node(name):
        return json.loads(server.call(f"/api/v1/nodes/{name}"))

    def try_to_patch(name, **changes):
        return server.ask(f"/api/v1/nodes/{name}?dryRun=All", changes, server.token, "PATCH")[1]

    assert 'cannot list resource "nodes"' in cordon("tray-1.site")
    server.apply("cordon.yaml")
    cordoned = {"unschedulable": True}
    wait_until(lambda: "only the Node that it runs on" in try_to_patch("plain", spec=cordoned))
    for changes in (
        {"spec": cordoned | {"taints": [{"key": "mine", "effect": "NoSchedule"}]}},
        {"spec": cordoned, "metadata": {"labels": {"new": "label"}}},
        {"spec": cordoned, "metadata": {"labels": None}},
    ):
        assert "change nothing else" in try_to_patch("tray-1.site", **changes)

    assert cordon("tray-1.site", "--reason=Xid 79") == "tray-1.site is cordoned\n"
    assert node("tray-1.site")["spec"]["unschedulable"]
    assert node("tray-1.site")["metadata"]["annotations"] == {"stint/reason": "Xid 79"}
    assert "already" in cordon("tray-1.site")
    assert '"kind":"Node"' in try_to_patch("tray-1.site", spec={"unschedulable": None})

    server.add_pod("second", "stint", "plain")
    assert "at most 1" in cordon("plain", pod="second")
    assert "unschedulable" not in node("plain")["spec"]
    assert cordon("plain", "--max=2", pod="second") == "plain is cordoned\n"

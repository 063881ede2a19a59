"""Kubernetes' real control plane on loopback. Nodes are only records, so no container runs."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import yaml

from tests.support.commands import TIMEOUT, as_flags, free_ports, wait_until

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
_CONTROLLERS = "deployment,replicaset,horizontalpodautoscaling,disruption,serviceaccount,endpointslice"


class Cluster:
    def __init__(self, folder):
        self.folder, self.config = folder, folder / "kubeconfig"

    def try_kubectl(self, *arguments, stdin=None):
        command = ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.folder / 'cache'}", *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=TIMEOUT)

    def kubectl(self, *arguments, stdin=None):
        done = self.try_kubectl(*arguments, stdin=stdin)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr  # Warnings count.
        return done.stdout

    def get(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def add_node(self, name, gpus):
        room = {"cpu": "32", "memory": "128Gi", "pods": "10", "nvidia.com/gpu": str(gpus)}
        node = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
            "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}]},
            "status": {"capacity": room, "allocatable": room},
        }
        self.kubectl("create", "--filename=-", stdin=json.dumps(node))

    def play_kubelet(self):
        """Pods that have a node become ready, and deleted ones end. Returns the pods as they were before."""
        pods = self.get("pods")
        ready = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
        for pod in pods:
            name = pod["metadata"]["name"]
            if "deletionTimestamp" in pod["metadata"]:
                self.try_kubectl("delete", "pod", name, "--force", "--grace-period=0")
            elif "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending":
                self.try_kubectl("patch", "pod", name, "--subresource=status", "-p", json.dumps({"status": ready}))
        return pods


@contextmanager
def running_cluster(folder):
    cluster, token, key = Cluster(folder), secrets.token_hex(16), folder / "key.pem"
    port, store_port, peer_port, _ = free_ports().values()
    store, peer = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    cluster.config.write_text(_kubeconfig(f"https://127.0.0.1:{port}", folder / "apiserver.crt", token))
    etcd = {"data-dir": folder / "etcd", "listen-client-urls": store, "advertise-client-urls": store}
    etcd |= {"listen-peer-urls": peer, "initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
    api = {
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "cert-dir": folder,
        "etcd-servers": store,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-account-issuer": "test",
        "service-cluster-ip-range": "192.0.2.0/24",
        "endpoint-reconciler-type": "none",
        "disable-admission-plugins": "TaintNodesByCondition",  # No kubelet will report on a node.
    }
    client = {"kubeconfig": cluster.config, "leader-elect": "false", "secure-port": 0}
    with ExitStack() as started:

        def start(program, flags):
            log = started.enter_context((folder / f"{program}.log").open("w"))
            process = started.enter_context(subprocess.Popen([program, *as_flags(flags)], stdout=log, stderr=log))
            started.callback(process.kill)

        start("etcd", etcd)
        start("kube-apiserver", api)
        wait_until(lambda: cluster.try_kubectl("get", "namespace", "default").returncode == 0)
        start("kube-controller-manager", client | {"controllers": _CONTROLLERS})
        start("kube-scheduler", client)
        yield cluster


def _kubeconfig(url, certificate, token):
    return yaml.safe_dump(
        {
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
    )

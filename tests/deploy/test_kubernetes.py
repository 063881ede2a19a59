"""The manifests: against Kubernetes' schema, against our code, and in a real control plane."""

import copy
import json
import re
import shutil
from pathlib import PurePosixPath

import kubernetes_validate
import pytest
import yaml

from tests.support import wire
from tests.support.cluster import PROGRAMS, running_cluster
from tests.support.commands import wait_until
from tests.support.docker import DOCKER, STOP_SECONDS, instruction, needs, served_settings
from tests.support.door import lone_door
from triton_ssd.engines.planning.devices import Device, Machine
from triton_ssd.pipeline.telemetry import catalog
from triton_ssd.serve.health import Health, State
from triton_ssd.serve.ports import PORTS

OLDEST = "1.27"  # that the manual names


def read(file):
    return yaml.safe_load((DOCKER / file).read_text())


KUSTOMIZATION = read("kustomization.yaml")
OBJECTS = {each["kind"]: each for each in map(read, KUSTOMIZATION["resources"])}
DEPLOYMENT, AUTOSCALER = OBJECTS["Deployment"], OBJECTS["HorizontalPodAutoscaler"]["spec"]
LABELS, POD = DEPLOYMENT["spec"]["template"]["metadata"]["labels"], DEPLOYMENT["spec"]["template"]["spec"]
(SERVER,) = POD["containers"]
PORT_NUMBERS = {port["name"]: port["containerPort"] for port in SERVER["ports"]}


def volume_at(path):
    (name,) = (mount["name"] for mount in SERVER["volumeMounts"] if mount["mountPath"] == path)
    return next(volume for volume in POD["volumes"] if volume["name"] == name)


def seconds_to_fail(probe):
    return SERVER[probe]["periodSeconds"] * SERVER[probe]["failureThreshold"]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """What the pod's arguments come to, with its ConfigMap in place."""
    (generator,), folder = KUSTOMIZATION["configMapGenerator"], tmp_path_factory.mktemp("settings")
    assert volume_at("/settings")["configMap"]["name"] == generator["name"]
    for key, file in (entry.split("=") for entry in generator["files"]):
        shutil.copy(DOCKER / file, folder / key)
    return served_settings(SERVER["args"], folder)


@pytest.mark.parametrize("version", [OLDEST, kubernetes_validate.latest_version()])
def test_every_manifest_fits_the_schema(version):
    assert {*map(DOCKER.joinpath, KUSTOMIZATION["resources"])} == {*DOCKER.glob("kubernetes/*.yaml")}
    for each in (*OBJECTS.values(), read("kubernetes/shared-models/claim.yaml")):
        assert version.startswith(kubernetes_validate.validate(each, version, strict=True))


@pytest.mark.parametrize("damage", [{"readinesProbe": {}}, {"ports": [{"containerPort": "http"}]}])
def test_the_schema_refuses_a_broken_manifest(damage):
    broken = copy.deepcopy(DEPLOYMENT)
    broken["spec"]["template"]["spec"]["containers"][0] |= damage
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(broken, OLDEST, strict=True)


def test_everything_selects_the_pods():
    selectors = [OBJECTS[kind]["spec"]["selector"]["matchLabels"] for kind in ("Deployment", "PodDisruptionBudget")]
    assert [*selectors, OBJECTS["Service"]["spec"]["selector"]] == [LABELS] * 3
    assert AUTOSCALER["scaleTargetRef"]["name"] == DEPLOYMENT["metadata"]["name"]
    assert [image["name"] for image in KUSTOMIZATION["images"]] == [SERVER["image"]]


def test_the_pod_and_the_service_have_the_servers_ports(settings):
    assert settings.host == "0.0.0.0"
    assert {name.removesuffix("_port"): getattr(settings, name) for name in PORTS} == PORT_NUMBERS
    served = {port["targetPort"]: port["port"] for port in OBJECTS["Service"]["spec"]["ports"]}
    assert served == {name: number for name, number in PORT_NUMBERS.items() if name != "metrics"}


def test_the_pod_cannot_start_without_a_key(settings):
    file = PurePosixPath(settings.api_key_file)  # `serve` refuses to start if this file has no key.
    secret = volume_at(str(file.parent))["secret"]
    assert [item["path"] for item in secret["items"]] == [file.name]
    assert not secret.get("optional")
    assert not any("subPath" in mount for mount in SERVER["volumeMounts"])  # The kubelet would never update the file.
    assert "envFrom" not in SERVER  # A key in the environment could not be revoked.


def test_the_pod_asks_for_the_gpus_that_its_settings_name(settings):
    count = SERVER["resources"]["limits"]["nvidia.com/gpu"]
    devices = map(Device.parse, (settings.target_device, settings.draft_device))
    target, draft = Machine(cores=(0, 1), gpus=count).place(*devices, True)
    assert {*target.gpus, *draft.gpus} == set(range(count))


def test_the_pod_runs_as_the_images_user_with_its_cache_and_shared_memory():
    context = POD["securityContext"]
    assert f"{context['runAsUser']}:{context['runAsGroup']}" == instruction("gpu", "USER")
    assert "emptyDir" in volume_at(re.search(r"XDG_CACHE_HOME=(\S+)", instruction("gpu", "ENV"))[1])
    assert volume_at("/dev/shm")["emptyDir"]["medium"] == "Memory"
    assert "command" not in SERVER  # which would replace the image's entry point
    assert POD["enableServiceLinks"] is False


@pytest.mark.parametrize("state", State)
def test_probes_send_requests_only_to_a_server_that_wants_them_and_kill_none_that_answers(settings, state):
    probes = [SERVER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    with lone_door(api_key="unknown-to-probes") as door:
        door.service.health = lambda: Health(state)
        codes = [wire.ask(door, "openai", wire.head(probe["path"], {}, "GET"))[0] for probe in probes]
    assert {PORT_NUMBERS[probe["port"]] for probe in probes} == {settings.openai_port}
    assert codes == ([200, 200, 200] if state in (State.READY, State.DEGRADED) else [503, 503, 200])


def test_each_wait_outlasts_what_it_waits_for(settings):
    assert "lifecycle" not in SERVER  # A preStop hook would add to the drain.
    assert POD["terminationGracePeriodSeconds"] >= settings.drain_delay + settings.drain_timeout + STOP_SECONDS
    assert settings.drain_delay >= 2 * seconds_to_fail("readinessProbe")
    assert DEPLOYMENT["spec"]["progressDeadlineSeconds"] > seconds_to_fail("startupProbe")


def test_the_autoscalers_metrics_are_gauges_of_ours_that_the_adapter_offers(settings):
    targets = {each["pods"]["metric"]["name"]: each["pods"]["target"]["averageValue"] for each in AUTOSCALER["metrics"]}
    assert 0 < int(targets[catalog.WAITING.name]) < settings.max_queue
    assert 0 < int(targets[catalog.RUNNING.name]) < settings.max_sequences
    (rule,) = read("prometheus/adapter-values.yaml")["rules"]["custom"]
    pattern = re.search(r'__name__=~"(.*?)"', rule["seriesQuery"])[1]
    offered = {metric.name: metric.kind for metric in catalog.METRICS if re.fullmatch(pattern, metric.name)}
    assert offered == dict.fromkeys(targets, catalog.Kind.GAUGE)


def test_prometheus_scrapes_the_pods_and_labels_them_for_the_adapter():
    config, plain = read("prometheus/kubernetes.yml"), read("prometheus/prometheus.yml")
    (job,), (plain_job,) = config.pop("scrape_configs"), plain.pop("scrape_configs")
    assert (config, job["job_name"]) == (plain, plain_job["job_name"])
    (selector,) = job["kubernetes_sd_configs"][0]["selectors"]
    assert [selector["label"]] == [f"{key}={value}" for key, value in LABELS.items()]
    kept = {step["source_labels"][0]: step["regex"] for step in job["relabel_configs"] if "action" in step}
    assert kept["__meta_kubernetes_pod_container_port_name"] == "metrics"
    (rule,) = read("prometheus/adapter-values.yaml")["rules"]["custom"]
    added = {step["target_label"] for step in job["relabel_configs"] if "target_label" in step}
    assert added == rule["resources"]["overrides"].keys()


@needs(*PROGRAMS)
class TestInAControlPlane:
    @pytest.fixture
    def folder(self, tmp_path):
        return shutil.copytree(DOCKER, tmp_path / "docker")

    @pytest.fixture
    def cluster(self, tmp_path):
        """With GPUs for just the least number of replicas, and the strictest standard for pods."""
        with running_cluster(tmp_path) as cluster:
            standard = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
            cluster.kubectl("label", "namespace", "default", *standard)
            for number in range(AUTOSCALER["minReplicas"]):
                cluster.add_node(f"node-{number}", SERVER["resources"]["limits"]["nvidia.com/gpu"])
            yield cluster

    def test_it_takes_the_manifests_and_refuses_a_broken_one(self, cluster, folder):
        edit(folder / "kustomization.yaml", "components: []", "components: [kubernetes/shared-models]")
        apply(cluster, folder)
        (deployment,), (claim,) = cluster.get("deployments"), cluster.get("persistentvolumeclaims")
        pod = deployment["spec"]["template"]["spec"]
        assert {"name": "models", "persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}} in pod["volumes"]
        assert len(pod["containers"][0]["volumeMounts"]) == len(SERVER["volumeMounts"]) + 1
        edit(folder / "kubernetes" / "deployment.yaml", "readinessProbe", "readinesProbe")
        with pytest.raises(AssertionError, match="readinesProbe"):
            apply(cluster, folder)

    def test_new_settings_roll_out_with_no_spare_gpu_and_one_replica_always_ready(self, cluster, folder):
        first, seen = deploy_and_update(cluster, folder), []
        wait_until(lambda: seen.append(ready(cluster.play_kubelet())) or len(seen[-1] - first) == 2)
        assert min(map(len, seen)) == 1
        wait_until(lambda: cluster.get("poddisruptionbudgets")[0]["status"]["disruptionsAllowed"] == 1)
        assert [evict(cluster, name) for name in seen[-1]] == [True, False]

    def test_with_the_default_strategy_that_update_is_stuck(self, cluster, folder):
        edit(folder / "kubernetes" / "deployment.yaml", "{maxSurge: 0, maxUnavailable: 1}", "{}")
        first = deploy_and_update(cluster, folder)
        wait_until(lambda: "Insufficient nvidia.com/gpu" in json.dumps(cluster.play_kubelet()))
        assert ready(cluster.get("pods")) == first


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def apply(cluster, folder):
    cluster.kubectl("apply", "--validate=strict", f"--kustomize={folder}")


def deploy_and_update(cluster, folder):
    """Returns the replicas that were ready before the update."""
    apply(cluster, folder)
    wait_until(lambda: len(ready(cluster.play_kubelet())) == 2)
    first = ready(cluster.get("pods"))
    edit(folder / "settings" / "two-gpus.toml", '"8GB"', '"9GB"')
    apply(cluster, folder)
    return first


def ready(pods):
    running = (pod["metadata"] for pod in pods if pod["status"]["phase"] == "Running")
    return {each["name"] for each in running if "deletionTimestamp" not in each}


def evict(cluster, pod):
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
    path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
    return cluster.try_kubectl("create", f"--raw={path}", "--filename=-", stdin=eviction).returncode == 0

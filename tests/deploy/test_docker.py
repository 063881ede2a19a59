"""The files in docker/, as far as they can be checked without a Docker engine."""

import json
import os
import re
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from google.protobuf import text_format
from packaging.requirements import Requirement
from tritonclient.grpc import model_config_pb2

from tests.support.docker import DOCKER, STOP_SECONDS, instruction, needs, output, served_settings, services
from tests.support.monitoring import PROMETHEUS_FILES, ROOT
from triton_ssd.checkpoints.drafts import default_draft
from triton_ssd.config.repository import MODEL_NAMES, write_repository
from triton_ssd.config.settings import Settings, load_settings
from triton_ssd.engines.choices import CAPABILITIES
from triton_ssd.engines.planning.devices import Device, Machine
from triton_ssd.engines.trtllm.support import IMAGE
from triton_ssd.serve.ports import PORTS

GPUS = {  # of the target and of the draft
    "llama-70b.toml": ((0, 1, 2, 3), (4,)),
    "llama-70b-vllm.toml": ((0, 1, 2, 3), (4,)),
    "qwen3-32b.toml": ((0, 1), (2,)),
    "qwen3.5-27b.toml": ((0,), (1,)),
    "qwen3.5-27b-vllm.toml": ((0, 1), (2,)),
    "two-gpus.toml": ((0,), (1,)),
    "one-gpu.toml": ((0,), (0,)),
    "cpu.toml": ((), ()),
}


def mounts(service):
    return {mount["target"]: Path(mount["source"]) for mount in service["volumes"] if mount["type"] == "bind"}


def test_every_settings_file_is_tested_and_in_the_manual():
    listed = re.findall(r"^\| `([\w.-]+\.toml)`", (ROOT / "docs" / "deployment.md").read_text(), re.MULTILINE)
    assert {file.name for file in (DOCKER / "settings").iterdir()} == set(GPUS) == set(listed)


@pytest.mark.parametrize("name", GPUS)
def test_a_settings_file_exports_configs_that_tritons_schema_reads(name, tmp_path):
    settings = load_settings(DOCKER / "settings" / name, {})
    write_repository(settings, tmp_path)
    configs = {
        model: text_format.Parse((tmp_path / model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
        for model in MODEL_NAMES
    }
    assert [config.name for config in configs.values()] == list(MODEL_NAMES)
    for model in ("target", "draft"):
        received = Settings.parse({key: value.string_value for key, value in configs[model].parameters.items()})
        assert received.given().items() >= settings.given().items()


@pytest.mark.parametrize(("name", "gpus"), GPUS.items())
def test_a_settings_file_puts_a_known_pair_on_its_gpus(name, gpus):
    settings = load_settings(DOCKER / "settings" / name, {})
    machine = Machine(cores=(0, 1), gpus=len({*gpus[0], *gpus[1]}))
    target, draft = machine.place(Device.parse(settings.target_device), Device.parse(settings.draft_device), True)
    assert (target.gpus, draft.gpus) == gpus
    assert CAPABILITIES[settings.target_engine].several_gpus or not target.further_gpus
    assert settings.draft == default_draft(settings.target)


@pytest.mark.parametrize("image", ["gpu", "vllm", "cuda", "cpu"])
def test_an_image_serves_on_its_exposed_ports_as_an_ordinary_user(image):
    assert instruction(image, "USER") == "1000:1000"
    assert json.loads(instruction(image, "ENTRYPOINT"))[-1] == "triton-ssd"
    settings = served_settings(json.loads(instruction(image, "CMD")))
    assert settings.host == "0.0.0.0"
    assert instruction(image, "EXPOSE").split() == [str(getattr(settings, port)) for port in PORTS]
    assert f":{settings.openai_port}/health" in instruction(image, "HEALTHCHECK")


def test_the_gpu_image_is_built_on_the_one_that_the_engine_is_written_for():
    assert instruction("gpu", "FROM") == IMAGE


def test_installing_beside_trtllm_holds_what_is_there_and_brings_no_torch_or_server(tmp_path):
    """The real pip lists this environment. The other commands are printed, each file in place of its name."""
    python = tmp_path / "python3"
    python.write_text(
        f'#!/bin/sh\n[ "$3" = list ] || [ "$1" = - ] && exec "{sys.executable}" "$@"\n'
        'for word; do if [ -f "$word" ]; then cat "$word"; else echo "$word"; fi; done\n'
    )
    python.chmod(0o755)
    printed = output(DOCKER / "install-beside-trtllm", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    _, held, needed, package = map(str.splitlines, re.split(r"--(?:constraint|requirement|no-deps)\n", printed))
    assert {"torch", "numpy", "transformers"} <= (names := {line.partition("==")[0] for line in held})
    assert not names & {"grpcio", "llguidance", "openai", "protobuf"}
    (openai,) = (Requirement(line).specifier for line in needed if line.startswith("openai"))
    assert ("1.107.3" in openai, "2.54.0" in openai) == (False, True)
    (llguidance,) = (Requirement(line).specifier for line in needed if line.startswith("llguidance"))
    assert "0.7.29" not in llguidance
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", line)[0] for line in set(declared) - set(needed)} == {
        "nvidia-pytriton",
        "torch",
        "compressed-tensors",
    }
    assert package[2:] == [str(ROOT), "-P", "-m", "triton_ssd.doctor.imports"]


@needs("hadolint")
def test_hadolint_passes():
    assert output("hadolint", *DOCKER.glob("*.Dockerfile")) == ""


@needs("docker-compose")
@pytest.mark.parametrize(
    ("profile", "variables", "file"),
    [
        ("gpu", {}, "two-gpus.toml"),
        ("gpu", {"SSD_SETTINGS": "llama-70b.toml"}, "llama-70b.toml"),
        ("vllm", {}, "qwen3.5-27b-vllm.toml"),
        ("vllm", {"SSD_SETTINGS": "llama-70b-vllm.toml"}, "llama-70b-vllm.toml"),
        ("cuda", {"SSD_SETTINGS": "qwen3.5-27b.toml"}, "qwen3.5-27b.toml"),
        ("cpu", {}, "cpu.toml"),
    ],
)
def test_compose_starts_one_server_on_loopback_and_lets_it_drain(profile, variables, file):
    (server,) = services(profile, **variables).values()
    assert Path(server["build"]["context"], server["build"]["dockerfile"]) == DOCKER / f"{profile}.Dockerfile"
    settings = served_settings(server["command"], mounts(server)["/settings"])
    assert settings == load_settings(DOCKER / "settings" / file, {"host": "0.0.0.0"})
    published = [(port["host_ip"], port["target"]) for port in server["ports"]]
    assert published == [("127.0.0.1", getattr(settings, port)) for port in PORTS]
    grace = int(server["stop_grace_period"].removesuffix("s"))
    assert grace >= settings.drain_delay + settings.drain_timeout + STOP_SECONDS
    assert ("deploy" in server) == (profile != "cpu")


@needs("docker-compose")
def test_grafana_finds_prometheus_and_prometheus_the_server():
    started = services("cpu", "monitoring", SSD_BIND="0.0.0.0")
    files = mounts(started["prometheus"]) | mounts(started["grafana"])
    content = {path: yaml.safe_load(source.read_text()) for path, source in files.items()}
    expected = yaml.safe_load((PROMETHEUS_FILES / "prometheus.yml").read_text())
    (alias,) = started["cpu"]["networks"]["default"]["aliases"]
    expected["scrape_configs"][0]["static_configs"] = [{"targets": [f"{alias}:{Settings().metrics_port}"]}]
    assert content["/etc/prometheus/prometheus.yml"] == expected
    assert files[f"/etc/prometheus/{expected['rule_files'][0]}"] == PROMETHEUS_FILES / "alerts.yml"
    (source,) = content["/etc/grafana/provisioning/datasources/prometheus.yml"]["datasources"]
    assert source["url"] == f"http://prometheus:{started['prometheus']['ports'][0]['target']}"
    (provider,) = content["/etc/grafana/provisioning/dashboards/triton-ssd.yml"]["providers"]
    assert files[f"{provider['options']['path']}/triton-ssd.json"] == DOCKER / "grafana" / "dashboard.json"
    addresses = {name: {port["host_ip"] for port in service["ports"]} for name, service in started.items()}
    assert addresses == {"cpu": {"0.0.0.0"}, "prometheus": {"127.0.0.1"}, "grafana": {"127.0.0.1"}}

"""The vllm image: its base, its ready settings, and the check that ends its build. No test here starts vLLM."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import shapes
from tests.support.docker import DOCKER, instruction, needs, services
from tests.support.models import needs_transformers_5
from tests.support.monitoring import ROOT
from triton_ssd.config.context import choose_context
from triton_ssd.config.plans import plan_models
from triton_ssd.config.settings import load_settings
from triton_ssd.doctor import vllm_image
from triton_ssd.engines.native.architecture import count_weights
from triton_ssd.engines.planning import devices
from triton_ssd.engines.vllm import rehearsal
from triton_ssd.engines.vllm.installation import PYTHON_VARIABLE, VERSION
from triton_ssd.errors import StartupError
from triton_ssd.serve.triton import runtime

GB, MIB = 10**9, 2**20
PAIRS = {
    "qwen3.5-27b-vllm.toml": (shapes.QWEN_27B, shapes.QWEN_0_8B),
    "llama-70b-vllm.toml": (shapes.LLAMA_70B, shapes.LLAMA_1B),
}


def python_with(folder, package):
    """An interpreter that has the metadata of that package, and none of its modules."""
    (metadata := folder / f"{package}-{VERSION}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {package}\nVersion: {VERSION}\n")
    (python := folder / "python").write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    return python


def test_the_base_has_the_release_that_the_engine_takes():
    assert instruction("vllm", "FROM") == f"vllm/vllm-openai:v{VERSION}"
    assert f"`vllm-{VERSION}.tar.gz`" in (DOCKER / "vllm.Dockerfile").read_text()


def test_the_build_names_vllms_interpreter_and_ends_with_the_checks():
    dockerfile = (DOCKER / "vllm.Dockerfile").read_text()
    assert f" {PYTHON_VARIABLE}=/usr/bin/python3" in dockerfile
    assert re.findall(r"&& python3 -P -m (\S+)", dockerfile) == [rehearsal.__name__, vllm_image.__name__]


@needs("docker-compose")
def test_shared_memory_holds_the_queues_of_eight_gpus_and_leaves_a_gibibyte():
    queues = (184 + 8 * 240) * MIB  # The manual names the source.
    assert int(services("vllm")["vllm"]["shm_size"]) >= queues + 1024 * MIB


@needs_transformers_5
@pytest.mark.parametrize("name", PAIRS)
def test_ready_settings_fit_their_cards_as_the_manual_says(name, tiny, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(devices, "_count_gpus", lambda: 5)
    folders = [shapes.write_shape(config, tmp_path_factory.mktemp("shape"), tiny()) for config in PAIRS[name]]
    local = {"target": folders[0], "draft": folders[1], "vllm_python": str(python_with(tmp_path, "vllm"))}
    settings, _ = choose_context(load_settings(DOCKER / "settings" / name, local))
    target, draft = plan_models(settings)
    assert target.max_context == target.checkpoint.own_context
    assert target.capacity.sequences == settings.max_sequences

    held = [
        (2 * count_weights(plan.checkpoint.text_config).total + plan.kv_bytes) / len(plan.placement.gpus) / GB
        for plan in (target, draft)
    ]
    cards = re.findall(r"of (\d+) GB", (DOCKER / "settings" / name).read_text())
    assert all(size <= 0.8 * int(card) for size, card in zip(held, cards, strict=True))  # Passes need the rest.
    (row,) = re.findall(rf"^\| `{name}` .*", (ROOT / "docs" / "deployment.md").read_text(), re.MULTILINE)
    tokens, on_target, on_draft = re.search(r"([\d,]+) \| (\d+), and (\d+) for the draft", row).groups()
    assert (int(tokens.replace(",", "")), int(on_target), int(on_draft)) == (
        pytest.approx(target.capacity.kv_tokens, rel=0.02),
        pytest.approx(held[0], abs=1),
        pytest.approx(held[1], abs=1),
    )


def test_the_build_fails_without_flashinfers_kernels(tmp_path):
    python = python_with(tmp_path, "vllm")
    with pytest.raises(StartupError, match="No package metadata was found for flashinfer-cubin"):
        vllm_image.check_kernels(python)
    vllm_image.check_kernels(python_with(tmp_path, "flashinfer_cubin"))


def test_the_build_accepts_the_bundled_server(tmp_path):
    vllm_image.check_server(tmp_path)
    assert (tmp_path / "backends" / "python" / "triton_python_backend_stub").exists()


@needs("gcc")
def test_the_build_names_a_library_that_the_server_lacks(tmp_path, monkeypatch):
    (source := tmp_path / "main.c").write_text("int main() {}")
    subprocess.run(["gcc", "-shared", source, "-o", tmp_path / "libgone.so"], check=True)
    (program := tmp_path / "bin" / "tritonserver").parent.mkdir()
    subprocess.run(["gcc", source, f"-L{tmp_path}", "-Wl,--no-as-needed", "-lgone", "-o", program], check=True)
    found = runtime.find_runtime()
    monkeypatch.setattr(vllm_image, "find_runtime", lambda: runtime.Runtime(program, found.bundle, found.libraries))
    with pytest.raises(StartupError, match=r"lacks libgone\.so\."):
        vllm_image.check_server(tmp_path)


def test_the_build_refuses_a_server_of_the_bases_own(tmp_path, monkeypatch):
    (tmp_path / "tritonserver").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StartupError, match="in place of the bundled server"):
        vllm_image.check_server(tmp_path)


@needs("gcc")
def test_the_build_fails_without_pythons_headers_or_a_compiler(tmp_path, monkeypatch):
    vllm_image.check_c_compiler(Path(sys.executable), tmp_path)
    (headless := tmp_path / "python").write_text(f"#!/bin/sh\necho {tmp_path}\n")
    headless.chmod(0o755)
    with pytest.raises(StartupError, match=r"gcc failed.*Python\.h"):
        vllm_image.check_c_compiler(headless, tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StartupError, match="Cannot run nvcc"):
        vllm_image.check_cuda_compiler(tmp_path)

"""`triton-ssd doctor`: once in full, and then its first steps on machines that are set up wrongly."""

import json
import re
import shutil
import socket
from importlib import metadata
from types import SimpleNamespace

import pytest
from rich.console import Console
from typer.testing import CliRunner

from tests.support.commands import as_flags, free_ports, unpadded
from tests.support.models import amend
from triton_ssd.cli.main import app
from triton_ssd.config import memory
from triton_ssd.config.preparation import prepare_models
from triton_ssd.config.settings import Settings
from triton_ssd.doctor import installation
from triton_ssd.doctor.findings import Finding, Status
from triton_ssd.doctor.report import Report
from triton_ssd.engines.conformance.draft import DRAFT_CHECKS
from triton_ssd.engines.conformance.target import TARGET_CHECKS
from triton_ssd.engines.planning.devices import Machine
from triton_ssd.errors import StartupError


@pytest.fixture
def doctor(tiny):
    """Runs it in this process, and returns the exit status and the report."""

    def run(*flags):
        usual = {"target": tiny(), "dtype": "float32", **free_ports()}
        named = {flag.removeprefix("--").partition("=")[0] for flag in flags}
        arguments = ["doctor", *as_flags({name: usual[name] for name in usual if name not in named}), *flags]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return result.exit_code, unpadded(result.stdout)

    return run


@pytest.mark.parametrize("has_draft", [False, True], ids=["ngram", "pair"])
def test_a_sound_installation_passes_every_check(command, tiny, sibling, has_draft):
    target = tiny(num_hidden_layers=1)
    draft = sibling(target) if has_draft else "ngram"
    flags = {"target": target, "draft": draft, "dtype": "float32", "prefill-chunk": 16, **free_ports()}
    doctor = command("doctor", "--thorough", *as_flags(flags | {"max-context": 256, "kv-memory": "1100kB"})).finish()
    assert doctor.process.returncode == 0, doctor.stdout + doctor.stderr
    for check in TARGET_CHECKS + DRAFT_CHECKS * has_draft:
        assert f"ok {check.name}\n" in unpadded(doctor.stdout)
    assert "ok answers in ssd: the same text" in unpadded(doctor.stdout)
    assert "warn copies a repeated pattern" in unpadded(doctor.stdout)  # The weights are random.
    assert f"torch {metadata.version('torch')}" in unpadded(doctor.stdout)
    assert not doctor.leftovers()


def test_quick_loads_nothing(doctor):
    status, report = doctor("--quick")
    assert (status, "loads: in" in report, "ngram suits any target" in report) == (0, False, True)


def test_the_format_is_named_and_so_is_a_marker_that_it_does_not_know(doctor, tmp_path):
    (file := tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|><|start|>{% endfor %}")
    _, report = doctor("--quick", f"--chat-template={file}", "--tool-format=Qwen-XML")
    assert ("ok chat format: qwen-xml, without thoughts" in report, "warn chat format" in report) == (True, False)
    file.write_text(
        "{% for m in messages %}{{ m.thinking ~ '<|start|>' if m.thinking }}{{ m.content }}<|end|>{% endfor %}"
    )
    status, report = doctor("--quick", f"--chat-template={file}")
    assert status == 0 and "warn chat format: The chat template marks thoughts in an unknown way" in report
    assert re.search(r"warn chat format: .*markers.*'<\|start\|>'", report)


@pytest.mark.parametrize(
    ("flags", "cause", "remedy"),
    [
        (["--target=./absent"], "is not a folder", "Name the folder"),
        (["--chat-template=absent.jinja"], "Cannot read the chat template", "Give --chat-template"),
        (["--api-key-file=absent.txt"], "absent.txt", ""),
        (["--target-device=cpu:9999"], "cpu:9999 is not available", "Choose from"),
        (["--target-device=cpu", "--target-tensor-parallel=2"], "--target-tensor-parallel is 2", "Name that many"),
        (["--target-device=cpu", "--kv-memory=900TB"], "GB of memory", "Lower --kv-memory"),
    ],
)
def test_settings_that_cannot_run_fail_before_any_weights_load(doctor, flags, cause, remedy):
    status, report = doctor(*flags)
    assert (status, cause in report, f"Remedy: {remedy}" in report, "loads: in" in report) == (1, True, True, False)


def test_a_file_without_keys_fails_as_it_does_at_the_start(doctor, tmp_path):
    (file := tmp_path / "keys").write_text("# none yet\n")
    status, report = doctor("--quick", f"--api-key-file={file}")
    assert (status, "Remedy: Put a key on a line of it." in report) == (1, True)
    assert doctor("--quick", f"--api-key-file={file}", "--api-key=given")[0] == 0


def rewritten(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / "model.safetensors").read_bytes()))


def configured(**changes):
    return lambda folder: amend(folder / "config.json", **changes)


def as_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin").write_bytes(b"PK\3\4" + bytes(99))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (rewritten("model.safetensors", lambda data: data[:-1]), "model.safetensors is cut short"),
        (rewritten("model.safetensors", lambda data: b""), "model.safetensors is cut short"),
        (rewritten("model.safetensors", lambda data: b"<!doctype html>"), "is not in the safetensors format"),
        (rewritten("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (as_pickle, "pytorch_model.bin is cut short"),
        (configured(intermediate_size=64), "needs a tensor layers.0.mlp.gate_proj.weight of shape [64, 48]"),
        (configured(num_hidden_layers=1), "does not account for: layers.1"),
        (configured(quantization_config={"quant_method": "novel"}), "does not support quant_method = 'novel'"),
        (configured(quantization_config={"quant_method": "hqq"}), "Transformers says"),
        (configured(model_type="bert"), "(bert) is no model that writes text"),
        (configured(model_type="vit"), "(vit) is no model that writes text"),
        (configured(model_type="rwkv"), "no KV cache that can roll back"),
    ],
)
def test_quick_fails_a_model_that_would_not_start(doctor, tiny, tmp_path, spoil, cause):
    spoil(folder := shutil.copytree(tiny(), tmp_path / "model"))
    status, report = doctor("--quick", f"--target={folder}")
    assert (status, cause in report, "Report it as a bug" in report) == (1, True, False), report


def test_quick_tells_why_a_model_takes_a_slower_engine(doctor, tiny):
    status, report = doctor("--quick", f"--target={tiny('gpt2')}")
    assert (status, "slower engine, because the native engine does not support model_type" in report) == (0, True)


def test_a_draft_with_another_tokenizer_fails(doctor, tiny, tmp_path):
    file = shutil.copytree(tiny(), tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    status, report = doctor(f"--draft={file.parent}")
    assert (status, "FAIL pair: " in report) == (1, True)


def test_a_port_in_use_is_only_a_warning(doctor):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, report = doctor("--quick", f"--http-port={taken.getsockname()[1]}")
    assert (status, "warn ports: Port" in report) == (0, True)


def test_too_little_shared_memory_fails(doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2**26, free=2**20))
    status, report = doctor("--quick")
    assert (status, "FAIL shared memory: 1 of 64 MiB" in report, "--shm-size" in report) == (1, True, True)


def test_a_full_temporary_folder_is_named_by_doctor_and_by_a_start(doctor, monkeypatch, tiny):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2**30, free=24 * 1024))
    status, report = doctor("--quick")
    assert (status, "FAIL temporary folder: The temporary folder" in report, "TMPDIR" in report) == (1, True, True)
    with pytest.raises(StartupError, match=r"has 24 KiB free.*\n.*TMPDIR"):
        prepare_models(Settings(target=str(tiny())), print)


def test_a_model_too_large_in_float32_is_told_of_bfloat16_which_then_fits(doctor, monkeypatch, tiny, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 10}
    folder = amend(shutil.copytree(tiny(), tmp_path / "model") / "config.json", **sizes)
    monkeypatch.setattr(memory, "available_memory", lambda: 5 * 10**9)
    assert "Remedy: Use --dtype bfloat16, or" in doctor("--quick", f"--target={folder}")[1]
    assert "ok memory: the server needs" in doctor("--quick", f"--target={folder}", "--dtype=bfloat16")[1]


def test_packages_are_held_against_the_requirements(doctor, monkeypatch):
    needs = ["numpy<1", "an-absent-package>=1", "an-extra; extra == 'dev'"]
    monkeypatch.setattr(metadata, "requires", lambda name: needs)
    status, report = doctor("--quick")
    assert (status, "warn numpy: " in report, "FAIL an-absent-package" in report) == (1, True, True)
    assert "an-extra" not in report


def test_a_gpu_that_torch_cannot_see_is_pointed_out(doctor, monkeypatch, tmp_path):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho '0, NVIDIA H100, 9.0, 81000 MiB, 81559 MiB, 580.1'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(installation, "Machine", SimpleNamespace(detect=lambda: Machine((0,))))
    _, report = doctor("--quick")
    assert "GPU 0: NVIDIA H100, compute capability 9.0, 81000 MiB of 81559 MiB free, driver 580.1" in report
    assert "warn GPUs: torch sees none" in report


def test_the_report_holds_no_secret_of_the_settings_or_the_environment(doctor, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "sesame-one")
    options = {"store": {"api_key": 'sesame"two'}, "max_tokens": "unlimited"}
    _, report = doctor("--quick", f"--target-engine-options={json.dumps(options)}")
    assert ("sesame" in report, "HF_TOKEN is set" in report, "unlimited" in report) == (False, True, True)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("denied for sesame-three", "denied for [hidden]"),
        (f"token hf_{'a' * 34}.", "token [hidden]."),
        ("Authorization: Bearer abc.def", "Authorization: Bearer [hidden]"),
        (
            "GET https://me:pa@ss@hub.example/file?sig=abc&x=1 failed",
            "GET https://[hidden]@hub.example/file?[hidden] failed",
        ),
        ("/home/someone/model", "~/model"),
        ("[red]text[/red] :smile: \x1b[2J", r"[red]text[/red] :smile: \x1b[2J"),
    ],
)
def test_what_other_libraries_say_is_made_fit_to_publish(monkeypatch, text, shown):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "sesame-three")
    monkeypatch.setenv("HOME", "/home/someone")
    console = Console(soft_wrap=True, color_system=None)
    with console.capture() as captured:
        Report(Settings(), console).section("Title", [Finding(Status.FAILED, "loads", text)])
    assert unpadded(captured.get()).rstrip().endswith(f"FAIL loads: {shown}")

"""What `doctor` and the GPU image's build try of TensorRT-LLM, on its stand-in."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import TIMEOUT, as_flags, free_ports, unpadded
from tests.support.trtllm import FOR_COMMANDS, ON_REAL_MPI, STAND_IN, needs_mpi


def with_package(folder, name, source):
    """An environment in which that package comes before the installed one."""
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(source)
    return {"PYTHONPATH": f"{folder}{os.pathsep}{FOR_COMMANDS['PYTHONPATH']}"}


@pytest.fixture
def doctor(command, tiny):
    def run(env, *flags):
        settings = {"target": tiny(), "draft": "ngram", "target-engine": "trtllm", "target-device": "cuda:0-1"}
        return command("doctor", *flags, *as_flags(settings | free_ports()), env=env).finish()

    return run


def test_quick_names_a_package_that_only_a_worker_imports(doctor, tmp_path):
    report = doctor(with_package(tmp_path, "openai", ""), "--quick")
    assert report.process.returncode == 1
    assert "FAIL the target imports TensorRT-LLM: The package tensorrt_llm is installed, but" in unpadded(report.stdout)
    assert "openai.types" in unpadded(report.stdout)


@needs_mpi
def test_quick_tells_when_mpi_cannot_start_workers(doctor, tmp_path):
    impatient = "from triton_ssd.engines.trtllm import environment; environment._SPAWN_SECONDS = 15"
    env = ON_REAL_MPI | with_package(tmp_path, "sitecustomize", (STAND_IN / "sitecustomize.py").read_text() + impatient)
    report = doctor(env | {"OMPI_MCA_btl": "self"}, "--quick")  # which leaves no way between two processes
    assert "ok the target imports TensorRT-LLM" in unpadded(report.stdout)
    assert "FAIL the target starts MPI workers" in unpadded(report.stdout)


@needs_mpi
def test_a_sound_installation_starts_workers_from_its_own_process_and_from_triton(doctor):
    report = doctor(ON_REAL_MPI)
    assert report.process.returncode == 0, report.stdout
    assert "ok the target starts MPI workers" in unpadded(report.stdout)
    assert "ok answers in ssd: the same text" in unpadded(report.stdout)
    assert report.leftovers() == []


@pytest.mark.parametrize(
    ("package", "source", "status", "words"),
    [
        ("unrelated", "", 0, ""),
        ("tensorrt_llm", "from json import PartReasoningText", 1, "cannot import name 'PartReasoningText'"),
        ("tensorrt_llm", "raise RuntimeError('Found no NVIDIA driver')", 0, "Run `triton-ssd doctor --quick`"),
        ("openai", "", 1, "openai.types"),
        ("uvicorn", "", 1, "uvicorn"),
    ],
)
def test_the_images_build_fails_on_any_import_but_not_for_want_of_a_gpu(tmp_path, package, source, status, words):
    env = os.environ | with_package(tmp_path, package, source)
    program = [sys.executable, "-m", "triton_ssd.doctor.imports"]
    done = subprocess.run(program, env=env, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    assert words or "warning: " not in done.stderr

"""Finding vLLM's interpreter, the check of its release, and what `scripts/setup vllm` leaves alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.installations import make_environment
from triton_ssd.engines.vllm import installation
from triton_ssd.engines.vllm.installation import (
    PYTHON_VARIABLE,
    VERSION,
    architectures,
    check_installation,
    find_python,
)
from triton_ssd.errors import StartupError

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return make_environment(tmp_path_factory.mktemp("home") / "my vllm é")


@pytest.mark.parametrize(
    "name", ["{home}/my vllm é/bin/python", "my vllm é", "./my vllm é/", "my vllm é/bin", "~/my vllm é", "python"]
)
def test_every_way_to_name_the_interpreter_leads_into_its_environment(python, monkeypatch, name):
    monkeypatch.chdir(home := python.parents[2])
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", str(python.parent))
    assert find_python(name.format(home=home)) == python
    assert check_installation(python) == VERSION


def test_the_setting_wins_over_the_variable_and_that_over_the_checkout(monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/as/in/a/model/of/triton")
    monkeypatch.setenv(PYTHON_VARIABLE, "")
    assert find_python(None) == ROOT / ".venv-vllm/bin/python"
    monkeypatch.setenv(PYTHON_VARIABLE, "/of/the/image")
    assert (find_python(None), find_python("/named")) == (Path("/of/the/image"), Path("/named"))


def test_any_build_of_the_release_will_do(tmp_path):
    assert check_installation(make_environment(tmp_path, f"{VERSION}+cu129")) == f"{VERSION}+cu129"


@pytest.mark.parametrize("release", ["0.35.0", f"{VERSION}rc1", f"{VERSION}.dev3+g1234", None])
def test_another_release_is_refused_even_with_the_right_one_on_our_path(python, tmp_path, monkeypatch, release):
    monkeypatch.setenv("PYTHONPATH", packages := str(next(python.parents[1].glob("lib/*/site-packages"))))
    monkeypatch.chdir(packages)
    with pytest.raises(StartupError, match="scripts/setup vllm") as refusal:
        check_installation(make_environment(tmp_path, release))
    assert f"has {release or 'no vLLM'}." in refusal.value.cause


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "there is no "),
        (Path.mkdir, "a folder with no bin/python"),
        (Path.touch, "Permission denied"),
        (lambda path: path.symlink_to("gone"), "No such file"),
        (lambda path: script(path, "echo no libpython >&2; exit 1"), "no libpython"),
        (lambda path: script(path, "echo hello"), "does not answer as Python"),
        (lambda path: script(path, "exec sleep 5"), "no answer in 0.5 s"),
    ],
)
def test_an_interpreter_that_does_not_run_is_refused_with_the_cause(tmp_path, monkeypatch, make, cause):
    monkeypatch.setattr(installation, "_ASK_SECONDS", 0.5 if "no answer" in cause else 60)
    make(path := tmp_path / "interpreter")
    with pytest.raises(StartupError, match=f"(?s){cause}.*scripts/setup vllm"):
        check_installation(find_python(str(path)))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_a_damaged_installation_is_named(tmp_path):
    python = make_environment(tmp_path)
    next(tmp_path.rglob("registry.py")).unlink()
    with pytest.raises(StartupError, match=r"cannot be read.*registry\.py"):
        architectures(python)


@pytest.fixture
def checkout(tmp_path):
    """Its own environment is done, and its pip fails."""
    for file in ("scripts/setup", "pyproject.toml"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / file, tmp_path / file)
    (programs := tmp_path / ".venv/bin").mkdir(parents=True)
    script(programs / "python", f'exec {sys.executable} "$@"')
    script(programs / "pip", "echo no network >&2; exit 1")
    stamp = os.fsencode(tmp_path) + b"\n" + (ROOT / "pyproject.toml").read_bytes()
    (tmp_path / ".venv/installed-base").write_bytes(subprocess.check_output(["cksum"], input=stamp))
    return tmp_path


def set_up(checkout):
    return subprocess.run([checkout / "scripts/setup", "vllm"], capture_output=True, text=True, timeout=60)


def test_setup_does_nothing_but_tidy_up_when_it_is_done(checkout):
    make_environment(checkout / ".venv-vllm")
    (checkout / ".venv-vllm.partial/cache").mkdir(parents=True)
    assert ((done := set_up(checkout)).returncode, done.stderr) == (0, "")
    assert [each.name for each in checkout.glob(".venv-*")] == [".venv-vllm"]


def test_setup_keeps_an_older_environment_until_the_new_one_is_whole(checkout):
    python = make_environment(checkout / ".venv-vllm", "0.1.0")
    failed = set_up(checkout)
    assert failed.returncode and f"Installing vLLM {VERSION}" in failed.stderr
    with pytest.raises(StartupError, match=r"has 0\.1\.0"):
        check_installation(python)

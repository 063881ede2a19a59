"""Other people's machines."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.processes import cgroups
from triton_ssd.serve.service import running_server
from triton_ssd.serve.triton.runtime import find_runtime

ROOT = Path(__file__).parents[2]


def write_program(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def no_system_server(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.usefixtures("no_system_server")
@pytest.mark.parametrize(
    ("function", "answer", "message"),
    [
        ("system", "Windows", "this is Windows.*\n.*WSL2"),
        ("system", "Darwin", "this is Darwin.*\n.*Docker"),
        ("machine", "aarch64", "Linux on aarch64"),
        ("libc_ver", ("glibc", "2.31"), "has glibc 2.31.*\n.*Docker"),
        ("libc_ver", ("", ""), "another C library"),
        ("python_version_tuple", ("3", "13", "0"), "this is 3.13.*\n.*conda"),
    ],
)
def test_an_unsuitable_system_is_named_before_any_model_is_looked_for(monkeypatch, function, answer, message):
    monkeypatch.setattr(platform, function, lambda: answer)
    with pytest.raises(StartupError, match=message), running_server(Settings(target="./nowhere")):
        pass


@pytest.mark.usefixtures("no_system_server")
def test_a_python_without_libpython_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: str(tmp_path))
    with pytest.raises(StartupError, match=r"needs libpython3.*\n.*apt install libpython3"):
        find_runtime()


def test_the_stubs_python_imports_what_ours_does_even_in_isolated_mode(monkeypatch, tmp_path):
    (tmp_path / "josé").mkdir()
    (tmp_path / "josé" / "user_installed.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "josé")
    command = ["python3", "-I", "-c", "import user_installed, triton_ssd; assert user_installed.__file__.isascii()"]
    assert subprocess.run(command, env=find_runtime().environment(tmp_path), timeout=60).returncode == 0


@pytest.mark.usefixtures("no_system_server")
def test_a_server_on_the_path_wins(tmp_path):
    write_program(tmp_path, "tritonserver", "")
    assert find_runtime().command(tmp_path) == [str(tmp_path / "tritonserver")]


@pytest.mark.parametrize(
    ("programs", "message"),
    [
        ({"uname": "echo MINGW64"}, "WSL2"),
        ({"uname": "echo Darwin"}, "Docker"),
        ({"getconf": "echo glibc 2.9"}, "has glibc 2.9"),
        ({"getconf": "exit 1"}, "another C library"),
        ({"python-old": 'test "$1" = -V && echo Python 3.9.2'}, "python-old is Python 3.9.2"),
    ],
)
def test_the_readmes_command_stops_before_installing_on_an_unsuitable_system(tmp_path, programs, message):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for name, body in programs.items():
        write_program(tmp_path, name, body)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "python-old"}
    done = subprocess.run(
        [tmp_path / "scripts/triton-ssd"], env=environment, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 2)
    assert message in done.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": "1000", "pod/app/cpu.max": "250 100"}),
        (
            "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc",
            {"memory/memory.limit_in_bytes": "1000"}
            | {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}
            | {"cpu,cpuacct/docker/cpu.cfs_quota_us": "-1", "cpu,cpuacct/docker/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    assert (cgroups.memory_limit(), cgroups.core_quota()) == (1000, 3)

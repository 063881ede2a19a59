"""Finding and running the tools when things go wrong. Shell scripts stand in for tools that misbehave."""

import os
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.support.commands import wait_until
from triton_ssd.bench.profiling import tools
from triton_ssd.bench.profiling.analyzer import Analyzer
from triton_ssd.bench.profiling.program import Program, ProgramError
from triton_ssd.errors import StartupError
from triton_ssd.serve.health import Health, State
from triton_ssd.serve.triton.process import is_alive

HEADINGS = "Model Config Path,Concurrency,Avg Latency (ms),p99 Latency (ms)"
ONE_ROW = f"mkdir results; printf '{HEADINGS}\\na,1,2,3\\n\\n' > results/metrics-model-inference.csv"


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Puts a program on the PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.defpath}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def write(name, body):
        (file := tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        file.chmod(0o755)
        return file

    return write


def test_tools_on_the_path_need_no_environment(script, tmp_path):
    found = script("model-analyzer", "true"), script("perf_analyzer", "true")
    assert tools.find_tools(print) == found
    assert not (tmp_path / "cache").exists()


def test_an_install_is_made_once_for_a_tool_that_does_not_run(script, monkeypatch):
    installs = []
    monkeypatch.setattr(tools, "_install", lambda folder, log: installs.append(folder) or folder.mkdir())
    analyzer, _ = script("model-analyzer", "true"), script("perf_analyzer", "exit 1")
    assert tools.find_tools(print) == tools.find_tools(print) == (analyzer, installs[0] / "bin" / "perf_analyzer")
    assert len(installs) == 1


def test_an_install_without_an_index_fails_clearly_and_does_not_count(script, monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(StartupError, match=r"(?s)No matching distribution.*needs PyPI.*\.log"):
        tools.find_tools(print)
    again = []
    monkeypatch.setattr(tools, "_install", lambda folder, log: again.append(folder))
    tools.find_tools(print)
    assert [(folder / "pyvenv.cfg").exists() for folder in again] == [True]


@pytest.mark.parametrize("ending", [KeyboardInterrupt, ProgramError])
def test_a_child_in_a_session_of_its_own_ends_with_the_program(script, tmp_path, ending):
    program = script(
        "parent", "setsid sleep 60 & echo $! > id; mv id child; until [ -e fail ]; do sleep 0.1; done; false"
    )
    children = []

    def wait():
        if children and ending is KeyboardInterrupt:
            raise KeyboardInterrupt
        if children:
            (tmp_path / "fail").touch()
            return time.sleep(0.05)
        wait_until((tmp_path / "child").exists)
        children.append(psutil.Process(int((tmp_path / "child").read_text())))
        return time.sleep(0.6)

    with pytest.raises(ending):
        Program([program], tmp_path / "log", tmp_path).run(wait)
    assert not is_alive(children[0])


@pytest.mark.parametrize(
    ("body", "state", "message"),
    [
        ("echo 'KeyError: x'; echo bye; false", State.READY, "Model Analyzer failed: KeyError: x\n.*analyzer.log"),
        ("kill -9 $$", State.READY, "ended by signal 9"),
        (ONE_ROW, State.READY, "made 1 of 2 measurements"),
        (f"{ONE_ROW}; echo 'error: no' > perf_analyzer_error.log", State.READY, "perf_analyzer failed: error: no\n"),
        ("sleep 60", State.DEGRADED, "Stopped profiling, because the draft died"),
    ],
)
def test_a_run_that_falls_short_gives_its_cause(script, tmp_path, body, state, message):
    supervisor = SimpleNamespace(check=lambda: time.sleep(0.01) or Health(state, "the draft died"))
    analyzer = Analyzer(tools.Tools(script("model-analyzer", body), tmp_path), supervisor, print)
    with pytest.raises(StartupError, match=message):
        analyzer.run(tmp_path, 2)

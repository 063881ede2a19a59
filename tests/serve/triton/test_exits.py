"""What is said of a process that has died, and what is done for one that is paused."""

import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.support.commands import wait_until
from triton_ssd.processes import exits
from triton_ssd.serve.triton.process import Stub


@pytest.mark.parametrize(("script", "code"), [("exit 3", 3), ("kill -SEGV $$", -signal.SIGSEGV)])
def test_a_process_that_nobody_has_waited_for_tells_how_it_ended(script, code):
    with subprocess.Popen(["sh", "-c", f"ulimit -c 0; read _; {script}"], stdin=subprocess.PIPE) as process:
        assert exits.zombie_exit_code(process.pid) is None
        process.stdin.close()
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        assert exits.zombie_exit_code(process.pid) == code


@pytest.mark.parametrize(
    ("number", "seconds_since_a_kill", "blamed"),
    [(signal.SIGKILL, 0, True), (signal.SIGKILL, None, False), (signal.SIGKILL, 60, False), (signal.SIGSEGV, 0, False)],
)
def test_memory_is_blamed_only_for_a_sigkill_just_after_the_kernel_has_killed(
    tmp_path, monkeypatch, number, seconds_since_a_kill, blamed
):
    (vmstat := tmp_path / "vmstat").write_text("pgfault 1\noom_kill 7\n")
    monkeypatch.setattr(exits, "_VMSTAT", vmstat)
    monkeypatch.setattr(exits, "time", SimpleNamespace(monotonic=lambda: now))
    now, watcher = 0, exits.Exits()
    vmstat.write_text(f"pgfault 2\noom_kill {7 if seconds_since_a_kill is None else 8}\n")
    watcher.watch()
    now = seconds_since_a_kill or 0
    words = " ".join(watcher.explain(-number))
    assert (number.name in words, "memory" in words) == (True, blamed)


@pytest.mark.parametrize(("version", "flag"), [("2.51.0", 1), ("2.52.0", 0), ("", 0)])
def test_only_a_tested_tritons_private_memory_is_written_to(tmp_path, monkeypatch, version, flag):
    monkeypatch.setattr("triton_ssd.serve.triton.process.SHARED_MEMORY", tmp_path)
    (tmp_path / "region").write_bytes(bytes(32))
    arguments = ["stub", "target/1/model.py", "region", "", "", "", "", "0"]
    stub = Stub(SimpleNamespace(cmdline=lambda: arguments, status=lambda: psutil.STATUS_STOPPED))
    stub.mark_healthy_if_paused(version)
    assert sum((tmp_path / "region").read_bytes()) == flag

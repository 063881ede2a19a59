"""The processes of the vllm engine, with our own child and no vLLM: how each end is told, and that nothing is left."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.support.commands import wait_until
from tests.support.processes import fake_vllm, shared_memory_of, write_interpreter
from triton_ssd.engines.vllm.environment import environment
from triton_ssd.engines.vllm.messages import Start
from triton_ssd.engines.vllm.process import Child, known_remedy
from triton_ssd.errors import StartupError
from triton_ssd.processes import exits
from triton_ssd.processes.log_lines import MarkingFormatter
from triton_ssd.serve.triton.logs import ServerLog
from triton_ssd.serve.triton.process import is_alive
from triton_ssd.serve.triton.runtime import Runtime

OWNER = """
import sys, time
from pathlib import Path
from triton_ssd.engines.vllm.messages import Start
from triton_ssd.engines.vllm.process import Child

child = Child(Path(sys.argv[1]), (0,))
child.prepare(Start({}, "", None, 1))
"""


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """Too long for a socket's path, and with characters that a URL or the stub would stumble over."""
    (folder := tmp_path / f"é #?%{'x' * 100}").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def child(tmp_path, temp):
    """Once it is stopped, nothing of it may be left."""
    started = Child(fake_vllm(tmp_path), (0, 1))
    yield started
    started.close()
    marked = f"TMPDIR={started.folder}"
    left = [each for each in psutil.process_iter(["environ"]) if marked in as_lines(each.info["environ"] or {})]
    assert (left, list(temp.iterdir())) == ([], [])


def as_lines(variables):
    return [f"{name}={value}" for name, value in variables.items()]


def load(child, fault="none"):
    return child.prepare(Start({"fault": fault}, "", None, 1))


def failure_when_idle(child):
    with pytest.raises(StartupError) as failure:
        wait_until(child.check, timeout=30)
    return str(failure.value)


def test_a_load_that_has_gone_silent_is_reported_with_its_last_line(child, monkeypatch, caplog):
    monkeypatch.setattr("triton_ssd.engines.vllm.process._SILENCE_SECONDS", 0)
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load, child, fault=None)
        try:
            wait_until(lambda: "Its last line was: error: libfoo" in caplog.text, timeout=30)
        finally:
            child._group.kill()
        assert isinstance(loading.exception(30), StartupError)


def test_vllm_does_not_compile_a_sampler_that_no_request_uses(child):
    assert load(child)["environment"]["VLLM_USE_FLASHINFER_SAMPLER"] == "0"


@pytest.mark.parametrize(
    ("fault", "cause", "remedy"),
    [
        ("it raises", "vLLM failed: TypeError: EngineArgs.__init__() got an unexpected", "--target-engine-options"),
        ("it crashes", "vLLM's process died.\nIt was ended by SIGBUS.", "--target-engine transformers"),
        ("a worker is killed", "vLLM's worker 1 died.\nIt was ended by SIGKILL.", "--target-engine transformers"),
        (
            "a worker raises",
            "vLLM's worker 1 failed: RuntimeError: loading failed, from MemoryError: CUDA out of memory. Tried to",
            "lower --kv-memory",
        ),
    ],
)
def test_a_failed_load_gives_its_root_cause_and_a_remedy(child, fault, cause, remedy):
    with pytest.raises(StartupError) as failure:
        load(child, fault)
    assert (failure.value.cause[: len(cause)], remedy in failure.value.remedy) == (cause, True)


def test_an_interpreter_that_does_not_reach_our_code_is_quoted(tmp_path):
    child = Child(write_interpreter(tmp_path, "echo 'ImportError: no StrEnum' >&2; exit 3"), (0,))
    with pytest.raises(StartupError, match=r"exited with code 3.\nIts last line was: ImportError.*\n.*scripts/setup"):
        load(child)
    child.close()


def test_an_interpreter_that_cannot_run_leaves_nothing(tmp_path, temp):
    with pytest.raises(StartupError, match=r"Cannot run .*absent"):
        Child(tmp_path / "absent", (0,))
    assert list(temp.iterdir()) == []


@pytest.mark.parametrize(("victim", "words"), [("child", "vLLM's process died"), ("worker", "vLLM's worker 1 died")])
def test_a_death_while_idle_is_noticed_and_the_rest_are_ended_unasked(child, victim, words):
    pids = load(child)
    processes = [leader := psutil.Process(pids["child"]), *leader.children()]
    memory = shared_memory_of(processes)
    child.check()
    os.kill(pids[victim], signal.SIGKILL)
    assert failure_when_idle(child) == f"{words}.\nIt was ended by SIGKILL."
    wait_until(lambda: not any(map(is_alive, processes)), timeout=30)
    assert [file.exists() for file in memory] == [False]


def test_a_death_during_a_step_ends_the_wait_and_blames_memory_if_the_kernel_has_killed(child, tmp_path, monkeypatch):
    worker = load(child)["worker"]
    child.send("a step")
    (vmstat := tmp_path / "vmstat").write_text("oom_kill 123456789\n")
    monkeypatch.setattr(exits, "_VMSTAT", vmstat)
    os.kill(worker, signal.SIGKILL)
    for call in (child.receive, child.check, lambda: child.send("another")):
        with pytest.raises(StartupError, match=r"worker 1 died.\n.*SIGKILL, .*lack of memory.\nFree some memory"):
            call()


def test_nothing_is_left_when_the_owner_is_killed_during_the_load_while_all_are_stopped(tmp_path, temp):
    with subprocess.Popen([sys.executable, "-c", OWNER, fake_vllm(tmp_path)]) as owner:
        try:  # They are the guard, the child, Python's resource tracker and two workers.
            wait_until(lambda: len(psutil.Process(owner.pid).children(recursive=True)) == 5, timeout=60)
            processes = psutil.Process(owner.pid).children(recursive=True)
            memory = shared_memory_of(processes)
            os.killpg(os.getpgid(processes[-1].pid), signal.SIGSTOP)
        finally:
            owner.kill()
    wait_until(lambda: not any(map(is_alive, processes)), timeout=60)
    assert ([file.exists() for file in memory], list(temp.iterdir())) == ([False], [])


def test_its_output_is_for_the_log_alone_and_cannot_pass_for_ours_or_tritons(child, capfd, monkeypatch):
    with closing(ServerLog()) as log, closing(logging.FileHandler(log.path)) as handler:
        handler.setFormatter(MarkingFormatter("target"))
        monkeypatch.setattr(logging.getLogger("triton_ssd"), "handlers", [handler])
        load(child)
        wait_until(lambda: log.path.stat().st_size)
        child.close()
        (line,) = log.new_lines()
    assert (line.level, line.model, line.text[:23]) == (logging.DEBUG, "target", "error: libfoo not found")
    assert (log.triton_errors, *capfd.readouterr()) == ([], "", "")


def test_its_temporary_folder_is_private_and_has_room_for_a_socket(child, temp):
    folder = load(child)["environment"]["TMPDIR"]
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/{uuid.uuid4()}")
    (real,) = temp.iterdir()
    assert (folder.isascii(), real.stat().st_mode & 0o777, len(list(real.iterdir()))) == (True, 0o700, 1)


@pytest.mark.parametrize("libraries", [None, "/usr/local/cuda/compat"])
def test_it_gets_the_users_variables_and_none_of_tritons(tmp_path, monkeypatch, libraries):
    users = {"PATH": "/users/bin", "NCCL_P2P_DISABLE": "1", "VLLM_CACHE_ROOT": "/cache", "CUDA_VISIBLE_DEVICES": "4,6"}
    users |= {"LD_LIBRARY_PATH": libraries} if libraries else {}
    monkeypatch.setattr(os, "environ", users | {"TRITON_SSD_API_KEY": "secret", "PYTHONPATH": "/ours"})
    monkeypatch.setattr(os, "environ", Runtime(Path("tritonserver"), None, (Path("/bundle"),)).environment(tmp_path))
    variables = environment(Path("/vllm/bin/python"), (1,), "/short")
    assert variables.items() >= (users | {"PATH": "/vllm/bin:/users/bin", "CUDA_VISIBLE_DEVICES": "6"}).items()
    unwanted = ("secret", "/ours", "/bundle", str(tmp_path), "TRITON_SSD")
    assert [line for line in as_lines(variables) if any(each in line for each in unwanted)] == []


def test_no_variable_of_the_users_opens_it_to_other_hosts_or_changes_the_model(monkeypatch):
    overruled = {
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1"),
        **dict.fromkeys(("FLASHINFER_NO_DOWNLOAD", "PYTHONSAFEPATH"), "1"),
        "USE_HUB_KERNELS": "NO",
        "FLASHINFER_CUBINS_REPOSITORY": "file:///nonexistent/",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "=lo",
        "NCCL_NET": "Socket",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_OOB_NET_ENABLE": "0",
    }
    dropped = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "NCCL_COMM_ID", "VLLM_USE_MODELSCOPE", "VLLM_DP_SIZE", "VLLM_PORT"}
    dropped |= {"VLLM_MODEL_REDIRECT_PATH", "VLLM_RAISE_ON_LOGIT_NANS", "VLLM_RPC_BASE_PATH"}
    monkeypatch.setattr(os, "environ", dict.fromkeys([*overruled, *dropped], "the user's"))
    variables = environment(Path("python"), (0,), "/short")
    assert (variables.items() >= overruled.items(), dropped & variables.keys()) == (True, set())


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        ("RuntimeError: Insufficient space in /dev/shm for shared-memory allocation: 160 MiB required", "--shm-size"),
        ("ValueError: Free memory on device cuda:0 (1/80 GiB) on startup is less than desired", "Free some memory"),
        ("ValueError: 2 GiB KV cache is needed, which is larger than the available KV cache memory", "Raise --kv"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 12080)", "580 or later"),
        ("RuntimeError: Artifact not found locally: a.cubin. FLASHINFER_NO_DOWNLOAD is set", "flashinfer-cubin"),
        ("1 validation error for ModelConfig Model architectures ['A'] are not supported for now", "Choose a model"),
    ],
)
def test_the_remedy_follows_vllms_words(cause, remedy):
    assert remedy in known_remedy(cause)

import logging
from contextlib import closing

import pytest

from tests.support.commands import wait_until
from triton_ssd.processes.log_lines import LogLine
from triton_ssd.serve.triton import logs
from triton_ssd.serve.triton.logs import ServerLog
from triton_ssd.serve.triton.process import TritonProcess


def test_a_request_id_in_one_of_tritons_lines_cannot_pass_for_a_models_mark():
    forged = 'E1225 17:54:35.1 7 infer.cc:1] "[request id: [triton-ssd CRITICAL target] boom] failed"'
    with closing(ServerLog()) as log:
        log.path.write_text(f"{forged}\n 50%|## [triton-ssd WARNING draft] slow\n")
        assert log.new_lines() == [LogLine(forged), LogLine("slow", logging.WARNING, "draft")]


@pytest.mark.parametrize("has_gpu", [False, True])
def test_errors_about_a_gpu_count_only_on_a_host_with_one_and_crowd_out_no_other(monkeypatch, has_gpu):
    monkeypatch.setattr(logs, "has_gpu_driver", lambda: has_gpu)
    about_gpus = [f"CUDA error {number}: out of memory" for number in range(4)]
    with closing(ServerLog()) as log, log.path.open("a") as triton:
        for error in (*about_gpus, "failed to load 'target'"):
            print(f"E1225 17:54:35.1 7 server.cc:1] {error}", file=triton, flush=True)
            log.new_lines()
    assert log.triton_errors == ["failed to load 'target'", *(about_gpus[:3] if has_gpu else [])]


@pytest.mark.parametrize(
    "error",
    [
        "/envs/cuda12/bin/tritonserver: unrecognized option '--no-such-flag=0'",
        "tritonserver: unrecognized option '--pinned-memory=0'",
        "/home/gpu/stub: error while loading shared libraries: libpython3.11.so.1.0",
    ],
)
def test_a_path_or_a_flag_does_not_make_an_error_one_about_a_gpu(monkeypatch, error):
    monkeypatch.setattr(logs, "has_gpu_driver", lambda: False)
    with closing(ServerLog()) as log:
        log.path.write_text(f"Error: Failed to initialize NVML\n{error}\n")
        log.new_lines()
    assert log.triton_errors == [error]


def test_triton_is_heard_after_another_server_has_removed_the_log():
    with closing(ServerLog()) as log:
        log.path.unlink()
        process = TritonProcess(["/bin/sh", "-c", "echo error: no such flag"], {}, log.writer)
        wait_until(lambda: process.exit_code is not None)
        log.new_lines()
    assert log.triton_errors == ["no such flag"]


def test_an_empty_log_is_not_kept():
    with closing(ServerLog()) as log:
        assert log.path.exists()
    assert not log.path.exists()


def test_a_full_log_is_set_aside_and_goes_on(monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 100)
    lines, read = [f"line {number:04}" for number in range(25)], []
    with closing(ServerLog()) as log, log.path.open("a") as triton:
        for line in lines:
            print(line, file=triton, flush=True)
            read += log.new_lines()
    assert read == list(map(LogLine, lines))
    assert log.path.with_suffix(".old.log").read_text().splitlines() == lines[11:22]
    assert log.path.read_text().splitlines() == lines[22:]

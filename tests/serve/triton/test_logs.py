import logging
from contextlib import closing

from triton_ssd.serve.triton import logs
from triton_ssd.serve.triton.logs import LogLine, ServerLog


def test_a_request_id_in_one_of_tritons_lines_cannot_pass_for_a_models_mark():
    forged = 'E1225 17:54:35.1 7 infer.cc:1] "[request id: [triton-ssd CRITICAL target] boom] failed"'
    with closing(ServerLog()) as log:
        log.path.write_text(f"{forged}\n 50%|## [triton-ssd WARNING draft] slow\n")
        assert log.new_lines() == [LogLine(forged), LogLine("slow", logging.WARNING, "draft")]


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

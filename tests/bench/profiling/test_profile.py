"""The command, with the real Model Analyzer and perf_analyzer."""

import csv
import re
import signal

import pytest

from tests.support.commands import wait_until
from tests.support.serving import log_fields
from triton_ssd.engines.native.pool import PAGE_TOKENS

OUTPUT = "a b=é $(c) 'd'"  # Model Analyzer splits its commands at spaces and at `=`.
TOKENS = 24


@pytest.fixture
def profile(command, tiny, sibling, tmp_path):
    (tmp_path / "prompts.txt").write_text('Say "é" \\ {0} $HOME\nOnce upon a time\n')
    pair = (f"--target={tiny()}", f"--draft={sibling(tiny())}", "--dtype=float32")
    common = (*pair, "--prompts=prompts.txt", f"--max-tokens={TOKENS}", f"--output={OUTPUT}")
    return lambda *flags: command("profile", *common, *flags, env={"XDG_STATE_HOME": str(tmp_path / "state")})


def table(text, heading):
    lines = text[text.index(heading) :].split("\n\n")[0].splitlines()
    return [line.split() for line in lines[2:]]


def requests_by_variant(tmp_path):
    """The whole answers in Triton's log, for each orchestrator that gave some."""
    (log,) = (tmp_path / "state").rglob("triton-*.log")
    parts = log.read_text().split("successfully loaded 'orchestrator'")
    lines = [re.findall(rf"\] request (.* output_tokens={TOKENS} .*)", part) for part in parts]
    return [[log_fields(line) for line in own] for own in lines if own]


def total(requests, name):
    return sum(int(request[name]) for request in requests)


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("unhurried_draft")
def test_a_sweep_measures_each_variant_and_names_the_winner(profile, tmp_path):
    fixed = ("--proposal=chain", "--confidence=0", "--fallback=redraft", "--long-match=0")
    run = profile(*fixed, "--clients=1,2", "--lookahead=1", "--branches=32", "--lookaheads=1,3", "--branch-counts=1")
    run.process.wait(800)
    assert (run.finish().process.returncode, run.leftovers()) == (0, []), run.stderr

    _, default, short, _ = variants = requests_by_variant(tmp_path)
    for requests, lookahead in zip(variants, (1, 1, 1, 3), strict=True):
        assert {each["mode"] for each in requests} == {"ssd"}
        assert lookahead / 2 < total(requests, "drafted") / (total(requests, "rounds") - len(requests)) <= lookahead
        assert all(int(each["prompt_tokens"]) - int(each["cached_tokens"]) <= PAGE_TOKENS for each in requests)
    misses = [total(requests, "cache_misses") / len(requests) for requests in (default, short)]
    assert misses[0] < misses[1] / 2  # 32 branches, and one

    loads, sweep = table(run.stdout, "The ensemble"), table(run.stdout, "The orchestrator")
    assert [row[0] for row in loads] == ["1", "2"]
    assert float(loads[1][1]) == pytest.approx(2 * TOKENS * 1000 / float(loads[1][2]), rel=0.05)
    names = {row[5].removeprefix("orchestrator_config_"): row[:2] for row in sweep}
    assert names == {"default": ["1", "32"], "0": ["1", "1"], "1": ["3", "1"]}
    with (tmp_path / OUTPUT / "sweep/results/metrics-model-inference.csv").open() as file:
        latencies = {row["Model Config Path"]: float(row["Avg Latency (ms)"]) for row in csv.DictReader(file)}
    assert [latencies[row[5]] for row in sweep] == sorted(latencies.values())
    assert run.stdout.endswith(f"--mode ssd --lookahead {sweep[0][0]} --branches {sweep[0][1]}\n")

    reports = [tmp_path / line.strip() for line in run.stdout.splitlines() if "/reports/" in line]
    summaries = [report.parent.name for report in reports if "summaries" in report.parts]
    assert summaries == ["ensemble", "orchestrator"]
    assert all(report.stat().st_size > 1000 for report in reports)


def measuring(run):
    def found():
        assert run.process.poll() is None, run.stderr
        return [each for each in run.descendants() if "--input-data" in (each.info["cmdline"] or ())]

    wait_until(found, timeout=600)


@pytest.mark.timeout(900)
def test_ctrl_c_leaves_no_process(profile):
    measuring(run := profile("--clients=1"))
    run.process.send_signal(signal.SIGINT)
    assert run.finish().process.returncode != 0
    assert (run.leftovers(), run.stdout, "Traceback" in run.stderr) == ([], "", False)


@pytest.mark.timeout(900)
def test_no_figures_come_from_a_server_that_has_lost_its_draft(profile):
    measuring(run := profile("--clients=1"))
    next(each for each in run.descendants() if "/draft/1/model.py" in " ".join(each.info["cmdline"][:2])).kill()
    assert "the draft model died" in run.finish().error[0]
    assert (run.leftovers(), run.stdout) == ([], "")

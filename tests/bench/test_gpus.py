"""The GPUs that each contender uses, and what a further one buys."""

from io import StringIO
from types import SimpleNamespace

import pytest
from rich.console import Console

from triton_ssd.bench.conclusions import gpu_conclusions, what_gpus_buy
from triton_ssd.bench.measure import Job, Label, Run, Wave
from triton_ssd.bench.report import Report, as_json
from triton_ssd.bench.results import Speedup
from triton_ssd.bench.server import BenchServer
from triton_ssd.bench.tables import as_tables
from triton_ssd.bench.tuning import judge

AR, SD, SSD, AUTO = Label("ar", gpus=4), *(Label(mode, gpus=5) for mode in ("sd", "ssd", "auto"))
PEER, REMOTE = Label("vllm", gpus=4), Label("remote")


def waves(seconds, clients=1):
    """Each contender takes its seconds for the second token of every answer."""
    runs = {label: [Run(0, [0, taken])] * clients for label, taken in seconds.items()}
    return [Wave(0, [Job("", 2, seed=prompt)] * clients, runs) for prompt in range(3)]


def printed(report):
    console = Console(file=StringIO(), width=1000)
    for _, table in as_tables(report):
        console.print(table)
    return " ".join(console.file.getvalue().split())


@pytest.mark.parametrize(
    ("devices", "simulated", "gpus"),
    [
        ([(0, 1), (2,)], "", [2, 3, 3, 3]),
        ([(0, 1), (1,)], "", [2, 2, 2, 2]),
        ([(0,), ()], "", [1, 1, 1, 1]),
        ([(0, 1)], "", [2, 2, 2, 2]),
        ([(), (0,)], "", [None, 1, 1, 1]),
        ([(), ()], "", [None] * 4),
        ([(0,), (1,)], "7 ms", [None] * 4),
    ],
    ids=["own GPU", "shared GPU", "draft on a CPU", "lookup", "target on a CPU", "no GPU", "simulated"],
)
def test_a_mode_counts_the_gpus_of_the_models_that_it_runs(devices, simulated, gpus):
    plans = [SimpleNamespace(dtype="", is_exact=False, placement=SimpleNamespace(gpus=own)) for own in devices]
    server = BenchServer(SimpleNamespace(plans=plans), None, simulated)
    assert [each.label.gpus for each in server.contenders([AR, SD, SSD, AUTO])] == gpus


def test_tables_and_json_divide_the_speed_by_the_gpus():
    seconds = {AR: 0.01, SSD: 0.005, REMOTE: 0.02}
    report = Report({}, [AR, SSD], waves=waves(seconds) + waves(seconds, clients=2))
    found = as_json(report)
    rows = [(row["gpus"], row["tokens_per_second_per_gpu"]) for row in found["concurrency"]]
    assert rows == [(4, 25), (5, 40), (None, None), (4, 100), (5, 160), (None, None)]
    assert [row["speedup_per_gpu"] for row in found["comparisons"][:2]] == [{"ratio": 1.6, "error": 0}, None]
    for row in ("ssd - 200.0 5 40.0", "remote - 50.0 - -", "ssd 800.0 5 160.0", "ssd ar 2.00 ±0.00 1.60 ±0.00"):
        assert row in printed(report)


def test_without_gpus_nothing_speaks_of_them():
    labels = [Label("ar"), Label("ssd")]
    report = Report({}, labels, waves=waves(dict.fromkeys(labels, 1)))
    assert "GPU" not in printed(report) and list(gpu_conclusions(report)) == []


@pytest.mark.parametrize(
    ("ratio", "ending"),
    [
        (2, "or 1.60 ±0.04 times per GPU. The further GPU buys faster answers, and more tokens for each GPU."),
        (1.3, "buys faster answers, but about as many tokens for each GPU."),
        (1.12, "buys faster answers, but fewer tokens for each GPU."),
        (1.05, "buys nothing beyond the noise."),
        (0.8, "buys nothing."),
    ],
)
def test_a_further_gpu_is_judged_by_the_speed_and_by_the_speed_per_gpu(ratio, ending):
    assert what_gpus_buy(SSD, AR, Speedup(ratio, 0.05)).endswith(ending)


@pytest.mark.parametrize(
    ("ours", "rival"), [(SSD, "vllm on 4, or 1.60"), (Label("ssd", gpus=4), "vllm on 4.")], ids=["more", "the same"]
)
def test_bench_sets_its_fastest_mode_against_the_fastest_rival_under_each_condition(ours, rival):
    seconds = {AR: 3, ours: 1, PEER: 2, REMOTE: 0.5}
    alone, together = gpu_conclusions(Report({}, [AR, ours], waves=waves(seconds) + waves(seconds, clients=2)))
    facts = f"ssd on {ours.gpus} GPUs has 2.00 ±0.00 times the speed of {rival}"
    assert alone.startswith(f"Greedy, one request at a time: {facts}")
    assert together.startswith(f"Greedy, 2 clients: {facts}")


def test_tune_says_what_the_gpu_of_the_draft_buys():
    verdict = judge(waves({AR: 8, SD: 3, SSD: 2, AUTO: 4})).as_json()
    assert (verdict["chosen"], verdict["gpus"]) == ("ssd", 5)
    assert verdict["summary"][1].startswith("ssd on 5 GPUs has 4.00 ±0.00 times the speed of ar on 4, or 3.20 ±0.00")
    assert "ssd would have 1.20 ±0.00 times" in verdict["summary"][2]


def test_tune_says_how_to_free_a_gpu_that_buys_nothing():
    summary = " ".join(judge(waves({AR: 1, SD: 3, SSD: 2, AUTO: 2})).sentences())
    assert "The further GPU buys nothing." in summary and "--draft ngram" in summary


def test_tune_has_no_further_gpu_to_judge_if_the_models_share_one():
    seconds = {Label(mode, gpus=1): taken for mode, taken in {"ar": 8, "sd": 3, "ssd": 2, "auto": 4}.items()}
    assert "GPU" not in " ".join(judge(waves(seconds)).sentences())

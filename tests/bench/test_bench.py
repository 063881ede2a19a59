import json
import threading
from types import SimpleNamespace

import pytest

from triton_ssd.bench.concurrency import measure_concurrency, throughput
from triton_ssd.bench.measure import Run, measure
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.bench.report import summarize
from triton_ssd.errors import StartupError
from triton_ssd_client import Stats


def write(folder, name, data):
    (folder / name).write_bytes(data)
    return folder / name


def test_bench_compares_the_modes_and_transformers(command, tiny, tmp_path):
    pair = ("--target", tiny(), "--draft", tiny(vocab_size=320), "--dtype=float32")
    sizes = ("--lookaheads=2,4", "--num-prompts=2", "--max-tokens=10")
    extras = ("--clients=2", "--contexts=20,200", "--second-turn=80")
    done = command("bench", *pair, *sizes, *extras, "--json=out.json").finish()
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["format_version"] == 1
    assert [(row["mode"], row["lookahead"]) for row in report["results"]] == [
        *[("ar", None), ("sd", 2), ("sd", 4), ("ssd", 2), ("ssd", 4)],
        *[("transformers", None), ("transformers-assisted", None)],
    ]
    for row in report["results"]:
        assert row["decode_tokens_per_second"] > 0
        assert row["equal_outputs"] == 2
        assert (row["hit_rate"] is not None) == (row["mode"] == "ssd")
        assert f"{row['decode_tokens_per_second']:.1f}" in done.stdout
        assert row["cached_tokens"] == 0  # though the modes get the same prompts
    assert done.leftovers() == []

    assert [row["clients"] for row in report["concurrency"]] == [1, 2] * 5
    for row in report["concurrency"]:
        assert (row["requests"], row["equal_outputs"]) == (2, 2)
        assert f"{row['total_tokens_per_second']:.1f}" in done.stdout

    assert [row["prompt_tokens"] for row in report["contexts"]] == [20, 200] * 5
    assert report["contexts"][0]["rounds"] == 3 * 9
    for row in report["contexts"]:
        assert row["overhead_seconds"] > 0 and row["round_seconds"] > 0
        assert row["overhead_seconds"] < row["round_seconds"] or row["mode"] == "ssd"
        assert (row["drafted_tokens"] > row["rounds"]) == (row["mode"] != "ar")

    assert len(report["second_turn"]) == 5
    for row in report["second_turn"]:
        assert 80 < row["cached_tokens"] < row["prompt_tokens"]
        assert row["equal_output"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--modes=ar,fast", "'fast'"),
        ("--lookaheads=2,x", "'x'"),
        ("--json=no/out.json", "Cannot write"),
        ("--clients=4,0", "--clients cannot be '4,0'"),
        ("--clients=17", "17 clients need a prompt each"),
        ("--contexts=400 --modes=transformers", "time the server"),
    ],
)
def test_a_wrong_flag_is_refused_before_a_server_starts(command, flag, message):
    assert message in command("bench", "--target=./nowhere", *flag.split()).finish().error[0]


def test_decode_speed_leaves_out_the_first_tokens_and_their_wait(monkeypatch):
    run = Run(started=0)
    for now, tokens in [(5.0, [1, 2]), (6.0, [3]), (7.0, [4, 5, 6])]:
        monkeypatch.setattr("triton_ssd.bench.measure.time", SimpleNamespace(perf_counter=lambda now=now: now))
        run.add(tokens)
    assert (run.first_token_seconds, run.decode_tokens, run.decode_seconds) == (5, 4, 2)


def test_results_pool_the_prompts():
    runs = [
        Run(0, [1], 1, decode_tokens=10, decode_seconds=1, stats=Stats(3, 10, 9, 1, 1, 0.5, 1, 1)),
        Run(0, [2], 3, decode_tokens=10, decode_seconds=4, stats=Stats(9, 30, 1, 8, 0, 0.0, 3, 4)),
    ]
    result = summarize(SimpleNamespace(mode="ssd", lookahead=4, dtype="int8"), runs, [runs[0], runs[0]])
    assert (result.decode_tokens_per_second, result.first_token_seconds, result.equal_outputs) == (4, 2, 1)
    assert (result.acceptance_rate, result.hit_rate, result.bubble_ratio) == (0.25, 0.9, 0.1)


def timed(started, arrivals, token=0):
    return Run(started, [token] * len(arrivals), first_token_seconds=arrivals[0] - started, arrivals=arrivals)


def test_total_throughput_has_prefill_in_it_and_decode_throughput_only_the_time_when_all_decode():
    wave = {0: timed(0, [2, 3, 4, 5, 5, 6]), 1: timed(0, [4, 5, 6, 8], token=1)}
    row = throughput(SimpleNamespace(mode="sd", lookahead=4), [wave], [wave[0], timed(0, [1, 2, 3, 4], token=2)])
    assert (row.total_tokens_per_second, row.decode_tokens_per_second) == (10 / 8, 5 / 2)
    assert (row.clients, row.requests, row.first_token_seconds, row.equal_outputs) == (2, 2, 3, 1)


def test_clients_that_never_decode_together_have_no_decode_throughput():
    wave = {0: timed(0, [1, 2]), 1: timed(0, [3, 4])}
    row = throughput(SimpleNamespace(mode="ar", lookahead=None), [wave], wave)
    assert (row.total_tokens_per_second, row.decode_tokens_per_second) == (1, None)


def test_the_clients_of_a_wave_run_at_once_on_distinct_prompts():
    together, seen = threading.Barrier(2, timeout=60), []

    def run(prompt, max_tokens):
        seen.append(prompt)
        together.wait()
        return timed(0, [1, 2], token=prompt)

    contender, alone = SimpleNamespace(mode="ar", lookahead=None, run=run), [timed(0, [1, 2], each) for each in "abc"]
    rows = measure_concurrency([contender], [alone], "abc", [1, 2], 2, lambda text: None)
    assert [(row.clients, row.requests, row.equal_outputs) for row in rows] == [(1, 3, 3), (2, 4, 4)]
    assert (sorted(seen[:2]), sorted(seen[2:])) == (["a", "b"], ["a", "c"])


def test_contenders_take_turns_in_going_first():
    order = []
    contenders = [
        SimpleNamespace(mode=name, run=lambda prompt, _, name=name: order.append(name) or prompt) for name in "ab"
    ]
    assert measure(contenders, ["one", "two"], 5, lambda text: None) == [["one", "two"]] * 2
    assert "".join(order) == "ab" + "abba"  # The first two warm up.


def test_prompt_files_are_mixed_and_read_as_people_save_them(tmp_path):
    first = write(
        tmp_path, "a.jsonl", '\ufeff{"prompt": "a\u2028é"}\r\n\r\n{"prompt": "b"}\r\n{"prompt": "c"}'.encode()
    )
    second = write(tmp_path, "b.jsonl", b'{"id": 1, "prompt": "x"}\n')
    assert load_prompts([first, second], 9) == ["a\u2028é", "x", "b", "c"]
    assert load_prompts([first, second], 2) == ["a\u2028é", "x"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "has no prompts"),
        (b'{"prompt": "a"}\nplain text', "line 2 is not JSON"),
        (b'{"question": "a"}', 'line 1 has no text under "prompt"'),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_prompt_file_names_the_line(tmp_path, data, message):
    with pytest.raises(StartupError, match=message):
        load_prompts([write(tmp_path, "prompts.jsonl", data)], 5)

import threading
from dataclasses import replace
from io import StringIO
from types import SimpleNamespace

import pytest
from rich.console import Console

from triton_ssd.bench.conclusions import conclusion
from triton_ssd.bench.input_files import Question, from_user
from triton_ssd.bench.long_prompts import measure_rounds, measure_second_turn
from triton_ssd.bench.measure import Job, Label, Run, ServerContender, Wave, measure, warm_up
from triton_ssd.bench.plots import pictures, write_plots
from triton_ssd.bench.report import Report, as_json
from triton_ssd.bench.results import Percentiles, Results, decoding, speedup, whole
from triton_ssd.bench.tables import as_tables, legend
from triton_ssd.bench.workload import Workload
from triton_ssd.checkpoints.hub import find_model
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Stats

AR, SD, SSD = (Label(mode, dtype="int8", is_exact=True) for mode in ("ar", "sd", "ssd"))


def timed(*arrivals, token=0, stats=None):
    return Run(0, list(arrivals), [token] * len(arrivals), stats=stats)


def wave(prompt, runs, repeat=0, temperature=0, task=""):
    return Wave(repeat, [Job("", 9, temperature, prompt, task)], {label: [run] for label, run in runs.items()})


def quiet(text):
    pass


def test_decode_speed_leaves_out_the_first_tokens_and_their_wait():
    assert decoding([timed(5, 5, 6, 7, 7, 7)]) == (4, 2)


def test_total_throughput_has_prefill_in_it_and_decode_throughput_only_the_time_when_all_decode():
    runs = [timed(2, 3, 4, 5, 5, 6), timed(4, 5, 6, 8)]
    assert (whole(runs), decoding(runs)) == ((10, 8), (5, 2))
    assert decoding([timed(1, 2), timed(3, 4)]) == (0, 0)


def test_a_row_pools_prompts_and_repeats():
    first = timed(1, *[2] * 10, stats=Stats(3, 10, 9, 1, 1, 0.5, 1, 1))
    second = timed(3, *[7] * 10, stats=Stats(9, 30, 1, 8, 0, 0.0, 3, 4))
    (row,) = Results([wave(0, {SSD: first}), wave(1, {SSD: second}, repeat=1)], ()).overall()
    assert (row.decode_tokens_per_second, row.repeats, row.first_token_seconds) == (4, [10, 2.5], 2)
    assert (row.acceptance_rate, row.hit_rate, row.bubble_ratio, row.tokens_per_round) == (0.25, 0.9, 0.1, 2)
    assert row.inter_token_percentiles == Percentiles(0, pytest.approx(0.1), pytest.approx(3.43))


def test_a_speedup_has_the_standard_error_of_its_prompts():
    """With equal times for `sd`, the ratio is a mean, whose standard error is known."""
    waves = [wave(prompt, {AR: timed(0, seconds), SD: timed(0, 1)}) for prompt, seconds in enumerate((1, 2, 6))]
    for some in (waves, waves * 2):  # A repeat is no new prompt.
        result = speedup(some, SD, AR)
        assert (result.ratio, result.error, result.is_gain) == (pytest.approx(3), pytest.approx((7 / 3) ** 0.5), False)
    assert speedup(waves[:1], SD, AR).error is None


def test_modes_are_compared_at_their_fastest():
    slow, fast = replace(SD, lookahead=1), replace(SD, lookahead=2)
    waves = [wave(0, {slow: timed(1, 7), fast: timed(2, 5), SSD: timed(1, 3)})]
    (comparison,) = Results(waves, ()).comparisons()
    assert (comparison.over, comparison.speedup.ratio, comparison.first_token_speedup) == ("sd K=2", 1.5, 2)


@pytest.mark.parametrize(("temperature", "seed_fixes_text", "unequal"), [(0, False, 1), (1, True, 1), (1, False, 0)])
def test_an_answer_that_should_be_equal_and_is_not_gets_a_warning(temperature, seed_fixes_text, unequal):
    waves = [wave(0, {AR: timed(1, 2), SD: timed(1, 2, token=token)}, token, temperature) for token in (0, 1)]
    report = Report({}, [AR, SD], seed_fixes_text=seed_fixes_text, complete=True, waves=waves)
    assert [(row.label, row.equal_outputs) for row in report.unequal()] == [(SD, 1)] * unequal
    assert ["that is a bug" in warning for warning in report.warnings()] == [True] * unequal


def test_a_simulation_is_labelled_everywhere_and_names_stay_text(tmp_path):
    waves = [wave(number, {AR: timed(1, 2)}, task=task) for number, task in enumerate(["$\\x$", "[red]\x1b[2J"])]
    report = Report({"models": ["tiny"]}, [AR], simulated="15 ms", waves=waves)
    console = Console(file=StringIO(), markup=False)
    for caption, table in as_tables(report):
        assert caption.startswith("SIMULATED (15 ms)")
        console.print(table)
    assert "[red] [2J" in console.file.getvalue()
    assert {picture.get_suptitle() for _, picture in pictures(report)} == {"SIMULATED (15 ms)"}
    assert as_json(report)["simulated"] == "15 ms" and as_json(report)["results"][0]["simulated"]
    assert as_json(report)["results"][0]["first_token_seconds"] is None
    write_plots(report, tmp_path)  # which would fail on \x as mathematics
    assert {file.stem for file in tmp_path.iterdir()} == {"speed", "inter-token", "tasks"}


@pytest.mark.parametrize(
    ("seconds", "ending"),
    [
        ({"ar": 3, "auto": 1}, "auto was the fastest, at 3.00 times the speed of ar. Keep the default mode."),
        ({"ar": 3, "sd": 1, "auto": 1.05}, "of auto, which is within the noise. Keep the default mode."),
        ({"ar": 3, "sd": 1, "auto": 2}, "at 2.00 times the speed of auto. To use it, serve with --mode sd."),
        ({"ar": 3, "peer": 1}, "Run `triton-ssd tune` to see whether other settings close the gap."),
        ({"ar": 3}, "or use prompts that call for longer answers."),
    ],
)
def test_a_benchmark_ends_with_what_won_and_what_to_do(seconds, ending):
    runs = {Label(name): timed(0, taken) for name, taken in seconds.items()}
    report = Report({}, [label for label in runs if label.mode != "peer"], waves=[wave(0, runs)])
    assert conclusion(report).endswith(ending)


def test_each_column_is_explained_once():
    tables, explained = [table for _, table in as_tables(Report({}, [AR], waves=[wave(0, {AR: timed(0, 1)})]))], set()
    assert "  hits: the share of outcomes that the draft had predicted" in legend(tables[0], explained)
    assert legend(tables[0], explained) == []


def recorder(label, log, concurrent=True):
    return SimpleNamespace(label=label, concurrent=concurrent, run=lambda job: log.append((label.mode, job)))


def test_contenders_take_turns_in_going_first():
    log = []
    waves = list(measure([recorder(AR, log), recorder(SD, log)], [["one"], ["two"]], 2, quiet))
    assert " ".join(mode for mode, _ in log) == "ar sd sd ar sd ar ar sd"
    assert [(each.repeat, list(each.runs)) for each in waves] == [(0, [AR, SD])] * 2 + [(1, [AR, SD])] * 2


def test_the_clients_of_a_wave_run_at_once():
    together, log = threading.Barrier(2, timeout=60), []
    contender = SimpleNamespace(label=SD, concurrent=True, run=lambda job: (together.wait(), job)[1])
    (done,) = measure([contender, recorder(AR, log, concurrent=False)], [["one", "two"]], 1, quiet)
    assert (done.runs, log) == ({SD: ["one", "two"]}, [])


def test_a_reused_prompt_is_read_once_by_a_mode_that_drafts():
    log = []
    list(measure([recorder(AR, log), recorder(SD, log)], [[Job("", 64)]], 1, quiet, reuse_prompts=True))
    assert [(mode, job.max_tokens) for mode, job in log] == [("sd", 4), ("ar", 64), ("sd", 64)]
    assert {job.salt for _, job in log} == {log[0][1].salt} != {""}


def test_a_request_sets_only_what_its_label_names_and_starts_cold():
    plain, tuned = ServerContender(None, SSD), ServerContender(None, Label("ssd", 3, (("branches", 4),)))
    first, second = plain.options(Job("", 9)), tuned.options(Job("", 9))
    assert (first["num_draft_tokens"], first["speculation"]) == (None, None)
    assert (second["num_draft_tokens"], second["speculation"]) == (3, {"branches": 4})
    assert first["cache_salt"] != second["cache_salt"]


class Remembering:
    """A client whose server notes each request that could have looked up an earlier one's answer."""

    def __init__(self):
        self.salts, self.stored, self.found = [], set(), []

    def stream(self, prompt, cache_salt, lookup_answers, **_):
        self.salts.append(cache_salt)
        if lookup_answers is not False:
            self.found += [prompt] * (cache_salt in self.stored)
            self.stored.add(cache_salt)
        yield SimpleNamespace(token_ids=[1], text="a", stats=Stats(rounds=2), prompt_tokens=1)


def test_no_contender_can_look_up_an_answer_of_a_rival_a_warm_up_or_a_repeat(tiny):
    tokenizer, client = Tokenizer(find_model(str(tiny()), None, with_tokenizer=True)), Remembering()
    contenders, waves = [ServerContender(client, label) for label in (SD, SSD)], [[Job("a", 9)], [Job("b", 9)] * 2]
    warm_up(contenders, waves, quiet)
    for reuse_prompts in (False, True):
        list(measure(contenders, waves, 2, quiet, reuse_prompts))
    measure_rounds(contenders, tokenizer, [20, 40], 9, 2, quiet)
    measure_second_turn(contenders[0], tokenizer, 20, quiet)
    assert len(set(client.salts)) < len(client.salts) and client.stored and not client.found


def test_a_workload_fills_its_waves_and_names_a_prompt_that_does_not_fit(tiny):
    tokenizer = Tokenizer(find_model(str(tiny()), None, with_tokenizer=True))
    questions = [Question(from_user("x" * length), "", f"line {length}") for length in (1, 2, 3, 40)]
    workload = Workload(questions, 3, 10, clients=(1, 2, 4))
    waves = [[job.seed for job in jobs] for jobs in workload.waves(tokenizer)]
    assert waves == [[0], [1], [2], [0, 1], [2, 3], [0, 1, 2, 3]]
    workload.check(tokenizer, 68)
    with pytest.raises(StartupError, match="line 40 has 58 tokens"):
        workload.check(tokenizer, 67)

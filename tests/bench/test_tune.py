import json
import tomllib

import pytest
from typer.testing import CliRunner

from triton_ssd.bench.lineup import choices_of
from triton_ssd.bench.measure import Job, Label, Run, Wave
from triton_ssd.bench.tuning import judge, search, settings_file
from triton_ssd.bench.workload import Workload
from triton_ssd.cli.main import app
from triton_ssd.config.settings import Settings, load_settings
from triton_ssd.errors import StartupError


def test_tune_writes_settings_that_serve_takes(command, tiny, sibling, tmp_path):
    (tmp_path / "prompts.txt").write_text("One\nTwo\nThree\n")
    pair = ("--target", tiny(), "--draft", sibling(tiny()), "--dtype=float32", "--branches=3")
    done = command("tune", *pair, "--prompts=prompts.txt", "--max-tokens=6", "--json=out.json").finish()
    assert done.process.returncode == 0, done.stderr
    report, settings = json.loads((tmp_path / "out.json").read_text()), load_settings(tmp_path / "triton-ssd.toml", {})
    rows = {row["mode"]: row for row in report["results"]}
    assert list(rows) == ["ar", "sd", "ssd", "auto"]
    assert [(row["requests"], row["equal_outputs"]) for row in rows.values()] == [(2, 2)] * 4
    chosen = rows[settings.mode]
    assert (chosen["name"], chosen["lookahead"]) == (report["verdict"]["chosen"], settings.lookahead)
    assert (settings.target, settings.dtype, settings.branches) == (str(tiny()), "float32", 3)
    assert "fallback=ngram" in done.stderr and "branches=" not in done.stderr
    assert all(sentence in done.stdout for sentence in report["verdict"]["summary"])
    assert done.leftovers() == []


def racing(speed):
    tried = []

    def race(step, labels):
        tried.extend(labels)
        return {label: speed(label.mode, **choices_of(label)) for label in labels}

    return race, tried


def test_the_search_builds_on_what_won_and_ignores_a_tiny_gain():
    def speed(mode, proposal="tree", lookahead=16, confidence=0, branches=64, fallback="auto", long_match=2):
        length = lookahead == 7 if mode == "ssd" else confidence == 0.4
        return 10 + length + (lookahead == 7 and branches == 16) + 0.1 * (fallback == "ngram") - (long_match == 0)

    best = search(["sd", "ssd"], (), 32, racing(speed)[0])
    assert [label.name for label in best] == ["sd confidence=0.4", "ssd K=7 branches=16"]


def test_the_search_leaves_alone_what_the_user_set_and_what_the_engine_cannot_do():
    race, tried = racing(lambda mode, **choices: 1)
    search(["sd", "ssd"], {"confidence", "fallback", "long_match"}, 3, race)
    assert {control for label in tried for control in choices_of(label)} == {"proposal", "lookahead", "branches"}
    assert {label.lookahead for label in tried} == {None, 3}


def waves(**seconds):
    """For each mode, how long each prompt's second token took."""
    return [
        Wave(0, [Job("", 2, seed=prompt)], {Label(mode): [Run(0, [0, own[prompt]])] for mode, own in seconds.items()})
        for prompt in range(3)
    ]


@pytest.mark.parametrize(
    ("ssd", "auto", "pays", "chosen", "answer"),
    [
        ((2, 2, 2), (3, 3, 3), True, "ssd", "SSD pays here: it has 4.00 ±0.00 times the speed of ar, and 2.00 ±0.00"),
        ((2, 2, 2), (1, 2, 4), True, "auto", "SSD pays"),
        ((6, 6, 6), (5, 5, 5), False, "sd", "SSD does not pay"),
        ((2, 4, 5), (3, 3, 3), None, "auto", "SSD is too close to call"),
    ],
)
def test_a_verdict_rests_only_on_gains_beyond_the_noise(ssd, auto, pays, chosen, answer):
    verdict = judge(waves(ar=(8, 8, 8), sd=(4, 4, 4), ssd=ssd, auto=auto))
    assert (verdict.ssd_pays, verdict.chosen.mode) == (pays, chosen)
    assert next(verdict.sentences()).startswith(answer)


def test_plain_decoding_is_chosen_where_it_is_fastest():
    verdict = judge(waves(ar=(1, 1, 1), sd=(4, 4, 4), auto=(2, 2, 2)))
    assert (verdict.ssd_pays, verdict.chosen.mode) == (False, "ar")
    assert "needs a draft model" in next(verdict.sentences())


def test_answers_of_one_token_give_no_verdict():
    with pytest.raises(StartupError, match="too short to time"):
        judge(waves(ar=(0, 0, 0), sd=(0, 0, 0), auto=(0, 0, 0)))


def test_the_file_keeps_what_was_given_and_holds_in_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"target": './a "b" é', "draft": "ngram", "kv-memory": "1GB", "http-port": 8100, "mode": "ar"}
    files = {"chat-template": "chat.jinja", "api-key-file": "keys"}
    text = settings_file(Settings.parse(given | files), Label("sd", 3, (("confidence", 0.4),)), ["why"])
    assert text.startswith("# why\n")
    changed = {"target": f'{tmp_path}/a "b" é', "kv-memory": 10**9, "mode": "sd", "lookahead": 3, "confidence": 0.4}
    changed |= {setting: f"{tmp_path}/{name}" for setting, name in files.items()}
    assert tomllib.loads(text) == given | changed


@pytest.mark.parametrize(("count", "clients", "parts"), [(6, 1, "01 2345"), (1, 1, "0 0"), (5, 4, "0123 1234")])
def test_the_final_has_other_prompts_than_the_search_where_there_are_enough(count, clients, parts):
    workload = Workload("0123456789"[:count], count, 8, clients=[clients])
    assert [part.questions for part in workload.split()] == parts.split()


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--output=old.toml", "--force"), ("--output=no/new.toml", "Cannot write"), ("--temperature=0,7", "one number")],
)
def test_a_wrong_flag_is_refused_before_a_server_starts(tmp_path, monkeypatch, flag, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.toml").touch()
    error = CliRunner().invoke(app, ["tune", "--target=./nowhere", flag]).exception
    assert isinstance(error, StartupError) and message in str(error)

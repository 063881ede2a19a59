import json

import pytest
from typer.testing import CliRunner

from tests.support.openai_server import answer, openai_server
from tests.support.schemas import WEATHER
from triton_ssd.bench.input_files import read_schema, read_tools
from triton_ssd.bench.lineup import parse_lineup
from triton_ssd.bench.measure import ServerContender
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.cli.bench import benchmark_flags, check_combination, lineup_flags
from triton_ssd.cli.main import app
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer

SERVED = ["ar", "sd K=2", "ssd K=2 branches=1", "ssd K=2 branches=3"]


@pytest.fixture(scope="module")
def done(tiny, tmp_path_factory):
    """One run with everything in it."""
    from tests.support.commands import Command

    folder = tmp_path_factory.mktemp("bench")
    pair = ("--target", tiny(), "--draft", tiny(vocab_size=320), "--dtype=float32")
    lineup = ("--modes=ar,sd,ssd,transformers,transformers-assisted", "--lookaheads=2", "--vary=branches=1,3")
    lineup += ("--proposal=chain", "--confidence=0", "--fallback=redraft")
    sizes = ("--num-prompts=2", "--max-tokens=7", "--temperatures=0,1")
    extras = ("--clients=2", "--contexts=20,200", "--second-turn=80", "--json=out.json", "--plots=plots")
    usage = {"completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}
    with openai_server(answer("a", "bc", usage=usage)) as peer:
        command = Command(folder, "bench", *pair, *lineup, *sizes, *extras, f"--openai=other={peer.url}").finish()
    assert command.process.returncode == 0, command.stderr
    command.report, command.plots = json.loads((folder / "out.json").read_text()), folder / "plots"
    return command


def test_modes_and_peers_are_compared_at_each_temperature(done):
    rows = done.report["results"]
    assert (done.report["format_version"], done.report["complete"], done.report["simulated"]) == (1, True, None)
    assert [row["name"] for row in rows] == [*SERVED, "transformers", "transformers-assisted", "other"] * 2
    assert [row["temperature"] for row in rows] == [0] * 7 + [1] * 7
    assert [row["equal_outputs"] for row in rows] == [4] * 6 + [0] + [4] * 4 + [None] * 3
    for row in (row for row in rows if row["name"] != "other"):  # whose answer comes all at once
        assert row["decode_tokens_per_second"] > 0 and len(row["repeats"]) == 2
        assert (row["hit_rate"] is not None) == (row["mode"] == "ssd")
        assert f"{row['decode_tokens_per_second']:.1f}" in done.stdout
    assert {row["task"] for row in done.report["tasks"]} == {"code", "math"}
    assert done.leftovers() == []


def test_first_tokens_are_cold_or_else_there_is_a_warning(done):
    assert {row["name"] for row in done.report["concurrency"] if row["cached_tokens"]} == {"other"}
    assert done.report["warnings"] == ["other had 16 prompt tokens in its cache, so its first tokens are not cold."]
    assert done.report["warnings"][0] in done.stderr


def test_several_clients_are_timed_on_all_that_can_serve_them(done):
    rows = [row for row in done.report["concurrency"] if row["clients"] == 2]
    assert [row["name"] for row in rows] == [*SERVED, "other"] * 2
    for row in rows:
        assert row["requests"] == 4
        assert row["equal_outputs"] == 4 or row["name"] == "other"
        assert f"{row['total_tokens_per_second']:.1f}" in done.stdout


def test_rounds_are_timed_after_long_prompts(done):
    rows = done.report["contexts"]
    assert [row["prompt_tokens"] for row in rows] == [20, 200] * 4
    assert rows[0]["rounds"] == 2 * 6
    for row in rows:
        assert row["overhead_seconds"] > 0 and row["round_seconds"] > 0
        assert row["overhead_seconds"] < row["round_seconds"] or row["mode"] == "ssd"
        assert (row["drafted_tokens"] > row["rounds"]) == (row["mode"] != "ar")


def test_a_second_turn_reads_the_first_from_the_cache(done):
    assert len(done.report["second_turn"]) == 4
    for row in done.report["second_turn"]:
        assert 80 < row["cached_tokens"] < row["prompt_tokens"]
        assert row["equal_output"]


def test_plots_are_written(done):
    plots = {file.stem for file in done.plots.iterdir() if file.read_bytes().startswith(b"\x89PNG")}
    assert plots == {"speed", "first-token", "inter-token", "tasks", "concurrency"}


def test_what_was_measured_outlives_a_failing_peer(command, tiny, tmp_path):
    with openai_server(answer("a"), lifetime=3) as peer:  # a probe, a warm-up and one prompt
        flags = ("--target", tiny(), "--dtype=float32", "--modes=ar", "--max-tokens=4", "--json=out.json")
        done = command("bench", *flags, f"--openai=frail={peer.url}").finish()
    report = json.loads((tmp_path / "out.json").read_text())
    assert "frail: HTTP 500" in done.error[0] and "cut short" in done.stderr
    assert (report["complete"], [row["requests"] for row in report["results"]]) == (False, [1, 1])
    assert done.leftovers() == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--modes=ar,fast", "'fast'"),
        ("--lookaheads=2,x", "'x'"),
        ("--lookaheads=2 --vary=lookahead=3", "lookahead is given twice"),
        ("--vary=dtype=int8", "A request cannot set 'dtype=int8'"),
        ("--vary=branches=4 --modes=ar,sd", "Add ssd to --modes"),
        ("--modes=ssd:branches=0", "branches cannot be '0'"),
        ("--temperatures=0,nan", "--temperatures cannot be"),
        ("--json=no/out.json", "Cannot write"),
        ("--plots=no/plots", "Cannot write"),
        ("--clients=4,0", "--clients cannot be '4,0'"),
        ("--clients=17", "17 clients need a prompt each"),
        ("--contexts=400 --modes=transformers", "time the server"),
        ("--reuse-prompts --modes=ar,transformers", "a start on its peers"),
        ("--peer-dtypes=int8 --modes=transformers", "--peer-dtypes cannot be"),
        ("--openai=llama", "needs a name and a URL"),
    ],
)
def test_a_wrong_flag_is_refused_before_a_server_starts(flags, message):
    error = CliRunner().invoke(app, ["bench", "--target=./nowhere", *flags.split()]).exception
    assert isinstance(error, StartupError) and message in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"type": "object",}', "Cannot read .*column 1[89]"),
        ("[1]", "holds no JSON object"),
        ('{"name": "answer", "schema": {"type": "integer"}}', 'under "schema"'),
        ('{"type": "json_schema", "json_schema": {"schema": {}}}', 'under "json_schema"'),
    ],
)
def test_a_file_that_is_no_bare_schema_is_refused(tmp_path, text, message):
    (tmp_path / "schema.json").write_text(text)
    with pytest.raises(StartupError, match=message):
        read_schema(tmp_path / "schema.json")


@pytest.mark.parametrize(
    ("text", "message"), [("[{},]", "Cannot read"), ("[]", "no list of tools"), ('{"name": "f"}', "no list of tools")]
)
def test_a_file_without_tools_is_refused(tmp_path, text, message):
    (tmp_path / "tools.json").write_text(text)
    with pytest.raises(StartupError, match=message):
        read_tools(tmp_path / "tools.json")


@pytest.mark.parametrize("saved", [[WEATHER], {"model": "any", "tools": [WEATHER]}], ids=["a list", "a request"])
def test_the_tools_of_a_file_are_offered_with_every_prompt_and_to_no_peer(tiny, tmp_path, saved):
    (file := tmp_path / "tools.json").write_text(json.dumps(saved), encoding="utf-8-sig")
    benchmark, lineup = benchmark_flags(tools=file), lineup_flags("auto:fast-forward=false")
    jobs = benchmark.workload.jobs(Tokenizer(Checkpoint("tiny", tiny())), 0.0)
    sent = [ServerContender(None, *lineup.served).options(job) for job in jobs]
    assert [(each["tools"], each["speculation"]) for each in sent] == [([WEATHER], {"fast_forward": False})] * 6
    with pytest.raises(StartupError, match="only to the server's own modes"):
        check_combination(lineup_flags("ar,gateway"), benchmark)


def test_sweeps_multiply_only_the_modes_that_they_apply_to():
    modes, sweeps = "AR, sd,ssd,peer,ssd:branches=2", ["lookahead=3,default", "branches=4, 8,4"]
    served, peers = parse_lineup(modes, sweeps, ["peer", "other"])
    assert peers == ["peer"]
    assert [label.name for label in served] == [
        *("ar", "sd K=3", "sd", "ssd K=3 branches=4", "ssd K=3 branches=8"),
        *("ssd branches=4", "ssd branches=8", "ssd branches=2"),
    ]


def test_a_schema_holds_the_modes_and_the_gateway_to_the_same_text(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    schema = {"const": "the only answer"}
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    pair = ("--target", tiny(), "--draft", tiny(vocab_size=320), "--dtype=float32")
    sizes = ("--num-prompts=1", "--repeats=1", "--max-tokens=60", "--json=out.json")
    arguments = ["bench", *map(str, pair), *sizes, "--modes=ar,sd,gateway", "--json-schema=schema.json"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["json_schema"] == schema
    assert [(row["name"], row["equal_outputs"]) for row in report["results"]] == [("ar", 1), ("sd", 1), ("gateway", 1)]
    assert all(row["output_tokens"] <= len(json.dumps(schema["const"])) + 1 for row in report["results"])

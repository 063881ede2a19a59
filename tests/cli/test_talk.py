"""What `generate` and `chat` do apart from the server."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from triton_ssd.cli.main import app
from triton_ssd_client import Completion, Stats, Text

PARTS = (Text("thought", "Hm."), Text("content", "Yes."))
TEXT = "<think>Hm.</think>Yes."


def run(monkeypatch, *arguments, stdin=None, hits=0, misses=0, prompts=None):
    def stream(prompt, **options):
        if prompts is not None:
            prompts.append(prompt)
        parts = PARTS if options.get("return_parts") and options.get("allow_reasoning") else ()
        yield Completion(TEXT, (1, 2, 3), 1, "stop", Stats(40, 8, 4, hits, misses, 0.5, 1.0, 1.0), parts=parts)

    monkeypatch.setattr("triton_ssd.cli.connect.connected", lambda *_: nullcontext(SimpleNamespace(stream=stream)))
    return CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)


@pytest.mark.parametrize(("hits", "misses", "shown"), [(2, 0, "1.00 (2 of 2)"), (0, 3, "0.00 (0 of 3)"), (0, 0, "-")])
def test_a_hit_rate_says_how_many_lookups_it_rests_on(monkeypatch, hits, misses, shown):
    assert f"cache hit rate {shown}, " in run(monkeypatch, "generate", "Hi", hits=hits, misses=misses).stderr


def test_a_thought_goes_to_stderr_unless_the_text_is_asked_for_as_it_is(monkeypatch):
    result = run(monkeypatch, "generate", "Hi")
    assert (result.stdout, result.stderr.startswith("Hm.\n\n")) == ("Yes.\n", True)
    assert [run(monkeypatch, "generate", "Hi", flag).stdout for flag in ("--raw", "--echo")] == [f"{TEXT}\n"] * 2


def test_a_chat_sends_its_thoughts_back_apart_from_its_answers(monkeypatch):
    prompts = []
    assert run(monkeypatch, "chat", stdin="Hi\nAnd?\n", prompts=prompts).stdout == "Yes.\nYes.\n"
    assert prompts[1][1] == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


@pytest.mark.parametrize("arguments", [("generate", "-"), ("chat",)])
def test_input_in_another_encoding_is_refused(monkeypatch, arguments):
    result = run(monkeypatch, *arguments, stdin="café\n".encode("cp1252"))
    assert (result.exit_code, "standard input is not UTF-8" in result.stderr) == (2, True)

"""A tokenizer's `response_template`, for families that the catalog lacks."""

import json

import pytest

from tests.support.models import amend
from tests.support.real_templates import FAMILIES, Family, Vocabulary, write_tokenizer
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.sampling.masks import GrammarMatcher
from triton_ssd.text.chat.format_summary import format_warnings
from triton_ssd.text.chat.formats.catalog import QWEN_XML
from triton_ssd.text.chat.formats.declaration import Span
from triton_ssd.text.chat.formats.parser import AnswerParser, Kind
from triton_ssd.text.chat.tokenizer import Tokenizer

pytestmark = pytest.mark.real_models

ARGUMENTS = {"code": "    pass\n", "label": "12", "lines": 3}
_PROPERTIES = {"code": {"type": "string"}, "label": {"type": "string"}, "lines": {"type": "integer"}}
RUN = {"type": "function", "function": {"name": "run", "parameters": {"type": "object", "properties": _PROPERTIES}}}


def tagged(opening, closing, tag):
    return {"open_pattern": opening, "close": closing, "content": "xml-inline", "content_args": {"tag_pattern": tag}}


def fields(**named):
    return {"start_anchor": "assistant", "fields": named}


SEED = Family(
    "ByteDance-Seed-OSS",
    "declared",
    Vocabulary("<seed:eos> <seed:bos>", "<seed:think> </seed:think> <seed:tool_call> </seed:tool_call>", "special"),
)
SEED_THOUGHT = {"open": "<seed:think>", "close_pattern": r"</seed:think>\s*"}
SEED_CALLS = tagged(
    r"<seed:tool_call>\s*<function=(?P<name>[^>]+)>",
    "</seed:tool_call>",
    r"<parameter=(?P<key>[^>]+)>\s*(?P<value>.*?)\s*</parameter>",
)
SEED_CALL = (
    "<seed:tool_call>\n<function=run>\n<parameter=code>    pass\n</parameter>\n<parameter=label>12</parameter>\n"
    "<parameter=lines>3</parameter>\n</function>\n</seed:tool_call>"
)
MINIMAX_CALL = (
    '<invoke name="run">\n<parameter name="code">    pass\n</parameter>\n<parameter name="label">12</parameter>\n'
    '<parameter name="lines">3</parameter>\n</invoke>\n'
)
APERTUS_CALL = json.dumps({"run": ARGUMENTS})
FUNCTIONARY_CALL = f"<function=run>{json.dumps(ARGUMENTS)}</function>"
CASES = {
    "seed": (
        SEED,
        fields(reasoning_content=SEED_THOUGHT, tool_calls=SEED_CALLS),
        f"<seed:think>Hm</seed:think>\nSo.\n\n{SEED_CALL}\n{SEED_CALL}",
    ),
    "minimax": (
        Family("MiniMax-M2", "declared", Vocabulary("[e~[ ]~b]", "<think> </think> <minimax:tool_call>")),
        fields(
            tool_calls=tagged(
                r'(<minimax:tool_call>\s*)?<invoke name="(?P<name>\w+)">',
                ["</invoke>", "</invoke>\n</minimax:tool_call>"],
                r'<parameter name="(?P<key>\w+)">(?P<value>.*?)</parameter>',
            )
        ),
        f"Hm\n</think>\n\nSo.\n<minimax:tool_call>\n{MINIMAX_CALL}{MINIMAX_CALL}</minimax:tool_call>",
    ),
    "apertus": (
        Family("Apertus-8B-Instruct", "declared", Vocabulary("<|assistant_end|>", "<|tools_prefix|>", "special")),
        fields(tool_calls={"open": "<|tools_prefix|>", "close": "<|tools_suffix|>", "content": "json"}),
        f"So.<|tools_prefix|>[{APERTUS_CALL}, {APERTUS_CALL}]<|tools_suffix|>",
    ),
    "functionary": (
        Family("meetkai-functionary-medium-v3.1", "declared", Vocabulary("<|eot_id|> <|eom_id|>", bos="<s>")),
        fields(
            tool_calls={
                "open_pattern": r"<function=(?P<name>\w+)>",
                "close_pattern": r"</function>(<\|eom_id\|>)?",
                "content": "json",
            }
        ),
        f"So.{FUNCTIONARY_CALL}{FUNCTIONARY_CALL}",
    ),
}


@pytest.fixture
def load(tmp_path):
    def load(family, declaration):
        amend(write_tokenizer(tmp_path, family) / "tokenizer_config.json", response_template=declaration)
        return Tokenizer(Checkpoint("model", tmp_path))

    return load


@pytest.mark.parametrize(("family", "declaration", "answer"), CASES.values(), ids=CASES)
def test_a_declared_format_is_allowed_and_read(load, tmp_path, family, declaration, answer):
    tokenizer, grammars = load(family, declaration), grammars_for(tmp_path / "tokenizer.json")
    assert (tokenizer.format.name, [*format_warnings(tokenizer)]) == ("declared", [])
    given = {"messages": json.dumps([{"role": "user", "content": "Hi"}]), "tools": json.dumps([RUN])}
    prompt = Prompter(tokenizer, 2**16, grammars)(Inputs.parse(given | {"allow_reasoning": True}))
    matcher = GrammarMatcher(grammars, prompt.grammar, tuple(tokenizer.end_tokens), tokenizer.size)

    def allows(text):
        tokens = (*tokenizer.encode(text), max(tokenizer.end_tokens))
        return all(matcher.allowed(tokens[:at])[token] for at, token in enumerate(tokens))

    assert (allows(answer), allows(answer.replace("3", "x")), allows(answer[:-1])) == (True, False, False)
    parts = AnswerParser(prompt.layout).read(tokenizer.decode(tokenizer.encode(answer)), last=True)
    read = {kind: "".join(part.text for part in parts if part.kind is kind) for kind in Kind}
    assert (read[Kind.THOUGHT], read[Kind.CONTENT]) == ("Hm" if "Hm" in answer else "", "So.")
    assert (read[Kind.CALL], read[Kind.ARGUMENTS]) == ("run" * 2, json.dumps(ARGUMENTS) * 2)


def test_the_catalog_wins_where_it_knows_the_format(load):
    calls = SEED_CALLS | {"open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>", "close": "</tool_call>"}
    assert load(FAMILIES["qwen3.6"], fields(tool_calls=calls)).format == QWEN_XML


def test_calls_whose_values_the_template_changes_are_not_used_and_the_thought_is(load, tmp_path):
    load(SEED, fields(reasoning_content=SEED_THOUGHT, tool_calls=SEED_CALLS))
    source = json.loads((tmp_path / "tokenizer_config.json").read_bytes())["chat_template"]
    trimming = source.replace("{{ arg_value+", "{{ arg_value.strip()+")
    found = Tokenizer(Checkpoint("model", tmp_path), trimming).format
    assert (found.name, found.thought) == ("prompted", Span(("<seed:think>",), ("</seed:think>",)))


def test_calls_that_no_format_can_express_are_not_used(load):
    calls = tagged(r"<\|tool_call_start\|>\[(?P<name>\w+)\(", ")]<|tool_call_end|>", r"(?P<key>\w+)=(?P<value>[^,)]+)")
    family = Family("LFM2.5-8B-A1B", "prompted", Vocabulary("<|im_end|>"))
    assert load(family, fields(tool_calls=calls)).format.name == "prompted"


@pytest.mark.parametrize(
    "declaration",
    [
        "text",
        {"fields": [1]},
        fields(thinking={"open": 1}, tool_calls=None),
        fields(thinking={"open": "<think>", "close": "</think>"}, tool_calls=SEED_CALLS | {"close": "</call>"}),
        fields(thinking={"open": "", "close": ""}, tool_calls=SEED_CALLS | {"open_pattern": "("}),
        fields(tool_calls=SEED_CALLS | {"open_pattern": "<function="}),  # It leaves out the marker before that.
        fields(tool_calls=SEED_CALLS | {"content": "json"}),
        fields(tool_calls=SEED_CALLS | {"open_pattern": "(((a{999}){999}){999}){999}"}),  # It takes all memory.
    ],
    ids=range(8),
)
def test_a_wrong_declaration_is_passed_over(load, declaration):
    found = load(SEED, declaration).format
    assert (found.name, found.thought) == ("prompted", None)

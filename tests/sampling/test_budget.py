"""A thought ends at its budget, however its markers are spelt. The answer's own parser says where the thought is."""

import random
from dataclasses import replace
from functools import cache
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import real_templates
from tests.support.answers import read_answer
from triton_ssd.api.thinking import thought_budget
from triton_ssd.errors import RequestError
from triton_ssd.sampling.grammar import Grammars
from triton_ssd.sampling.processor import LogitsProcessor
from triton_ssd.sampling.settings import Place, ProcessorSettings, ThoughtBudget
from triton_ssd.text.chat.formats.catalog import FORMATS
from triton_ssd.text.chat.formats.declaration import THINK
from triton_ssd.text.chat.formats.grammar import Form, Function, write_grammar
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.parser import AnswerParser

VOCABULARIES = {
    "hermes": real_templates.QWEN3,
    "gemma4": real_templates.GEMMA4,
    "harmony": real_templates.GPT_OSS,
    "mistral": real_templates.MISTRAL,
    "kimi-k3": real_templates.KIMI_K3,
}
EVERY_WAY = pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name in VOCABULARIES for kind in real_templates.KINDS]
)
PROMPT = (40, 41)
LONG = "the final answer is in the code " * 3


class Writer:
    """Stands for a model of one format, with tokens that reach across its markers."""

    def __init__(self, folder, name, kind):
        self.format, self._tokenizer = FORMATS[name], real_templates.small_tokenizer(VOCABULARIES[name], kind)
        self._tokenizer.save(str(folder / "tokenizer.json"))
        self.grammars = Grammars(folder / "tokenizer.json")
        self.size, self.end = self.grammars.size, self._tokenizer.token_to_id(VOCABULARIES[name].turns.split()[0])
        self.opening, self.closing = self.format.thought.opening[0], self.format.thought.closing[0]
        self.frame = self.format.frame.opening[0] if self.format.frame else ""

    def encode(self, text):
        return tuple(self._tokenizer.encode(text).ids)

    def decode(self, tokens):
        return self._tokenizer.decode([token for token in tokens if token != self.end], skip_special_tokens=False)

    def cut_anyhow(self, text, rng):
        rest, tokens = text.encode(), []
        while rest:
            tokens.append(rng.choice(self.grammars.vocabulary.starts_of(rest)))
            rest = rest.removeprefix(self.grammars.vocabulary.spell(tokens[-1]))
        return tuple(tokens)

    def layout(self, begun=False, calls=False):
        start = Start.IN_THOUGHT if begun else Start.BEFORE_THOUGHT
        return Layout(self.format.thought, self.format.frame, self.format.calls if calls else None, start)

    def processor(self, tokens, layout, **others):
        budget = thought_budget(tokens, layout, self.format.thought_end, "grammar" in others)
        own = ProcessorSettings(thought=budget, prompt_length=len(PROMPT), **{"end_tokens": (self.end,)} | others)
        processor = LogitsProcessor(own, self.size, self.grammars)
        processor.extend(PROMPT)
        return processor

    def allowed(self, processor, suffix=()):
        return np.flatnonzero(np.isfinite(processor.process(np.zeros(self.size, np.float32), suffix))).tolist()

    def write(self, processor, wanted):
        """Each of the wanted tokens, or in its place the first that is allowed."""
        tokens = []
        for token in wanted:
            allowed = self.allowed(processor)
            tokens.append(token if token in allowed else allowed[0])
            processor.extend((tokens[-1],))
        return tuple(tokens)

    def thought_tokens(self, layout, tokens):
        parser, text = AnswerParser(layout), self.decode(tokens)
        parser.read(text, last=True)
        spans = [(len(text[: each.start].encode()), len(text[: each.stop].encode())) for each in parser.thoughts]
        ends = list(accumulate(len(self.grammars.vocabulary.spell(token)) for token in tokens))
        own = zip((0, *ends), ends, strict=False)
        return sum(any(max(start, low) < min(end, high) for low, high in spans) for start, end in own)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return cache(lambda name="hermes", kind="added": Writer(tmp_path_factory.mktemp(name), name, kind))


@EVERY_WAY
@pytest.mark.parametrize("begun", [False, True])
def test_a_long_thought_has_just_its_budget_and_then_the_answer_follows(writer, name, kind, begun):
    writer = writer(name, kind)
    layout, opening = writer.layout(begun), () if begun else writer.encode(writer.opening)
    for budget in (0, 1, 2, 9):
        tokens = writer.write(writer.processor(budget, layout), opening + writer.encode(LONG * 3))
        answer = read_answer(layout, [writer.decode(tokens)])
        assert writer.thought_tokens(layout, tokens) == max(budget, len(writer.format.thought_end))
        assert LONG.startswith(answer.thought)
        assert answer.content.endswith(LONG.strip() + " ")
        assert answer.content in LONG * 3


@EVERY_WAY
@settings(max_examples=12, deadline=None, derandomize=True)
@given(data=st.data(), budget=st.integers(0, 30), begun=st.booleans(), seed=st.integers(0, 99))
def test_any_thought_ends_near_its_budget_and_a_shorter_one_is_left_alone(
    writer, name, kind, data, budget, begun, seed
):
    writer = writer(name, kind)
    pieces = ["a", " final", "\n", "é", "🦜", "</b>", writer.closing[:3], writer.closing[:-1], writer.opening]
    thought = "".join(data.draw(st.lists(st.sampled_from(pieces), max_size=8)))
    text = f"{'' if begun else writer.opening}{thought}{writer.closing}{writer.frame}"
    layout, rng = writer.layout(begun), random.Random(seed)
    wanted = writer.cut_anyhow(text, rng)
    tokens = writer.write(writer.processor(budget, layout), wanted + writer.encode("a" * 70))
    if len(wanted) < budget:
        assert tokens[: len(wanted)] == wanted
    assert writer.thought_tokens(layout, tokens) <= budget + 4
    answer = read_answer(layout, [writer.decode(tokens)])
    assert "\N{REPLACEMENT CHARACTER}" not in answer.thought
    assert answer.content.endswith("aa")

    # A row is the same whether the tokens before it were drafted, or came all at once as in a recompute.
    for length in rng.sample(range(len(wanted) + 8), 4):
        drafted, recomputed = writer.processor(budget, layout), writer.processor(budget, layout)
        split = rng.randint(0, length)
        drafted.extend(tokens[:split])
        writer.allowed(drafted, writer.encode(writer.closing))  # A rejected branch leaves nothing behind.
        recomputed.extend(tokens[:length])
        assert tokens[length] in writer.allowed(recomputed) == writer.allowed(drafted, tokens[split:length])


@EVERY_WAY
@pytest.mark.parametrize("calls", [False, True], ids=["choice", "call"])
def test_a_grammar_goes_on_after_the_cut(writer, name, kind, calls):
    writer = writer(name, kind)
    functions = [Function("run", None, strict=True)] if calls else []
    form = Form(choices=["done"], functions=functions, must_call=calls, several_calls=False)
    grammar, layout = write_grammar(
        replace(form, layout=writer.layout(True, calls)), writer.grammars.special, writer.grammars.tags
    )
    for thought in (LONG, "🦜🦜🦜", f"ab{writer.closing[:-1]}{LONG}"):
        processor = writer.processor(5, layout, grammar=grammar)
        tokens = writer.write(processor, writer.encode(thought)[:5])
        while writer.end not in (allowed := writer.allowed(processor)) or len(tokens) < 9:
            visible = [each for each in allowed if each != writer.end and writer.decode([each]).strip()]
            if not (visible or set(allowed) - {writer.end}):
                break
            tokens += writer.write(processor, (visible or allowed)[-1:])
        answer = read_answer(layout, [writer.decode(tokens)])
        assert writer.thought_tokens(layout, tokens) <= 9
        assert (answer.content, answer.calls) == (("", [("run", "{}")]) if calls else ("done", []))


@pytest.mark.parametrize("kind", real_templates.KINDS)
def test_a_call_that_ends_a_thought_is_not_cut(writer, kind):
    writer, layout = writer("hermes", kind), Layout(THINK, calls=FORMATS["qwen-xml"].calls, start=Start.IN_THOUGHT)
    wanted = writer.encode(f"Hm.\n<tool_call>\n<function=run>\n<parameter=a>\n{LONG * 3}")
    assert len(wanted) > 40
    assert writer.write(writer.processor(30, layout), wanted) == wanted


def test_a_character_is_finished_before_the_closing(writer):
    writer = writer()
    layout = writer.layout(begun=True)
    tokens = writer.write(writer.processor(6, layout), writer.encode("🦜🦜" + LONG))
    assert read_answer(layout, [writer.decode(tokens)]).thought == "🦜🦜"
    assert writer.thought_tokens(layout, tokens) == 8 + 1


@pytest.mark.parametrize("kind", real_templates.KINDS)
@pytest.mark.parametrize("name", ["hermes", "gemma4", "mistral"])
def test_no_second_thought_follows_a_cut(writer, name, kind):
    writer = writer(name, kind)
    processor = writer.processor(0, writer.layout(begun=True))
    closing = writer.write(processor, processor.forced(()))
    assert writer.decode(closing).strip() == writer.closing
    again = writer.write(processor, writer.encode(f"\n{writer.opening}"))
    assert not writer.decode(again).lstrip().startswith(writer.opening.split("thought")[0])


@pytest.mark.parametrize("kind", real_templates.KINDS)
def test_thoughts_between_frames_share_the_budget(writer, kind):
    writer = writer("harmony", kind)
    first = f"{writer.opening}the code{writer.closing}<|channel|>commentary<|message|>Well.{writer.closing}"
    layout = writer.layout()
    tokens = writer.write(writer.processor(30, layout), writer.encode(first + writer.opening + LONG * 3))
    assert writer.decode(tokens).startswith(first)
    assert writer.thought_tokens(layout, tokens) == 30
    assert read_answer(layout, [writer.decode(tokens)]).content.startswith("Well.\n\n")


def test_the_closing_wins_over_bans_which_hold_again_after_it(writer):
    writer = writer()
    layout, (letter,), closing = writer.layout(begun=True), writer.encode("a"), writer.encode("</think>")
    for bans in ({"allowed_tokens": (letter,)}, {"bad_words": (closing, writer.encode("\n"))}):
        tokens = writer.write(writer.processor(3, layout, **bans), (letter,) * 12 + closing)
        assert writer.thought_tokens(layout, tokens) == 3
        assert writer.decode(tokens).count("</think>") == 1


def test_a_closing_that_would_end_the_answer_too_soon_is_spelt_out(writer):
    writer = writer()
    layout, closing = writer.layout(begun=True), writer.encode("</think>")
    tokens = writer.write(writer.processor(3, layout, min_tokens=30, end_tokens=closing), writer.encode("a" * 20))
    assert closing[0] not in tokens
    assert "</think>" in writer.decode(tokens)


def test_an_end_token_that_is_ignored_counts_in_a_thought_and_hides_none(writer):
    writer = writer()
    end = (writer.end,)
    tokens = writer.write(writer.processor(4, writer.layout()), end + writer.encode("<think>") + end * 9)
    assert tokens.index(*writer.encode("</think>")) == 2 + 4


def test_only_the_rows_of_the_cut_need_any_work(writer):
    writer = writer()
    processor, letters = writer.processor(100, writer.layout(begun=True)), writer.encode("a") * 100
    assert (processor.is_active, processor.matters_within(50), processor.matters_within(100)) == (True, False, True)
    assert (processor.changes(letters[:98]), processor.allowed(letters[:98])) == (False, None)
    assert processor.changes(letters[:99])
    assert processor.forced(letters[:98]) == ()
    assert writer.decode(processor.forced(letters[:99])) == "\n</think>"
    for text in ("Hello", "<think>a</think>"):
        processor = writer.processor(100, writer.layout())
        processor.extend(writer.encode(text))
        assert not processor.is_active


@pytest.mark.parametrize("change", [{"tokens": -1}, {"closings": ()}, {"openings": ("",)}, {"sequel": "a" * 999}])
def test_a_budget_that_no_preprocessing_made_is_checked(change):
    with pytest.raises(RequestError, match="budget"):
        replace(ThoughtBudget(1, Place.BEFORE, ("<a>",), ("</a>",)), **change)

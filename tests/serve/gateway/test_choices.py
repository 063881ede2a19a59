"""From the model's responses to the choices of a completion, with no server."""

from array import array
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_ssd.api.outputs import public_outputs
from triton_ssd.pipeline.request import Chunk, FinishReason
from triton_ssd.serve.gateway.completions.bodies import ChatBody
from triton_ssd.serve.gateway.completions.offsets import Offsets
from triton_ssd.serve.gateway.errors import ApiError
from triton_ssd.speculation.messages import Logprobs, PromptLogprobs
from triton_ssd_client import Completion, Logprob
from triton_ssd_client.conversion import from_outputs


def offsets(text, spellings, tokens_at_once=10**6, characters_at_once=10**6):
    """The tokens and the text may each run ahead of the other."""
    tokens = [Logprob(0, each.decode(errors="replace"), each, -1.0) for each in spellings]
    finder, placed = Offsets(0), []
    while text or tokens:
        placed += finder.add(text[:characters_at_once], tokens[:tokens_at_once], last=False)
        text, tokens = text[characters_at_once:], tokens[tokens_at_once:]
    return [offset for _, offset in placed + finder.add("", [], last=True)]


@pytest.mark.parametrize("pace", [(9, 99), (1, 1), (9, 1)])
@pytest.mark.parametrize(
    ("text", "spellings", "expected"),
    [
        ("a \u00e9bc", [b"<s>", b" a", b" \xc3", b"\xa9", b"b", b"c"], [0, 0, 1, 2, 3, 4]),
        ("a<s>b", [b"a", b"<s>", b"b", b"</s>"], [0, 1, 4, 5]),
        ("ab\ufffda\ufffd\ufffdb", [b"ab\xe8", b"a", b"\xef", b"\x80\xff", b"b"], [0, 3, 4, 4, 6]),
        ("ae\u0301 b", [b"a", b"\xc3\xa9", b" b"], [0, 1, 3]),
        ("one t", [b"one", b" two", b"!"], [0, 3, 5]),
    ],
    ids=["a BOS and a first space", "special tokens", "stray bytes", "a normalized prompt", "a stop string"],
)
def test_offsets_lead_into_a_text_that_differs_from_its_tokens(text, spellings, expected, pace):
    assert offsets(text, spellings, *pace) == expected


@given(st.text("a 聪明🦜ï\ufffd", min_size=1), st.lists(st.integers(1, 5)), st.integers(1, 4), st.integers(1, 4))
def test_an_offset_is_that_of_the_character_with_the_tokens_first_byte(text, lengths, tokens_at_once, characters):
    data = text.encode()
    starts = [start for start in accumulate(lengths, initial=0) if start < len(data)]
    spellings = [data[start:end] for start, end in zip(starts, [*starts[1:], len(data)], strict=True)]
    expected = [len(data[:start].decode(errors="ignore")) for start in starts]
    assert offsets(text, spellings, tokens_at_once, characters) == expected


@pytest.mark.parametrize(
    "field",
    [
        *("use_beam_search", "best_of", "echo", "chat_template", "prompt_embeds"),
        *("guided_grammar", "guided_whitespace_pattern", "structural_tag", "logits_processors", "kv_transfer_params"),
    ],
)
def test_a_field_of_vllms_that_is_not_taken_is_refused_with_what_to_do_instead(field):
    with pytest.raises(ApiError, match=f"^{field}: not supported by this server; .*(use|send|write) "):
        ChatBody.of({"messages": [{"role": "user", "content": "a"}], field: 5})


def pieces_of(chunk, split):
    for outputs in public_outputs(chunk, 0.0, split):
        lists = {name: values.ravel().tolist() for name, values in outputs.items()}
        yield from_outputs(
            {name: [each.decode() if isinstance(each, bytes) else each for each in lists[name]] for name in lists}
        )


@pytest.mark.parametrize("length", [1, 48, 49, 96, 401])
def test_a_scored_prompt_comes_in_small_pieces_that_join_to_the_whole(length):
    rivals = [number for token in range(20) for number in (token, -token)]
    scores = PromptLogprobs(20, b"".join(array("f", [-at, *rivals]).tobytes() for at in range(1, length)))
    chunk = Chunk("text", (7,), length, FinishReason.LENGTH, None, (Logprobs(-1.0),), tuple(range(length)), scores)
    (whole,), pieces = pieces_of(chunk, split=False), list(pieces_of(chunk, split=True))
    assert [(each.id, each.logprob) for each in whole.prompt_logprobs] == [(at, -at or None) for at in range(length)]
    assert all(rival.logprob == -rival.id for each in whole.prompt_logprobs for rival in each.top_logprobs)
    assert all(0 < len(piece.prompt_logprobs) <= 48 for piece in pieces)
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert (Completion.join(pieces), chunk.is_large) == (whole, length > 49)

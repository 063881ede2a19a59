import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.models import END_TOKEN
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.text.chat.stop_strings import StopStrings
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd.text.tokens.detokenizer import IncrementalDetokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"
patient = settings(deadline=None)


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(Checkpoint("tiny", tiny()))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Like Llama 2's: a space is part of the next word, the first is dropped, and the rest falls back to bytes."""
    pieces = ["▁", *"abc", *(f"<0x{byte:02X}>" for byte in range(256)), "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return Tokenizer(Checkpoint("sentencepiece", folder))


def stream(decode, prompt, tokens):
    detokenizer = IncrementalDetokenizer(decode, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.held]


@patient
@example(prompt="聪聪聪", text="聪")
@example(prompt="c", text="\n    a b\n        c")
@example(prompt="c", text=BROKEN * 40 + "聪")
@given(prompt=st.from_regex("[abc 聪🦜]*[c聪🦜]", fullmatch=True), text=st.text(f"abc \n聪🦜é{BROKEN}", min_size=1))
def test_pieces_join_to_the_text_and_never_split_a_character(byte_level, sentencepiece, prompt, text):
    for tokenizer in (byte_level, sentencepiece):
        before, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + text)
        assert "".join(stream(tokenizer.decode, before, whole[len(before) :])) == text


@pytest.mark.parametrize("length", range(1, 13))
def test_a_character_that_the_end_cuts_off_is_the_only_one_marked(byte_level, sentencepiece, length):
    prompt, text = "聪明🦜 聪明🦜 ", "聪明🦜聪"
    for tokenizer in (byte_level, sentencepiece):
        before = tokenizer.encode(prompt)
        *pieces, rest = stream(tokenizer.decode, before, tokenizer.encode(prompt + text)[len(before) :][:length])
        assert "".join(pieces) == text.encode()[:length].decode(errors="ignore")
        assert set(rest) == (set() if length in (3, 6, 10) else {BROKEN})


@patient
@given(tokens=st.lists(st.integers(0, 257), min_size=1).map(tuple))
def test_any_tokens_stream_as_they_decode(byte_level, tokens):
    assert "".join(stream(byte_level.decode, byte_level.encode("a"), tokens)) == byte_level.decode(tokens)


# As in a real byte-level vocabulary, a token may end one character and start the next. The empty one is special.
PIECES = [b"a", b"", b"\xe8", b"\x81", b"\xaa", b"\x81\xaa\xe8", b"a\xf0\x9f", b"\xa6", b"\x9c\xe8", b"\xff"]


def decode_pieces(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


@patient
@given(runs=st.lists(st.tuples(st.lists(st.integers(0, len(PIECES) - 1), max_size=4), st.integers(1, 40)), max_size=5))
def test_tokens_that_straddle_characters_stream_as_they_decode(runs):
    tokens = [token for run, times in runs for token in run * times]
    assert "".join(stream(decode_pieces, (0,), tokens)) == decode_pieces(tokens)


def test_a_character_is_sent_with_its_last_byte_even_if_the_token_starts_another():
    assert stream(decode_pieces, (0,), (2, 5, 5, 3, 4)) == ["", "聪", "聪", "", "聪", ""]


@pytest.mark.parametrize("token", range(len(PIECES)))
def test_no_run_of_tokens_makes_the_next_one_cost_more(token):
    lengths = []
    stream(lambda tokens: lengths.append(len(tokens)) or decode_pieces(tokens), (0,) * 1000, (token,) * 1000)
    assert max(lengths) < 50


def test_special_tokens_cost_no_word_its_space_and_no_character_its_bytes(sentencepiece, byte_level):
    (end,) = sentencepiece.encode("</s>")
    tokens = (*(end,) * 50, *sentencepiece.encode("a b"))
    assert "".join(stream(sentencepiece.decode, sentencepiece.encode("c"), tokens)) == " a b"
    first, *rest = byte_level.encode("聪")
    assert "".join(stream(byte_level.decode, byte_level.encode("a"), (first, *(END_TOKEN,) * 50, *rest))) == "聪"


@patient
@given(words=st.lists(st.text("ab", min_size=1, max_size=5), max_size=3), pieces=st.lists(st.text("abc", max_size=3)))
def test_stop_strings_send_all_that_is_safe_and_no_part_of_a_match(words, pieces):
    stops, text, sent = StopStrings(keep=False), "", ""
    for piece in pieces:
        text, sent = text + piece, sent + stops.add(piece, tuple(words), may_stop=True)
        if matches := [text.index(word) for word in words if word in text]:
            assert (bool(stops.word), sent + stops.flush()) == (True, text[: min(matches)])
            return
        held = max((n for word in words for n in range(len(word)) if text.endswith(word[:n])), default=0)
        assert (stops.word, sent) == ("", text[: len(text) - held])
    assert sent + stops.flush() == text

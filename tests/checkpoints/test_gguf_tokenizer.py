"""The tokenizer that a GGUF file carries: how it splits text, and how a prompt starts."""

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.gguf_checks import found
from tests.support.gguf_files import write_gguf
from tests.support.gguf_sources import GEMMA_4_SPECIAL, with_gemma_4_tokenizer
from tests.support.models import CHAT_TEMPLATE, needs_transformers_5
from triton_ssd.checkpoints.gguf.pretokenizers import PRETOKENIZERS
from triton_ssd.checkpoints.gguf.tokenizer import StoredTokenizer
from triton_ssd.text.chat.tokenizer import Tokenizer

pytestmark = needs_transformers_5

BOS = 257
SAMPLE = "I'LL getHTTP 12345 x/\n/y"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def built(**own):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"general.architecture": "llama"}
    return StoredTokenizer("model", metadata | {"tokenizer.chat_template": "[INST]{{ text }}"}).tokenizer()


def of_bytes(pre):
    return built(model="gpt2", pre=pre, tokens=sorted(ByteLevel.alphabet()))


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("gpt-2 olmo", "I|'|LL| getHTTP| 12345| x|/|\n|/|y"),
        ("smollm refact", "I|'|LL| getHTTP| |1|2|3|4|5| x|/|\n|/|y"),
        ("llama-bpe falcon3 dbrx", "I|'LL| getHTTP| |123|45| x|/\n|/y"),
        ("qwen2 deepseek-r1-qwen megrez", "I|'LL| getHTTP| |1|2|3|4|5| x|/\n|/y"),
        ("tekken pixtral", "I|'LL| get|HTTP| |1|2|3|4|5| x|/\n/|y"),
        ("tekken-num3", "I|'LL| get|HTTP| |12|345| x|/\n/|y"),
        ("gpt-4o", "I'LL| get|HTTP| |123|45| x|/\n/|y"),
        ("seed-coder", "I|'LL| getHTTP| |1|2|3|4|5| x|/|\n|/y"),
        ("deepseek-coder", "I|'|LL| getHTTP| |1|2|3|4|5| x|/|\n|/|y"),
        ("viking", "I'LL| getHTTP| |1|2|3|4|5| x/|\n|/y"),
    ],
)
def test_each_name_splits_text_in_its_own_way(names, words):
    for name in names.split():
        pieces = of_bytes(name).pre_tokenizer.pre_tokenize_str(SAMPLE)
        assert "|".join(SAMPLE[start:stop] for _, (start, stop) in pieces) == words, name


def test_no_way_of_splitting_loses_any_text():
    names = {way: name for name, way in PRETOKENIZERS.items() if way.byte_level}.values()
    tokenizers = [of_bytes(name) for name in names]
    tokenizers.append(built(model="gpt2", pre="sarvam-moe", tokens=["\u2581", *BYTES]))

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.text(st.characters(codec="utf-8", exclude_characters="\u2581") | st.sampled_from(" \n\r'sA1/")))
    def check(text):
        for tokenizer in tokenizers:
            expected = tokenizer.normalizer.normalize_str(text).replace("\u2581", " ")
            assert tokenizer.decode(tokenizer.encode(text).ids) == expected

    check()


def test_pieces_without_scores_are_joined_in_their_order_and_the_templates_markers_stay_whole():
    """The converter writes such a vocabulary for a model that came with tokenizer.json alone."""
    tokens = ["<unk>", "<s>", "[INST]", "\u2581\u2581", "bc", "ab", "\u2581a", "\u2581", "a", "b", "c"]
    kinds = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * 9
    tokenizer = built(model="llama", tokens=tokens, token_type=kinds, scores=[-1000.0] * len(tokens))
    assert tokenizer.encode("[INST]  abc").tokens == ["<s>", "[INST]", "\u2581", "\u2581a", "bc"]


@pytest.mark.parametrize(
    ("pre", "adds", "written", "count"),
    [
        ("gpt-2", True, "", 1),
        ("gpt-2", True, "{{ bos_token }}", 1),
        ("gpt-2", False, "{{ bos_token }}", 1),
        ("gpt-2", False, "", 0),
        ("gpt-2", None, "", 0),
        ("llama-bpe", None, "", 1),
    ],
)
def test_a_chat_starts_with_one_bos_if_the_file_or_its_template_says_so(tiny, tmp_path, pre, adds, written, count):
    def change(writer):
        writer.add_bos_token_id(BOS)
        writer.add_chat_template(written + CHAT_TEMPLATE.replace("<|start|>", "#"))
        if adds is not None:
            writer.add_add_bos_token(adds)

    file = write_gguf(tiny(), tmp_path / "model.gguf", pre=pre, amend=change)
    tokens = Tokenizer(found(file)).encode_chat([{"role": "user", "content": "a"}])
    assert (tokens.count(BOS), tokens[:count]) == (count, (BOS,) * count)


@pytest.mark.parametrize("adds_bos", [True, False])
def test_gemma_4_has_the_tokens_the_markers_and_the_ends_of_its_original(tiny, tmp_path, adds_bos):
    source = with_gemma_4_tokenizer(tiny("gemma4"), tmp_path / "source")
    file = write_gguf(source, tmp_path / "model.gguf", amend=lambda writer: writer.add_add_bos_token(adds_bos))
    ours, original = Tokenizer(found(file)), Tokenizer(found(source))
    assert {ours.spell(token) for token in ours.end_tokens} == {b"<eos>", b"<turn|>", b"<|tool_response>"}

    @settings(max_examples=40, deadline=None, derandomize=True)
    @given(st.lists(st.sampled_from([*"aabb  \n\n\u732b", *GEMMA_4_SPECIAL])).map("".join))
    def check(text):
        chat = [{"role": "user", "content": text}]
        assert ours.encode_chat(chat) == original.encode_chat(chat)
        assert (tokens := ours.encode(text)) == original.encode(text)
        assert ours.decode(tokens) == original.decode(tokens)

    check()


@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|end|>", "<|start|>"], ["<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>", "<|endoftext|>"], ["<|return|>", "<|call|>", "<|endoftext|>"]),
        (["<|end|>", "<|flush|>", "<|calls|>"], ["<|flush|>", "<|calls|>"]),
    ],
)
def test_in_harmony_the_end_of_a_message_is_not_that_of_the_answer(markers, ends):
    own = {"tokenizer.ggml.tokens": markers, "tokenizer.ggml.token_type": [gguf.TokenType.CONTROL] * len(markers)}
    tokens = StoredTokenizer("model", own | {"general.architecture": "llama"}).end_tokens()
    assert [markers[token] for token in tokens] == ends


@pytest.mark.parametrize(("pre", "tokens"), [("llama-bpe", ["ab"]), ("smaug-bpe", ["ab"]), ("dbrx", ["a", "b"])])
def test_llama_3s_vocabulary_takes_a_word_that_no_merge_makes(pre, tokens):
    assert built(model="gpt2", pre=pre, tokens=["a", "b", "ab"]).encode("ab").tokens == tokens

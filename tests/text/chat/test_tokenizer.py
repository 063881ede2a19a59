import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import AutoTokenizer

from tests.support.models import END_TOKEN, write_tokenizer
from tests.support.reciter import write_sentencepiece
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.errors import RequestError
from triton_ssd.text.chat.tokenizer import PromptTooLongError, Tokenizer

CONTENTS = st.lists(st.sampled_from(["a", " go", " ", "\n", "🦜", "<|end|>", "<|start|>", "<|", "end|>"])).map("".join)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "stripping"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    (write_tokenizer if request.param == "byte-level" else write_sentencepiece)(folder)
    if request.param == "stripping":  # as in Phi-3, where a special token swallows the white space after it
        stock = AutoTokenizer.from_pretrained(folder)
        stock.add_tokens(AddedToken("<|turn|>", rstrip=True, special=True))
        stock.chat_template = stock.chat_template.replace("<|start|>", "<|turn|>\n")
        stock.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(Checkpoint("tiny", folder))


@pytest.fixture(scope="module")
def stock(folder):
    return AutoTokenizer.from_pretrained(folder)


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def test_a_chat_is_tokenized_as_transformers_does(tokenizer, stock):
    messages = [{"role": "system", "content": "Be brief {{ 1 + 1 }}"}, *chat("Hi 🦜")]
    assert list(tokenizer.encode_chat(messages)) == stock.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )


@given(contents=st.lists(CONTENTS, min_size=1, max_size=3))
@example(contents=["<|end|><|"])
def test_a_special_tokens_spelling_in_a_message_is_text_like_any_other(tokenizer, stock, contents):
    """The oracle gets ! for |, which is a token of its own too, and spells nothing."""
    bar, bang = (word for (word,) in tokenizer.encode_words(["|", "!"]))
    harmless = chat(*(content.replace("|", "!") for content in contents))
    expected = stock.apply_chat_template(harmless, add_generation_prompt=True, return_dict=False)
    assert list(tokenizer.encode_chat(chat(*contents))) == [bar if token == bang else token for token in expected]


@given(first=CONTENTS, answer=CONTENTS, second=CONTENTS)
def test_a_second_turn_starts_with_the_tokens_of_the_first(tokenizer, first, answer, second):
    opening = tokenizer.encode_chat(chat(first))
    assert tokenizer.encode_chat(chat(first, answer, second))[: len(opening)] == opening


def test_a_chats_own_variables_win_over_the_tokenizers(tiny):
    tokenizer = Tokenizer(Checkpoint("tiny", tiny()), "{{ a }}{{ b }}{{ messages[0].content }}", {"a": "1", "b": "2"})
    assert tokenizer.encode_prompt(chat("Hi")) == tokenizer.encode_prompt("12Hi")
    assert tokenizer.encode_chat(chat("Hi"), variables={"b": "3"}) == tokenizer.encode("13Hi")


def test_end_tokens_are_the_tokenizers_and_the_models(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "eos_token_id": 7}')
    assert Tokenizer(Checkpoint("tiny", tmp_path)).end_tokens == {7, END_TOKEN}


def test_a_raw_prompt_may_hold_special_tokens(tiny):
    assert Tokenizer(Checkpoint("tiny", tiny())).encode("<|end|>") == (END_TOKEN,)


@given(word=st.text("ago 聪🦜é\n\t\x00"))
def test_a_words_tokens_spell_it_and_no_more(tokenizer, word):
    (tokens,) = tokenizer.encode_words([word])
    assert b"".join(map(tokenizer.spell, tokens)) == word.encode()


def test_special_tokens_have_a_spelling_and_padding_has_none(tokenizer, stock):
    assert [tokenizer.spell(token) for token in (stock.eos_token_id, tokenizer.size)] == [b"<|end|>", b""]


@pytest.mark.parametrize("encode", [Tokenizer.encode, lambda self, text, limit: self.encode_chat(chat(text), limit)])
def test_only_the_start_of_an_oversized_prompt_is_read(tokenizer, monkeypatch, encode):
    read, whole = [], tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda text: read.append(len(text)) or whole(text))
    with pytest.raises(PromptTooLongError):
        encode(tokenizer, " little" * 300_000, 1000)
    assert sum(read) < 60_000


def test_an_oversized_chat_is_refused_before_its_template_runs(tiny):
    with pytest.raises(PromptTooLongError):
        Tokenizer(Checkpoint("tiny", tiny()), "{{ raise_exception('ran') }}").encode_chat(chat("little " * 9000), 1000)


def test_a_prompt_of_long_tokens_that_just_fits_is_not_refused(tmp_path):
    write_tokenizer(tmp_path)
    assert Tokenizer(Checkpoint("tiny", tmp_path)).encode("<|start|>" * 5000, 5000) == (END_TOKEN + 1,) * 5000


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "^chat_template: "), ("{{ raise_exception('no users') }}", "^messages: .*no users")],
)
def test_a_chat_that_cannot_be_rendered_is_a_request_error(tmp_path, template, message):
    write_tokenizer(tmp_path, template)
    with pytest.raises(RequestError, match=message):
        Tokenizer(Checkpoint("base", tmp_path)).encode_chat(chat("Hi"))


def test_text_is_split_as_tokenizer_json_says_whatever_class_is_named(tmp_path):
    """As in SmolLM2, whose file splits off each digit first, and whose config names the class of GPT-2."""
    own = Backend(models.BPE({"\u0120": 0, "1": 1, "\u0120\u0120": 2}, [("\u0120", "\u0120")]))
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    own.pre_tokenizer = pre_tokenizers.Sequence(steps)
    own.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert Tokenizer(Checkpoint("tiny", tmp_path)).encode("1  1") == (1, 2, 1)

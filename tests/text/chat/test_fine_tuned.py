"""A tokenizer's files as a fine-tuning run leaves them."""

import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from tests.support.histories import ASK, user
from tests.support.models import CHAT_TEMPLATE
from tests.support.templates import GPT_OSS, MISTRAL
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.prompting import Prompter
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.text.chat.formats.catalog import HERMES
from triton_ssd.text.chat.tokenizer import Tokenizer

EOS, BOS = "<|eos|>", "<|bos|>"
SPECIAL = [EOS, BOS, "<|start|>", "<|end|>", "<|done|>", "<|return|>"]
LONG = "Peru!! " * 30


def load(folder, change=None, template=CHAT_TEMPLATE, override=None, files=(), **config):
    """The only end token that it names is EOS."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "!!", "Pe"]
    backend = Backend(models.BPE({piece: token for token, piece in enumerate(pieces)}, [("!", "!"), ("P", "e")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<user>", "<over>", "<think>", "</think>"])
    tokens = {"eos_token": EOS, "bos_token": BOS}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **tokens).save_pretrained(folder)
    if change:
        change(backend)
    backend.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_bytes()) | config
    for name, content in {
        "config.json": {"model_type": "llama"},
        "tokenizer_config.json": config,
        **dict(files),
    }.items():
        (folder / name).write_text(json.dumps(content))
    return Tokenizer(Checkpoint("tuned", folder), override)


def framing(single):
    def change(backend):
        tokens = [(token, backend.token_to_id(token)) for token in (BOS, EOS)]
        backend.post_processor = TemplateProcessing(single=single, special_tokens=tokens)

    return change


def spelt(tokenizer, tokens):
    return b"".join(map(tokenizer.spell, tokens)).decode()


@pytest.mark.parametrize(
    "leftovers",
    [
        {"change": lambda backend: backend.enable_truncation(8)},
        {"change": lambda backend: backend.enable_truncation(8, direction="left"), "model_max_length": 8},
        {"change": lambda backend: backend.enable_padding(length=512, pad_token=EOS)},
        {"change": lambda backend: backend.enable_padding(direction="left", pad_to_multiple_of=64, pad_token=EOS)},
        {"change": lambda backend: setattr(backend.model, "dropout", 0.5)},
        {"change": framing(f"$A {EOS}")},
        {"add_eos_token": True},
        {"split_special_tokens": True},
        {"pad_token": "!"},
        {"change": lambda backend: backend.add_special_tokens(["!"]), "pad_token": "!"},
        {"clean_up_tokenization_spaces": True},
    ],
    ids=range(11),
)
def test_no_setting_for_training_changes_a_prompt_or_an_answer(tmp_path, leftovers):
    def results(tokenizer):
        chats = [tokenizer.encode_chat([user(text)]) for text in (f"{LONG}<|end|>?", LONG)]
        text = tokenizer.encode(f"{LONG} !<|end|>")
        return chats, text, tokenizer.decode(text), tokenizer.encode_words(["Peru!!"])

    assert results(load(tmp_path / "tuned", **leftovers)) == results(load(tmp_path / "plain"))


@pytest.mark.parametrize("single", [f"{BOS} $A", f"{BOS} {BOS} $A {EOS}"])
def test_a_prompt_has_one_bos(tmp_path, single):
    tokenizer = load(tmp_path, framing(single), BOS + CHAT_TEMPLATE)

    def prompt(**inputs):
        return spelt(tokenizer, Prompter(tokenizer, 100)(Inputs.parse(inputs)).tokens)

    assert prompt(text_input="Hi") == prompt(text_input=f"{BOS}Hi") == f"{BOS}Hi"
    assert prompt(text_input="Hi", add_special_tokens=False) == "Hi"
    assert prompt(messages=json.dumps([ASK])).count(BOS) == 1


def each_turn(turn, then="{{ 'assistant:' if add_generation_prompt }}"):
    return "{% for m in messages %}" + turn + "{% endfor %}" + then


@pytest.mark.parametrize(
    ("model", "tokens", "strings"),
    [
        ({}, ["<|end|>"], []),
        ({"template": None}, [], []),
        ({"template": MISTRAL}, ["<|end|>"], []),
        ({"template": GPT_OSS}, ["<|return|>"], []),
        ({"override": CHAT_TEMPLATE.replace("<|end|>", "<|done|>")}, ["<|done|>"], []),
        ({"template": None, "files": {"chat_template.json": {"chat_template": CHAT_TEMPLATE}}}, ["<|end|>"], []),
        ({"template": {"default": CHAT_TEMPLATE, "tool_use": "other"}}, ["<|end|>"], []),
        ({"template": each_turn("{{ m.role }}: {{ m.content }} <over>\n")}, ["<over>"], []),
        ({"template": each_turn("<{{ m.role }}>{{ m.content }}", "<assistant><think>")}, ["<user>"], []),
        (
            {
                "template": CHAT_TEMPLATE.replace(
                    "<|end|>", "{{ eos_token if loop.last and message.role != 'user' else '<|end|>' }}"
                )
            },
            ["<|end|>"],
            [],
        ),
        ({"template": each_turn("{{ m.role }}: {{ m.content }}</turn>\n")}, [], ["</turn>"]),
        ({"template": each_turn("### {{ m.role }}: {{ m.content }}\n\n")}, [], ["\n\n### user:"]),
        ({"template": None, "extra_special_tokens": {"eot_token": "<|done|>"}}, ["<|done|>"], []),
        ({"files": {"generation_config.json": {"stop_strings": ["<over>", "Q:"]}}}, ["<|end|>", "<over>"], ["Q:"]),
    ],
    ids=range(14),
)
def test_an_answer_ends_where_the_template_or_the_files_say(tmp_path, model, tokens, strings):
    tokenizer = load(tmp_path, **model)
    assert {spelt(tokenizer, [token]) for token in tokenizer.end_tokens} == {EOS, *tokens}
    assert list(tokenizer.end_strings) == strings


def test_a_token_between_turns_stays_text_in_a_message_even_if_it_is_not_special(tmp_path):
    tokenizer = load(tmp_path, template=each_turn("<{{ m.role }}>{{ m.content }}<over>"))
    tokens = tokenizer.encode_chat([user("<over><user><think>")])
    assert spelt(tokenizer, tokens) == "<user><over><user><think><over>assistant:"
    assert [tokens.count(*tokenizer.encode(tag)) for tag in ("<user>", "<over>", "<think>")] == [1, 1, 1]


def test_the_format_is_read_from_all_of_a_models_templates(tmp_path):
    tokenizer = load(tmp_path, template={"default": CHAT_TEMPLATE + "<think>", "tool_use": "{{ tools }}<tool_call>"})
    assert tokenizer.format == HERMES

"""A tiny model that has learnt a few texts by heart, so that tests can ask it what they would ask a real one."""

import io
import json

import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import CHAT_TEMPLATE, write_model

COUNT = "1, 2, 3, 4, 5,"
STORY = "Once upon a time"
CODE = "def add(a, b):\n"
PARROT = "聪明🦜 聪明🦜 聪明🦜"
CAPITAL = "The capital of Peru is"
CHANT = "go go go go go"

_TEXTS = [
    f"{COUNT} 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
    f"{STORY} there was a little girl who lived in a house by the sea , and she was n't afraid of the waves.",
    f"{CODE}    if a:\n        return a + b\n    return b\n",
    f"{PARROT} 聪明🦜 聪明🦜",
    f"{CAPITAL} Lima.<|end|>",
    f"{CHANT} go go go go go go go go go go go",
]


def write_sentencepiece(folder):
    """As Llama 2 came: a SentencePiece file alone. A space is part of the next word, and rare text is bytes."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text.removesuffix("<|end|>") for text in _TEXTS if text.isascii()),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        bos_piece="<|start|>",
        eos_piece="<|end|>",
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    tokens = {"bos_token": "<|start|>", "eos_token": "<|end|>", "unk_token": "<unk>", "add_bos_token": False}
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": CHAT_TEMPLATE, **tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_reciter(folder, rows):
    write_sentencepiece(write_model(folder, vocab_size=rows, eos_token_id=2))
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<unk>", padding_side="right")
    batch = tokenizer(_TEXTS, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(80):
        optimizer.zero_grad()
        model(batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def write_twin(source, folder, rows, context):
    """The same model with more rows of padding and less context."""
    model = AutoModelForCausalLM.from_pretrained(source, max_position_embeddings=context)
    model.resize_token_embeddings(rows, mean_resizing=False)
    model.save_pretrained(folder)
    return write_sentencepiece(folder)

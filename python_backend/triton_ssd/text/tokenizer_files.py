"""Loads a tokenizer without what a training run may have left in its files."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.speculation.messages import Tokens

TAG = re.compile(r"<.+>|\[.+\]")  # how a token that is no word is spelt

_FOR_SERVING: dict[str, object] = {"split_special_tokens": False, "sp_model_kwargs": {}}  # The second can sample.


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers import AutoTokenizer  # late, so that a process can keep it from importing torch

    config = checkpoint.read_json("tokenizer_config.json")
    overrides = {name: value for name, value in _FOR_SERVING.items() if config.get(name)}
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=checkpoint.remote_code, **overrides
        )
    except ValueError as error:
        if checkpoint.tokenizer_code and not checkpoint.remote_code:
            raise checkpoint.code_refused() from error
        raise
    if tokenizer.is_fast:
        backend = tokenizer.backend_tokenizer
        if checkpoint.tokenizer_file.is_file() and not (checkpoint.remote_code and checkpoint.tokenizer_code):
            _follow_file(backend, checkpoint.tokenizer_file)
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        _free_padding_word(tokenizer)
    return tokenizer


def leading_tokens(tokenizer: Any) -> Tokens:
    """Those that it puts before a text, each once. One after it would tell the model that the text is over."""
    first = tokenizer.encode("a", add_special_tokens=False)[:1]
    framed = tokenizer.encode("a", add_special_tokens=True)
    return tuple(dict.fromkeys(framed[: framed.index(*first)] if first else ()))


def _follow_file(backend: Any, file: Path) -> None:
    """Transformers 5 keeps only the file's vocabulary, and splits text as the first model of the named class did."""
    stored = Tokenizer.from_file(str(file))
    for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
        setattr(backend, step, getattr(stored, step))


def _free_padding_word(tokenizer: Any) -> None:
    """`pad_token_id = 0` makes a special token of "!". It would then split words, and be left out of answers."""
    backend, word = tokenizer.backend_tokenizer, tokenizer.pad_token
    if not word or TAG.fullmatch(word) or word in (tokenizer.bos_token, tokenizer.eos_token, tokenizer.unk_token):
        return
    if backend.model.token_to_id(word) is not None:
        state = json.loads(backend.to_str())
        state["added_tokens"] = [token for token in state["added_tokens"] if token["content"] != word]
        backend.__setstate__(json.dumps(state).encode())
        tokenizer.pad_token = None

"""Loads a tokenizer without what a training run may have left in its files.

That is truncation, padding, dropout, sampling, `split_special_tokens`, an appended EOS, and a padding token that is an
ordinary word.
"""

import json
import logging
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from triton_ssd.checkpoints.cache import cache_path, write_atomically
from triton_ssd.checkpoints.folder import TOKENIZER_EXTRAS, TOKENIZER_MODELS, Checkpoint
from triton_ssd.speculation.paths import Tokens

logger = logging.getLogger(__name__)

TAG = re.compile(r"<.+>|\[.+\]")  # how a token that is no word is spelt

_FOR_SERVING: dict[str, object] = {"split_special_tokens": False, "sp_model_kwargs": {}}
_SOURCES = (*TOKENIZER_MODELS, *TOKENIZER_EXTRAS, "merges.txt", "config.json", "*.model", "*.tiktoken", "*.py")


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
        _unset_padding_word(tokenizer)
    return tokenizer


def file_for_grammars(checkpoint: Checkpoint) -> Path | None:
    """llguidance reads only tokenizer.json. A model that has older files gets one in the cache, if it can be made."""
    if checkpoint.tokenizer_file.is_file():
        return checkpoint.tokenizer_file
    if not checkpoint.has_tokenizer:
        return None
    try:
        sources = [Path(__file__), *sorted({file for pattern in _SOURCES for file in checkpoint.folder.glob(pattern)})]
        entry = cache_path("tokenizers", version("transformers"), checkpoint.remote_code, files=sources)
        file = entry.with_suffix(".json")
        if not file.is_file():
            write_atomically(file, _as_json(checkpoint))
    except Exception as error:  # A tokenizer may be a model's own code. Such a model serves all other requests.
        logger.warning("cannot make a tokenizer.json for %s, as schemas and tools need: %.200r", checkpoint.name, error)
        return None
    return file


def leading_tokens(tokenizer: Any) -> Tokens:
    """The tokens that it puts before a text, each once. One after the text would tell the model that it is over."""
    first = tokenizer.encode("a", add_special_tokens=False)[:1]
    framed = tokenizer.encode("a", add_special_tokens=True)
    return tuple(dict.fromkeys(framed[: framed.index(*first)] if first else ()))


def _as_json(checkpoint: Checkpoint) -> str:
    tokenizer = read_tokenizer(checkpoint)
    if tokenizer.is_fast:
        return str(tokenizer.backend_tokenizer.to_str())
    if encoding := next((each for each in vars(tokenizer).values() if hasattr(each, "_mergeable_ranks")), None):
        return str(_from_tiktoken(tokenizer, encoding).to_str())
    if not checkpoint.has("tokenizer.model"):
        raise ValueError("its tokenizer has a format of its own")
    # A class that calls SentencePiece itself has the same pieces as Llama's class finds in that file.
    from transformers import LlamaTokenizerFast

    converted: Any = LlamaTokenizerFast.from_pretrained(checkpoint.folder)
    if not tokenizer.get_vocab().items() <= converted.get_vocab().items():
        raise ValueError("its tokenizer gives the pieces of tokenizer.model other ids")
    return str(converted.backend_tokenizer.to_str())


def _from_tiktoken(tokenizer: Any, encoding: Any) -> Any:
    """For a class that wraps an `Encoding`, as Kimi's does. Only that knows the pattern and the special tokens."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    # Transformers 4 requires the list. It stays empty, since it makes tokens special, and Kimi's call markers are not.
    converter = TikTokenConverter(tokenizer.vocab_file, encoding._pat_str, additional_special_tokens=[])
    converted = converter.converted()
    plain = {token.content for token in tokenizer.added_tokens_decoder.values() if not token.special}
    ids = encoding._special_tokens
    converted.add_tokens([AddedToken(each, special=each not in plain) for each in sorted(ids, key=ids.get)])
    if not ids.items() <= converted.get_vocab().items():
        raise ValueError("its tokenizer leaves gaps between the ids of its special tokens")
    return converted


def _follow_file(backend: Any, file: Path) -> None:
    """Split text as tokenizer.json says. Transformers 5 takes only its vocabulary, and the rest from a class."""
    stored = Tokenizer.from_file(str(file))
    for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
        setattr(backend, step, getattr(stored, step))


def _unset_padding_word(tokenizer: Any) -> None:
    """`pad_token_id = 0` makes a special token of "!". It would then split words, and be left out of answers."""
    backend, word = tokenizer.backend_tokenizer, tokenizer.pad_token
    if not word or TAG.fullmatch(word) or word in (tokenizer.bos_token, tokenizer.eos_token, tokenizer.unk_token):
        return
    if backend.model.token_to_id(word) is not None:
        state = json.loads(backend.to_str())
        state["added_tokens"] = [token for token in state["added_tokens"] if token["content"] != word]
        backend.__setstate__(json.dumps(state).encode())
        tokenizer.pad_token = None

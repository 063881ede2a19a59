"""Grammars for a model that has no tokenizer.json."""

import base64
import json
import shutil
from dataclasses import replace

import pytest
from tokenizers import Tokenizer as Backend

from tests.support.models import amend
from tests.support.own_code import write_own_code
from tests.support.reciter import PARROT, STORY, write_sentencepiece
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd.text.tokens.files import file_for_grammars

SLOW_CLASS = """
import sentencepiece
from transformers import PreTrainedTokenizer

class Slow(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}
    vocab_size = property(lambda self: len(self.pieces))

    def __init__(self, vocab_file, **options):
        self.pieces = sentencepiece.SentencePieceProcessor(vocab_file)
        super().__init__(**options)

    def get_vocab(self):
        return {self.pieces.id_to_piece(token): token + OFFSET for token in range(len(self.pieces))}

    def _tokenize(self, text):
        return self.pieces.encode(text, out_type=str)

    def _convert_token_to_id(self, piece):
        return self.pieces.piece_to_id(piece) + OFFSET

    def _convert_id_to_token(self, token):
        return self.pieces.id_to_piece(token - OFFSET)
"""
TIKTOKEN_CLASS = r"""
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer

class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    vocab_size = property(lambda self: self.model.n_vocab)

    def __init__(self, vocab_file, **options):
        self.vocab_file, ranks = vocab_file, load_tiktoken_bpe(vocab_file)
        names = ["<|end|>", "<|reserved|>", "<|start|>", "<call>"]
        special = {name: token for token, name in enumerate(names, len(ranks) + GAP)}
        pattern = r"\p{Han}+| ?[\p{L}&&[^\p{Han}]]+|\p{N}|\s+|[^\s\p{L}\p{N}]+"
        self.model = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        self.ids = {piece.decode("latin-1"): token for piece, token in ranks.items()} | special
        super().__init__(**options)

    def get_vocab(self):
        return self.ids

    def _tokenize(self, text):
        return [*map(self._convert_id_to_token, self.model.encode(text))]

    def _convert_token_to_id(self, piece):
        return self.ids.get(piece)

    def _convert_id_to_token(self, token):
        return self.model.decode_single_token_bytes(token).decode("latin-1")
"""


def with_tiktoken(folder, gap=0):
    """As Kimi comes. Its pattern keeps digits apart, so "12" is a token that no text has."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"12", b'{"']
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "own.py").write_text(f"GAP = {gap}\n{TIKTOKEN_CLASS}")
    (folder / "tokenizer.json").unlink()
    added = {261 + gap: {"content": "<|end|>", "special": True}, 264 + gap: {"content": "<call>", "special": False}}
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}, "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def with_slow_class(folder, offset=0):
    (write_sentencepiece(folder) / "slow.py").write_text(f"OFFSET = {offset}\n{SLOW_CLASS}")
    classes = {"AutoTokenizer": ["slow.Slow", None]}
    return amend(folder / "tokenizer_config.json", tokenizer_class="Slow", auto_map=classes)


def with_merges_apart(folder):
    """As GPT-2 came."""
    Backend.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    return amend(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")  # Or it keeps a copy of each file, by its path.
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize("write", [write_sentencepiece, with_merges_apart, with_slow_class, with_tiktoken])
def test_older_files_give_grammars_the_same_tokens(folder, write):
    checkpoint = Checkpoint("model", write(folder), remote_code=True)
    before, file = set(folder.iterdir()), file_for_grammars(checkpoint)
    tokenizer, text = Tokenizer(checkpoint), f'{STORY} {{"a": "{PARROT}", "b": 12}}'
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert tuple(Backend.from_file(str(file)).encode(text, add_special_tokens=False).ids) == tokens
    matcher = grammars_for(file).compiled(f'start: " "? {json.dumps(text, ensure_ascii=False)}').matcher()
    assert (matcher.consume_tokens(list(tokens)), matcher.is_accepting()) == (True, True)
    assert set(folder.iterdir()) == before


def test_the_special_tokens_of_tiktoken_keep_their_ids_and_their_kinds(folder):
    grammars = grammars_for(file_for_grammars(Checkpoint("model", with_tiktoken(folder), remote_code=True)))
    assert grammars.special == {"<|end|>": 261, "<|reserved|>": 262, "<|start|>": 263, "<call>": 264}
    assert grammars.tags == {"<call>"}


def test_special_tokens_of_tiktoken_that_would_get_other_ids_mean_no_grammars(folder, caplog):
    assert file_for_grammars(Checkpoint("model", with_tiktoken(folder, gap=1), remote_code=True)) is None
    assert "leaves gaps" in caplog.text


def test_a_tokenizer_that_has_changed_is_converted_again(folder):
    checkpoint = Checkpoint("model", write_sentencepiece(folder))
    assert "<new>" not in grammars_for(file_for_grammars(checkpoint)).special
    amend(folder / "tokenizer_config.json", pad_token="<new>")
    assert "<new>" in grammars_for(file_for_grammars(checkpoint)).special


def test_a_tokenizer_with_ids_of_its_own_gets_no_grammars_and_says_why(folder, tiny, tmp_path, caplog):
    shifted = Checkpoint("shifted", with_slow_class(folder, offset=1), remote_code=True)
    own = replace(shifted, folder=write_own_code(tiny(), tmp_path / "own"))
    assert (file_for_grammars(shifted), file_for_grammars(own)) == (None, None)
    assert ("other ids" in caplog.text, "a format of its own" in caplog.text) == (True, True)

"""What each token id stands for, read from a tokenizer's files alone: quickly, and with no code of the model's."""

from dataclasses import dataclass
from typing import Any, Self

from triton_ssd.checkpoints.folder import Checkpoint

_MAX_UNSHARED = 0.01  # the share of the ids that only one of two vocabularies may have


@dataclass(frozen=True)
class StoredVocabulary:
    pieces: dict[int, str]
    added: frozenset[int]  # special tokens and the like, which fine-tuning often adds or renames

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self | None:
        """None if the folder has no tokenizer, or one in a format of its own."""
        backend = checkpoint.read_json("tokenizer.json")
        pieces = _by_id(backend.get("model", {}).get("vocab") or checkpoint.read_json("vocab.json"))
        added = {token["id"] for token in backend.get("added_tokens", ())}
        added |= set(map(int, checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder", ())))
        added |= set(checkpoint.read_json("added_tokens.json").values())
        pieces = pieces or _read_sentencepiece(checkpoint)
        return cls(pieces, frozenset(added)) if pieces else None

    def conflicts(self, other: Self) -> list[int]:
        """The ids that mean different things in the two. Only ids pass between the models, so merges may differ."""
        ids = (self.pieces.keys() | other.pieces.keys()) - self.added - other.added
        differing = sorted(token for token in ids if self.pieces.get(token) != other.pieces.get(token))
        clashing = [token for token in differing if token in self.pieces and token in other.pieces]
        if clashing:
            return clashing
        return differing if len(differing) > _MAX_UNSHARED * len(ids) else []


def _by_id(vocabulary: Any) -> dict[int, str]:
    if isinstance(vocabulary, list):  # Unigram: a piece and its score, in order
        return {token: piece for token, (piece, _) in enumerate(vocabulary)}
    return {token: piece for piece, token in vocabulary.items()}


def _read_sentencepiece(checkpoint: Checkpoint) -> dict[int, str]:
    if not (file := checkpoint.folder / "tokenizer.model").is_file():
        return {}
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_proto=file.read_bytes())
    except RuntimeError:  # tiktoken's files go by the same name
        return {}
    return {token: model.id_to_piece(token) for token in range(len(model))}

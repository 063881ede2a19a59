"""Builds the tokenizer whose vocabulary a GGUF file carries.

The file only names its pre-tokenizer. Transformers takes an unknown name for GPT-2's, which gives other tokens than the
model was trained on. Here it is refused. Unlike llama.cpp, we apply NFC where the original tokenizer does.
"""

import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from triton_ssd.checkpoints.gguf.header import NAME_THE_ORIGINAL
from triton_ssd.checkpoints.gguf.pretokenizers import PRETOKENIZERS, Pretokenizer
from triton_ssd.errors import StartupError

_SPACE = "\u2581"
_TAG = re.compile(r"<[^<>]{2,}>|\[/?[A-Z_]{2,}\]")
_SENTENCEPIECE = Pretokenizer((), adds_bos=True, byte_level=False)
_SENTENCEPIECE_BOS = 1  # where a file names none
# A file names one end token, or two. llama.cpp knows the others by their text.
_END_TEXTS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|flush|>", "<|calls|>"),
}
# Beside either pair, which are gpt-oss's and Solar's, <|end|> ends only one message of an answer.
_LATER_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class StoredTokenizer:
    def __init__(self, model: str, metadata: dict[str, Any]) -> None:
        self._model, self._metadata = model, metadata
        self._ggml = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self._tokens: list[str] = self._ggml["tokens"]
        self._kind = self._ggml.get("model")  # "llama" stands for SentencePiece, and "gpt2" for byte-level BPE.
        self._types = self._token_types()
        self._ids = {token: index for index, token in enumerate(self._tokens) if self._types[index] != TokenType.UNUSED}
        self._architecture = metadata["general.architecture"]

    def tokenizer(self) -> Tokenizer:
        pre = self._pretokenizer()
        tokenizer = self._byte_level(pre) if pre.byte_level else self._with_byte_fallback()
        tokenizer.add_tokens([self._added(index) for index, kind in enumerate(self._types) if _is_added_token(kind)])
        bos = self._ggml.get("bos_token_id", _SENTENCEPIECE_BOS if self._kind == "llama" else None)
        # The first files of Gemma 4 wrongly say that it has no BOS.
        adds_bos = self._ggml.get("add_bos_token", pre.adds_bos) or self._kind == "gemma4"
        if adds_bos and bos is not None:
            start = {"id": "start", "ids": [bos], "tokens": [self._tokens[bos]]}
            tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
        return tokenizer

    def config(self) -> dict[str, Any]:
        ids = {role: self._ggml.get(f"{name}_token_id", -1) for role, name in _ROLES.items()}
        named = {role: self._tokens[index] for role, index in ids.items() if index in range(len(self._tokens))}
        return {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **named}

    def chat_templates(self) -> dict[str, str]:
        names = [name for name in self._metadata.get("tokenizer.chat_templates", ()) if name.isidentifier()]
        keys = {f"additional_chat_templates/{name}.jinja": f"tokenizer.chat_template.{name}" for name in names}
        if "tokenizer.chat_template" in self._metadata:
            keys["chat_template.jinja"] = "tokenizer.chat_template"
        return {file: self._metadata[key] for file, key in keys.items()}

    def end_tokens(self) -> list[int]:
        named = {self._ggml.get(f"{name}_token_id") for name in ("eos", "eot", "eom")}
        texts = _END_TEXTS - {"<|end|>"} if any(self._ids.keys() >= ends for ends in _LATER_ENDS) else _END_TEXTS
        by_text = {self._ids[text] for text in texts & self._ids.keys()}
        return [
            index
            for index, kind in enumerate(self._types)
            if index in named or (index in by_text and _is_added_token(kind))
        ]

    def _token_types(self) -> list[int]:
        """A SentencePiece vocabulary that came from tokenizer.json alone calls markers such as [INST] normal."""
        types: list[int] = self._ggml.get("token_type") or [TokenType.NORMAL] * len(self._tokens)
        if self._kind == "gemma4":  # The markers of calls and thoughts are special in the original.
            return [TokenType.CONTROL if kind == TokenType.USER_DEFINED else kind for kind in types]
        if not self._lacks_scores():
            return types
        markers = set(_TAG.findall("".join(self.chat_templates().values())))
        return [
            TokenType.CONTROL if kind == TokenType.NORMAL and token in markers else kind
            for token, kind in zip(self._tokens, types, strict=True)
        ]

    def _lacks_scores(self) -> bool:
        """From tokenizer.json alone, the converter gives every piece of SentencePiece the same score."""
        return len(set(self._ggml.get("scores", ()))) == 1

    def _pretokenizer(self) -> Pretokenizer:
        if self._kind in ("llama", "gemma4"):
            return _SENTENCEPIECE
        if self._kind != "gpt2":
            cause = f"{self._model} has a tokenizer of the unknown kind {self._kind!r:.40}."
            raise StartupError(cause, NAME_THE_ORIGINAL)
        if (name := self._ggml.get("pre")) not in PRETOKENIZERS:
            cause = f"{self._model} splits text in an unknown way: tokenizer.ggml.pre = {name!r:.40}."
            raise StartupError(cause, NAME_THE_ORIGINAL)
        return PRETOKENIZERS[name]

    def _normalizers(self, composed: bool = False) -> list[Any]:
        steps = [normalizers.NFC()] if self._ggml.get("normalizer.nfc", composed) else []
        return [*steps, normalizers.Lowercase()] if self._ggml.get("normalizer.lowercase") else steps

    def _byte_level(self, pre: Pretokenizer) -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(self._ids, self._listed_merges(), ignore_merges=pre.whole_words))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.splits]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.normalizer = normalizers.Sequence(self._normalizers(pre.composed))
        return tokenizer

    def _with_byte_fallback(self) -> Tokenizer:
        """As SentencePiece does it: the pieces are text, and a character that has none is written as its bytes."""
        is_scored = self._kind == "llama"
        merges = self._scored_merges() if is_scored else self._listed_merges()
        unknown = self._tokens[self._types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in self._types else None
        tokenizer = Tokenizer(models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        steps = self._normalizers()
        prefix = self._space_prefix(by_default=is_scored)
        if prefix == "first":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        else:
            if prefix == "always":
                steps.append(normalizers.Prepend(_SPACE))
            steps.append(normalizers.Replace(" ", _SPACE))
        tokenizer.normalizer = normalizers.Sequence(steps)
        back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(back if prefix == "never" else [*back, decoders.Strip(" ", left=1)])
        return tokenizer

    def _space_prefix(self, by_default: bool) -> str:
        """Where text gets a space before it: "never", only at the "first" start, or "always" after special tokens."""
        if scheme := self._ggml.get("metaspace.prepend_scheme"):
            return str(scheme)
        if not self._ggml.get("add_space_prefix", by_default):
            return "never"
        return "first" if "[INST]" in self._ids else "always"  # Mistral's template writes the later spaces itself.

    def _listed_merges(self) -> list[Any]:
        return [tuple(merge.split(" ", 1)) for merge in self._ggml.get("merges", ())]

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the best score."""
        ids, scores = self._ids, self._ggml["scores"]
        pieces = [piece for piece in ids if self._types[ids[piece]] == TokenType.NORMAL]
        if self._lacks_scores():
            # Pieces stand in the order of their scores, except that runs of blanks have the worst.
            pieces.sort(key=lambda piece: not piece.strip(_SPACE))
        else:
            pieces.sort(key=lambda piece: -scores[ids[piece]])
        halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
        return [(left, right) for left, right in halves if left in ids and right in ids]

    def _added(self, index: int) -> AddedToken:
        """The markers of Phi-3's chat take the blanks after them along, which its file cannot say."""
        token, special = self._tokens[index], self._types[index] != TokenType.USER_DEFINED
        is_phi_3 = self._architecture == "phi3" and self._kind == "llama"
        strips = is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(token, special=special, normalized=False, rstrip=strips)


def _is_added_token(kind: int) -> bool:
    return kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)

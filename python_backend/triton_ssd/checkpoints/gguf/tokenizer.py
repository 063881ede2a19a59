"""Builds the tokenizer whose vocabulary a GGUF file carries.

How text is split before the merges is only named in the file. Transformers takes an unknown name for GPT-2's way, which
gives other tokens than the model was trained on. Here it is refused.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from triton_ssd.errors import StartupError

_REMEDY = "Name the original model, in the format of Transformers."
_SPACE = "\u2581"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


# By `tokenizer.ggml.pre`: the patterns that split a text, one after the other.
_SPLITS = {
    **dict.fromkeys(("gpt-2", "phi-2"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx"), (_words(r"\p{N}{1,3}"),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words(r"\p{N}"),)),
    "tekken": (_cased_words(r"\p{N}"),),
    "gpt-4o": (_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?"),),
}
_WHOLE_WORDS = {"llama-bpe", "llama3", "llama-v3", "tekken"}  # A word of the vocabulary is not built from merges.
_COMPOSED = {"qwen2", "deepseek-r1-qwen"}  # Text is first brought to Unicode's form NFC.
_LLAMA_3 = {"llama-bpe", "llama3", "llama-v3"}  # Old files do not say that they start a text with a token.
# A file names one end token, or two. llama.cpp knows the others by their text.
_END_TEXTS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class StoredTokenizer:
    def __init__(self, model: str, metadata: dict[str, Any]) -> None:
        self._model, self._metadata = model, metadata
        self._own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self._tokens: list[str] = self._own["tokens"]
        self._types = self._own.get("token_type") or [TokenType.NORMAL] * len(self._tokens)
        self._ids = {token: index for index, token in enumerate(self._tokens) if self._types[index] != TokenType.UNUSED}
        self._architecture = metadata["general.architecture"]

    def tokenizer(self) -> Tokenizer:
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece}
        if (kind := self._own.get("model")) not in builders:
            raise StartupError(f"{self._model} has a tokenizer of the unknown kind {kind!r:.40}.", _REMEDY)
        tokenizer = builders[kind]()
        tokenizer.add_tokens([self._added(index) for index, kind in enumerate(self._types) if _stays_whole(kind)])
        if self._own.get("add_bos_token", kind == "llama" or self._own.get("pre") in _LLAMA_3):
            start = {"id": "start", "ids": [index := self._own["bos_token_id"]], "tokens": [self._tokens[index]]}
            tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
        return tokenizer

    def config(self) -> dict[str, Any]:
        ids = {role: self._own.get(f"{name}_token_id", -1) for role, name in _ROLES.items()}
        named = {role: self._tokens[index] for role, index in ids.items() if index in range(len(self._tokens))}
        return {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **named}

    def chat_templates(self) -> dict[str, str]:
        """By the names of their files."""
        key, templates = "tokenizer.chat_template", {}
        for name in (name for name in self._metadata.get(f"{key}s", ()) if name.isidentifier()):
            templates[f"additional_chat_templates/{name}.jinja"] = self._metadata[f"{key}.{name}"]
        return templates | ({"chat_template.jinja": self._metadata[key]} if key in self._metadata else {})

    def end_tokens(self) -> list[int]:
        named = {self._own.get(f"{name}_token_id") for name in ("eos", "eot", "eom")}
        by_text = {self._ids[text] for text in _END_TEXTS & self._ids.keys()}
        return [
            index
            for index, kind in enumerate(self._types)
            if index in named or (index in by_text and _stays_whole(kind))
        ]

    def _byte_level(self) -> Tokenizer:
        if (name := self._own.get("pre")) not in _SPLITS:
            raise StartupError(
                f"{self._model} splits text in an unknown way: tokenizer.ggml.pre = {name!r:.40}.", _REMEDY
            )
        merges = [tuple(merge.split(" ", 1)) for merge in self._own.get("merges", ())]
        tokenizer = Tokenizer(models.BPE(self._ids, merges, ignore_merges=name in _WHOLE_WORDS))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
        if name in _COMPOSED:
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        unknown = next(
            (token for token, kind in zip(self._tokens, self._types, strict=True) if kind == TokenType.UNKNOWN), None
        )
        tokenizer = Tokenizer(
            models.BPE(self._ids, self._merges(), unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if not self._own.get("add_space_prefix", True):
            tokenizer.normalizer, tokenizer.decoder = normalizers.Replace(" ", _SPACE), decoders.Sequence(steps)
            return tokenizer
        if "[INST]" in self._ids:  # Mistral's template writes the space after a special token itself.
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        else:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)])
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the best score."""
        ids, scores = self._ids, self._own["scores"]
        pieces = sorted(
            (piece for piece in ids if self._types[ids[piece]] == TokenType.NORMAL),
            key=lambda piece: -scores[ids[piece]],
        )
        halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
        return [(left, right) for left, right in halves if left in ids and right in ids]

    def _added(self, index: int) -> AddedToken:
        """The markers of Phi-3's chat take the blanks after them along, which its file cannot say."""
        token, special = self._tokens[index], self._types[index] != TokenType.USER_DEFINED
        is_phi_3 = (self._architecture, self._own["model"]) == ("phi3", "llama")
        strips = is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(token, special=special, normalized=False, rstrip=strips)


def _stays_whole(kind: int) -> bool:
    return kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)

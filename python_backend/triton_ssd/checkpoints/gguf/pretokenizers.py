"""How text is split into words before the merges. A GGUF file only names its pre-tokenizer, in `tokenizer.ggml.pre`."""

from typing import NamedTuple


class Pretokenizer(NamedTuple):
    splits: tuple[str, ...]  # patterns, each of which splits the pieces that those before it have left
    whole_words: bool = False  # A word of the vocabulary is not built from merges.
    composed: bool = False  # Text is first brought to Unicode's form NFC, unless the file says otherwise.
    adds_bos: bool = False  # unless the file says otherwise
    byte_level: bool = True  # If not, pieces are text with "▁" for a space, as in SentencePiece.


_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three, counted from the right
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek LLM lists the letters that have a case, and leaves these out.
_DEEPSEEK_UNLISTED = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{16e7f}\x{1d400}-\x{1df2a}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_UNLISTED}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    _HAN_AND_KANA,
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
)


def _words(digits: str, letters: str = r"\p{L}+", signs: str = _SIGNS) -> str:
    return f"{_CONTRACTION}|{_LEAD}{letters}|{digits}|{signs}|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    """A capital starts a new word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


# Several names share a pre-tokenizer. Those of encoders and of other architectures are left out.
_BY_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling jais exaone4": Pretokenizer((_GPT2,)),
    "mpt olmo": Pretokenizer((_GPT2,), composed=True),
    "smollm refact starcoder codeshell command-r exaone minerva-7b mellum2": Pretokenizer((_DIGIT, _GPT2)),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Pretokenizer((_BLOOM,)),
    "viking": Pretokenizer((_BLOOM, _DIGIT)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Pretokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx chatglm-bpe": Pretokenizer((_words(_THREE_DIGITS),)),
    # The converter says `smaug-bpe` for Llama 3's vocabulary without a BOS, as SmolLM3 has it.
    "smaug-bpe glm4": Pretokenizer((_words(_THREE_DIGITS),), whole_words=True),
    "minicpm5": Pretokenizer((_THREE_DIGITS, _words(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen": Pretokenizer((_words(_DIGIT),), composed=True),
    "stablelm2 hunyuan solar-open megrez kormo f2llmv2 domyn-edge": Pretokenizer((_words(_DIGIT),)),
    "qwen35": Pretokenizer((_words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),), composed=True),
    "seed-coder": Pretokenizer((_words(_DIGIT, signs=r" ?[^\s\p{L}\p{N}]+"),)),
    "ufakzeka": Pretokenizer((_words(_DIGIT).removeprefix(f"{_CONTRACTION}|"),)),
    "tekken pixtral": Pretokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "tekken-num3": Pretokenizer((_cased_words(rf"{_THOUSANDS}|\p{{N}}{{1,2}}"),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Pretokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "deepseek-llm": Pretokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": Pretokenizer(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense joyai-llm": Pretokenizer(_DEEPSEEK_V3),
    "gemma4 granite-embed-multi-311m sarvam-moe domyn-small": Pretokenizer((), byte_level=False),
}
PRETOKENIZERS = {name: pretokenizer for names, pretokenizer in _BY_NAMES.items() for name in names.split()}

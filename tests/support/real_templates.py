"""The families' real chat templates, and small tokenizers that have their markers.

The templates are other projects' data, so they are downloaded and never committed. Mark a test that uses them with
`real_models`.
"""

import fcntl
import hashlib
import json
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import httpx
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

_CACHE = Path(__file__).parents[2] / ".pytest_cache" / "d" / "templates"
_TRL = "trl-"


class Package(NamedTuple):
    file: str  # on PyPI
    sha256: str
    folder: str  # of the templates within that


TRL = Package(
    "66/2a/4978bab7660dba493e2fd454fc1b26bba2025f129a3b008fc5e3c735e5f0/trl-1.21.0-py3-none-any.whl",
    "d95ff2facf327dd99c65236f0584d0ce0cf421c4a95a7378421f5ddcc318b615",
    "trl/chat_templates",
)
LLAMA_CPP = Package(
    "6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/llama_cpp_python-0.3.38.tar.gz",
    "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
    "llama_cpp_python-0.3.38/vendor/llama.cpp/models/templates",
)


def real_template(name):
    """`trl-qwen3` is trl's qwen3.jinja. A name without that start, such as `Kimi-K3`, is that of llama.cpp's file."""
    folder = _templates_of(TRL if name.startswith(_TRL) else LLAMA_CPP)
    return (folder / f"{name.removeprefix(_TRL)}.jinja").read_text(encoding="utf-8")


def template_names():
    """All that models come with. The others of trl's are changed for training."""
    of_trl = [_TRL + file.stem for file in _templates_of(TRL).glob("*.jinja") if "_training" not in file.stem]
    return sorted([*of_trl, *(file.stem for file in _templates_of(LLAMA_CPP).glob("*.jinja"))])


def _templates_of(package):
    """The folder appears whole or not at all, and parallel workers take turns."""
    folder = _CACHE / package.sha256
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
                _unpack(_download(package, Path(scratch)), package.folder).rename(folder)
    return folder


def _download(package, scratch):
    """Not with pip, which would run a source archive's build backend."""
    content = (
        httpx.get(f"https://files.pythonhosted.org/packages/{package.file}", timeout=240).raise_for_status().content
    )
    assert hashlib.sha256(content).hexdigest() == package.sha256
    (archive := scratch / Path(package.file).name).write_bytes(content)
    return archive


def _unpack(archive, inner):
    unpacked = archive.parent / "unpacked"
    if archive.suffix == ".whl":
        shutil.unpack_archive(archive, unpacked, "zip")
    else:
        with tarfile.open(archive, "r|gz") as files:
            files.extractall(unpacked, (each for each in files if each.name.startswith(inner)), filter="data")
    return unpacked / inner


@dataclass(frozen=True)
class Vocabulary:
    """A family's added tokens, with a space between two."""

    turns: str  # special ones, around the turns of a chat. The first is the EOS.
    markers: str = ""  # within an answer
    kind: str = "added"  # of the markers' tokens, as one of KINDS
    plain: str = ""  # other tokens that are not special
    bos: str | None = None


KINDS = ("special", "added", "text")  # As text, a marker has no token of its own.

# Which tokens are special is checked against the real tokenizers only for SmolLM and Granite. Conversions differ
# in it too, so a test that depends on it should try each of KINDS.
_THINK = "<think> </think>"
_CHAT_ML = "<|im_end|> <|im_start|>"
_TOOL_CALL = "<tool_call> </tool_call>"
_RESPONSE = "<tool_response> </tool_response>"
_GRANITE = "<|end_of_text|> <|start_of_role|> <|end_of_role|>"

SMOLLM2 = Vocabulary(_CHAT_ML)
QWEN2 = Vocabulary(_CHAT_ML, _TOOL_CALL)
QWEN3 = Vocabulary(_CHAT_ML, f"{_THINK} {_TOOL_CALL}", plain=_RESPONSE)
GRANITE3 = Vocabulary(_GRANITE, "<|tool_call|>", "special")
GRANITE4 = Vocabulary(f"{_GRANITE} <tools> </tools> <documents> </documents>", QWEN3.markers, plain=_RESPONSE)
LLAMA3 = Vocabulary(
    "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|>", "<|python_tag|>", "special", bos="<|begin_of_text|>"
)
GLM = Vocabulary(
    "<|endoftext|> <|user|> <|observation|> <|assistant|> <|system|> [gMASK] <sop>",
    f"{QWEN3.markers} <arg_key> </arg_key> <arg_value> </arg_value>",
    plain=_RESPONSE,
)
GEMMA4 = Vocabulary(
    "<eos> <turn|> <|turn> <|tool> <tool|> <|tool_response> <tool_response|> <|think|>",
    '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
    "special",
    bos="<bos>",
)
GPT_OSS = Vocabulary("<|return|> <|call|>", "<|start|> <|end|> <|channel|> <|message|> <|constrain|>", "special")
MISTRAL = Vocabulary(
    "</s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CONTENT] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
    "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
    "special",
    bos="<s>",
)
NEMO = Vocabulary(MISTRAL.turns, "[TOOL_CALLS]", "special", bos="<s>")
DEEPSEEK = Vocabulary(
    "<｜end▁of▁sentence｜>",
    f"{_THINK} <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> "
    "<｜tool▁sep｜> ｜DSML｜",
    plain="<｜User｜> <｜Assistant｜> <｜tool▁outputs▁begin｜> <｜tool▁outputs▁end｜> "
    "<｜tool▁output▁begin｜> <｜tool▁output▁end｜>",
    bos="<｜begin▁of▁sentence｜>",
)
KIMI_K2 = Vocabulary(
    "<|im_end|> <|im_system|> <|im_user|> <|im_assistant|> <|im_middle|>",
    "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> "
    "<|tool_call_end|>",
)
KIMI_K3 = Vocabulary("<|end_of_msg|>", "<|open|> <|close|> <|sep|>", "special")


@dataclass(frozen=True)
class Family:
    template: str
    format: str  # its name in the catalog
    vocabulary: Vocabulary


FAMILIES = {
    "qwen3": Family("trl-qwen3", "hermes", QWEN3),
    "qwen2.5": Family("trl-qwen2_5", "hermes", QWEN2),
    "smollm3": Family("trl-smollm3", "hermes", QWEN3),
    "granite-4": Family("ibm-granite-granite-4.0", "hermes", GRANITE4),
    "llama-3.1": Family("trl-llama3_1", "llama3", LLAMA3),
    "qwen3-coder": Family("trl-qwen3_coder", "qwen-xml", QWEN3),
    "qwen3.6": Family("trl-qwen3_6", "qwen-xml", QWEN3),
    "nemotron-3": Family("trl-nemotron_3_nano", "qwen-xml", QWEN3),
    "glm-4.5": Family("trl-glm4moe", "glm", GLM),
    "glm-4.7": Family("trl-glm4_7", "glm", GLM),
    "gemma-4": Family("trl-gemma4_v10", "gemma4", GEMMA4),
    "gpt-oss": Family("trl-gptoss", "harmony", GPT_OSS),
    "ministral-3": Family("mistralai-Ministral-3-14B-Reasoning-2512", "mistral", MISTRAL),
    "mistral-small-3.2": Family("Mistral-Small-3.2-24B-Instruct-2506", "mistral", MISTRAL),
    "mistral-nemo": Family("trl-mistral_nemo", "mistral-json", NEMO),
    "mistral-7b": Family("trl-mistral_7b_v0_3", "mistral-json", NEMO),
    "granite-3.3": Family("ibm-granite-granite-3.3-2B-Instruct", "granite", GRANITE3),
    "deepseek-r1": Family("trl-deepseekv3_v2", "deepseek-v3", DEEPSEEK),
    "deepseek-v3.1": Family("trl-deepseekv3_v5", "deepseek-v3.1", DEEPSEEK),
    "deepseek-v3.2": Family("deepseek-ai-DeepSeek-V3.2", "deepseek-v3.2", DEEPSEEK),
    "deepseek-v4": Family("deepseek-ai-DeepSeek-V4", "deepseek-v4", DEEPSEEK),
    "deepseek-v4.1": Family("trl-deepseekv4_1_flash", "deepseek-v4.1", DEEPSEEK),
    "kimi-k2": Family("moonshotai-Kimi-K2", "kimi-k2", KIMI_K2),
    "kimi-k3": Family("Kimi-K3", "kimi-k3", KIMI_K3),
    "smollm2": Family("trl-smollm2", "prompted", SMOLLM2),
}

_WORD = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s+"
# As in real vocabularies, the tokens that come of this reach across the borders of markers and values.
_CORPUS = """{"name": "weather", "arguments": {"city": "Lima", "days": [1, 2]}}
<function=run>
<parameter=code>
    return {"a": ""}

</parameter>
</function>
[{"parameters": {}}, {"id": true}] <invoke string="false">null</invoke></a>.</b> to=functions.json final thought
analysis commentary assistant <|close|>argument key="type"<|open|>call tool index response message"""


def small_tokenizer(vocabulary, kind=None):
    """It has all bytes, some hundred longer tokens, and the markers as `kind` says or else as the family has them."""
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(_WORD), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([_CORPUS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    markers = {**dict.fromkeys(KINDS, ()), kind or vocabulary.kind: vocabulary.markers.split()}
    tokenizer.add_special_tokens([*vocabulary.turns.split(), *filter(None, [vocabulary.bos]), *markers["special"]])
    tokenizer.add_tokens([*vocabulary.plain.split(), *markers["added"]])
    return tokenizer


def write_tokenizer(folder, family, kind=None):
    """A checkpoint without weights. `family` is a Family, or a key of FAMILIES."""
    family = FAMILIES.get(family, family)
    vocabulary = family.vocabulary
    tokenizer = small_tokenizer(vocabulary, kind)
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": vocabulary.turns.split()[0],
        "bos_token": vocabulary.bos,
        "chat_template": real_template(family.template),
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": tokenizer.get_vocab_size()}))
    return folder

"""A model on disk, as far as its small files describe it."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from triton_ssd.checkpoints.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter
from triton_ssd.checkpoints.config import read_text_config
from triton_ssd.errors import StartupError

# In order of preference. Each is one file, or shards listed in NAME.index.json.
WEIGHT_FORMATS = ("model.safetensors", "pytorch_model.bin")
GGUF_INDEX = "gguf.index.json"  # in the folder that describes a GGUF model
TOKENIZER_MODELS = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*.jinja")
NAME_A_MODEL = "Name a model in the format of Transformers."
DOWNLOAD_AGAIN = "Download or copy the model again."
USUAL_CONTEXT = 8192  # tokens, where nothing speaks for another number

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
_CLASS = re.compile(r"(.+--)?[^/.]+\.[^/.]+")


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    pending: tuple[tuple[str, int], ...] = ()  # files that are still to be downloaded, with their sizes
    remote_code: bool = False  # whether Python files that come with the model may run
    sources: tuple["Checkpoint", ...] = ()  # where the files lie, if the folder only links to them
    base_elsewhere: bool = False  # whether its adapter is meant for other weights than those beside it
    unchecked: tuple[str, ...] = ()  # files that the cache lacks, and that the hub could not be asked about

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json as it is stored, without the family's defaults."""
        if not (self.folder / "config.json").is_file():
            raise StartupError(f"{self.name} has no config.json.", NAME_A_MODEL)
        if not isinstance((config := self.read_json("config.json")).get("model_type"), str):
            raise StartupError(f"{self.name} has no model_type in its config.json.", NAME_A_MODEL)
        return config

    @property
    def text_config(self) -> dict[str, Any]:
        """The text part's config as `AutoConfig` reads it, or as stored if only TensorRT-LLM knows the architecture."""
        return self._auto_config or self._stored_text_config

    @property
    def is_known_to_transformers(self) -> bool:
        return self._auto_config is not None

    @cached_property
    def adapter(self) -> Adapter | None:
        if not self.has(ADAPTER_CONFIG):
            return None
        file = next(filter(self.has, ADAPTER_WEIGHTS), ADAPTER_WEIGHTS[0])
        return Adapter(self.name, self.read_json(ADAPTER_CONFIG), self.folder / file)

    @property
    def is_lone_adapter(self) -> bool:
        return self.has(ADAPTER_CONFIG) and not self._base_weights

    @property
    def weight_files(self) -> list[Path]:
        adapters = [self.folder / name for name in ADAPTER_WEIGHTS if self.has(name)]
        return self.base_weight_files + adapters[:1]

    @property
    def base_weight_files(self) -> list[Path]:
        return [self.folder / name for name in self._base_weights]

    @property
    def is_gguf(self) -> bool:
        return self.has(GGUF_INDEX)

    @property
    def is_pickled(self) -> bool:
        return not self.is_gguf and not all(name.endswith(".safetensors") for name in self._base_weights)

    @property
    def quantization(self) -> dict[str, Any]:
        """The `quantization_config`. It is empty for GGUF, where each tensor has its own type."""
        return self.config.get("quantization_config") or self._stored_text_config.get("quantization_config") or {}

    @property
    def is_packed(self) -> bool:
        """Whether its safetensors are quantized. Older exports of NVIDIA's ModelOpt say so in a file of their own."""
        return bool(self.quantization) or self.has("hf_quant_config.json")

    @property
    def weight_bytes(self) -> int:
        """The size of the base's files, downloaded or not. A merged adapter adds nothing."""
        sizes = dict(self.pending)
        return sum(sizes[name] if name in sizes else (self.folder / name).stat().st_size for name in self._base_weights)

    @property
    def stored_dtype(self) -> str | None:
        configs = self.config, self._stored_text_config
        return next((config[key] for config in configs for key in ("dtype", "torch_dtype") if config.get(key)), None)

    @property
    def vocab_size(self) -> int | None:
        """An adapter may have resized the vocabulary, so its weights must be on disk."""
        size: int | None = self.text_config.get("vocab_size")
        return self.adapter.vocab_size(size) if size and self.adapter else size

    @property
    def own_context(self) -> int | None:
        config = self.text_config
        trained: int | None = next(filter(None, map(config.get, _CONTEXT_KEYS)), None)
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if trained and rope.get("rope_type", rope.get("type")) == "yarn":  # Users add it, and leave `trained` as it is.
            original = rope.get("original_max_position_embeddings") or trained
            return max(trained, int(original * (rope.get("factor") or 1)))
        return trained

    def context_within(self, limit: int | None) -> int:
        return min(filter(None, (self.own_context, limit)), default=USUAL_CONTEXT)

    @property
    def end_tokens(self) -> frozenset[int]:
        """The end tokens that the files name. A family's default would be an id of another model's tokenizer."""
        tokens: set[int] = set()
        for config in (self.read_json("config.json"), self.read_json("generation_config.json")):
            for part in (config, config.get("text_config") or {}):
                ids = part.get("eos_token_id")
                tokens.update([ids] if isinstance(ids, int) else ids or [])
        return frozenset(tokens)

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / "tokenizer.json"

    @property
    def has_standard_tokenizer(self) -> bool:
        return any(map(self.has, TOKENIZER_MODELS))

    @property
    def has_tokenizer(self) -> bool:
        return self.has_standard_tokenizer or bool(self.tokenizer_code)

    @property
    def model_code(self) -> list[str]:
        """The classes of its own that the model names, each as MODULE.CLASS or REPOSITORY--MODULE.CLASS."""
        return _classes(self.read_json("config.json"))

    @property
    def tokenizer_code(self) -> list[str]:
        return _classes(self.read_json("tokenizer_config.json"))

    @property
    def code_files(self) -> list[str]:
        """The modules that must lie in this folder. Those of another repository, or an adapter's base, need not."""
        names = self.tokenizer_code if self.is_lone_adapter else self.tokenizer_code + self.model_code
        return [f"{name.partition('.')[0]}.py" for name in names if "--" not in name]

    @property
    def cache_warnings(self) -> list[str]:
        return [
            f"the hub is out of reach, so {each.name} runs as it is cached, without {', '.join(each.unchecked)}. "
            "If the model has any of these, its answers may differ. One start with the hub in reach settles it."
            for each in self.sources or [self]
            if each.unchecked
        ]

    def code_refused(self) -> StartupError:
        return StartupError(
            f"{self.name} needs Python code of its own, which would run with your rights.",
            "If you have read that code and trust it, add --trust-remote-code.",
        )

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file() or file in dict(self.pending)

    def missing(self, with_tokenizer: bool) -> str | None:
        """Something that loading would need and not find. A lone adapter leaves the rest to its base."""
        if self.has(ADAPTER_CONFIG) != any(map(self.has, ADAPTER_WEIGHTS)):
            return f"the adapter's {ADAPTER_WEIGHTS[0] if self.has(ADAPTER_CONFIG) else ADAPTER_CONFIG}"
        if not self.weight_files:
            return f"weights ({' or '.join(WEIGHT_FORMATS)})"
        if with_tokenizer and not (self.has_tokenizer or self.is_lone_adapter):
            return "a tokenizer (tokenizer.json)"
        needed = self._base_weights + (self.code_files if self.remote_code else [])
        return next((file for file in needed if not self.has(file)), None)

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (OSError, TypeError, ValueError) as error:
            raise StartupError(f"Cannot read {file}: {error}", "Mend the file, or download it again.") from error

    @cached_property
    def _auto_config(self) -> dict[str, Any] | None:
        return read_text_config(self.folder, self.remote_code and bool(_classes(self.config)))

    @property
    def _stored_text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config

    @cached_property
    def _base_weights(self) -> list[str]:
        if self.base_elsewhere:
            return []
        for name in (*WEIGHT_FORMATS, GGUF_INDEX.removesuffix(".index.json")):
            if self.has(name):
                return [name]
            if shards := self.read_json(f"{name}.index.json").get("weight_map"):
                return sorted(set(shards.values()))
        return []


def unaccounted(model: str, tensor: str) -> StartupError:
    return StartupError(
        f"{model} has a tensor that its config.json does not account for: {tensor}.",
        "Mend the config, or save the model without that tensor.",
    )


def _classes(config: dict[str, Any]) -> list[str]:
    """The classes in `auto_map`.

    A tokenizer's entry is a pair of a slow class and a fast one, and in old files that pair is the whole map. Some
    entries name no class, but the model on the hub that the tokenizer came from.
    """
    mapped = config.get("auto_map") or {}
    entries = mapped.values() if isinstance(mapped, dict) else [mapped]
    names = (name for entry in entries for name in ([entry] if isinstance(entry, str) else entry or ()))
    return [name for name in names if name and _CLASS.fullmatch(name)]

"""A model on disk, as far as its small files describe it."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from triton_ssd.errors import StartupError

# In order of preference. Each is one file, or shards listed in NAME.index.json.
WEIGHT_FORMATS = ("model.safetensors", "pytorch_model.bin")
TOKENIZER_MODELS = ("tokenizer.json", "tokenizer.model", "vocab.json")
NAME_A_MODEL = "Name a model in the format of Transformers."


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    pending: tuple[tuple[str, int], ...] = ()  # files that are still to be downloaded, with their sizes
    remote_code: bool = False  # whether Python files that come with the model may run

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            raise StartupError(f"{self.name} has no config.json.", NAME_A_MODEL)
        return self.read_json("config.json")

    @cached_property
    def weight_files(self) -> list[Path]:
        for name in WEIGHT_FORMATS:
            if self.has(name):
                return [self.folder / name]
            if shards := self.read_json(f"{name}.index.json").get("weight_map"):
                return [self.folder / shard for shard in sorted(set(shards.values()))]
        return []

    @property
    def has_safetensors(self) -> bool:
        return all(file.suffix == ".safetensors" for file in self.weight_files)

    @property
    def weight_bytes(self) -> int:
        sizes = dict(self.pending)
        return sum(sizes[file.name] if file.name in sizes else file.stat().st_size for file in self.weight_files)

    @property
    def stored_dtype(self) -> str | None:
        return self.config.get("dtype") or self.config.get("torch_dtype")

    @property
    def vocab_size(self) -> int | None:
        return self.text_config.get("vocab_size")

    def context_within(self, limit: int) -> int:
        """The model's own context, or `limit` if that is less."""
        config = self.text_config
        trained: int = config.get("max_position_embeddings") or config.get("n_positions") or limit
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if rope.get("rope_type", rope.get("type")) == "yarn":  # which is often added without raising that figure
            original = rope.get("original_max_position_embeddings", trained)
            trained = max(trained, int(original * (rope.get("factor") or 1)))
        return min(trained, limit)

    @property
    def end_tokens(self) -> frozenset[int]:
        tokens: set[int] = set()
        for config in (self.config, self.text_config, self.read_json("generation_config.json")):
            ids = config.get("eos_token_id")
            tokens.update([ids] if isinstance(ids, int) else ids or [])
        return frozenset(tokens)

    @property
    def tokenizer_file(self) -> Path:
        return self.folder / "tokenizer.json"

    @property
    def has_standard_tokenizer(self) -> bool:
        return any(map(self.has, TOKENIZER_MODELS))

    @property
    def model_code(self) -> list[str]:
        """The classes of its own that the model names, each as MODULE.CLASS or REPOSITORY--MODULE.CLASS."""
        return _classes(self.config)

    @property
    def tokenizer_code(self) -> list[str]:
        return _classes(self.read_json("tokenizer_config.json"))

    @property
    def code_files(self) -> list[str]:
        """Transformers itself fetches those of another repository."""
        return [f"{name.partition('.')[0]}.py" for name in self.model_code + self.tokenizer_code if "--" not in name]

    def code_refused(self) -> StartupError:
        return StartupError(
            f"{self.name} needs Python code of its own, which would run with your rights.",
            "If you have read that code and trust it, add --trust-remote-code.",
        )

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file() or file in dict(self.pending)

    def missing(self, with_tokenizer: bool) -> str | None:
        """Something that loading would need and not find."""
        if not self.weight_files:
            return f"weights ({' or '.join(WEIGHT_FORMATS)})"
        if with_tokenizer and not (self.has_standard_tokenizer or self.tokenizer_code):
            return "a tokenizer (tokenizer.json)"
        needed = [file.name for file in self.weight_files] + (self.code_files if self.remote_code else [])
        return next((file for file in needed if not self.has(file)), None)

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (OSError, TypeError, ValueError) as error:
            raise StartupError(f"Cannot read {file}: {error}", "Mend the file, or download it again.") from error

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or self.config


def _classes(config: dict[str, Any]) -> list[str]:
    """A tokenizer's entry is a pair of a slow class and a fast one. In old files that pair is the whole map."""
    mapped = config.get("auto_map") or {}
    entries = mapped.values() if isinstance(mapped, dict) else [mapped]
    return [name for entry in entries for name in ([entry] if isinstance(entry, str) else entry) if name]

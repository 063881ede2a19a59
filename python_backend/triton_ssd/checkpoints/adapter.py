"""A LoRA adapter in the format of PEFT: its options, and what each of its tensors is. `tensors/lora.py` merges it.

Every option must be one that the merge implements, one that is known not to affect the logits, or turned off.
"""

import math
import pickle
import re
import zipfile
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open

from triton_ssd.errors import StartupError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference

# The others (pissa_niter_N, loftq, corda, astra, lora_ga) change the base at random, or by data that the adapter lacks.
_INITIALISATIONS = {"true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora"}
# These options do not affect the logits.
_INERT = {
    *("bias", "fan_in_fan_out"),  # The tensors and the base show these.
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "megatron_core", "qalora_group_size"),
    *("lora_dropout", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
_VOCABULARY_MODULES = {"embed_tokens", "wte", "word_embeddings", "embed_in", "tok_embeddings", "lm_head", "embed_out"}
_WRAPPERS = {"base_layer", "original_module", "modules_to_save", "token_adapter"}


class Role(StrEnum):
    ORIGINAL = "original"  # replaces the base's tensor, also where another module shares it
    COPY = "copy"  # replaces it for one module alone
    A = "lora_A"
    B = "lora_B"
    MAGNITUDE = "lora_magnitude_vector"
    TOKENS = "trainable_tokens_delta"  # Despite the name, these rows replace the base's.


_ROLES = {role.value: role for role in (Role.A, Role.B, Role.MAGNITUDE, Role.TOKENS)}
_ROLES |= {"lora_embedding_A": Role.A, "lora_embedding_B": Role.B}


@dataclass(frozen=True)
class Adapter:
    name: str
    options: dict[str, Any]
    file: Path

    def __post_init__(self) -> None:
        for option, value in ({"peft_type": None} | self.options).items():
            if not _is_supported(option, value):
                raise self.refusal(f"{option} = {value!r:.60} is not supported")

    def refusal(self, reason: str) -> StartupError:
        remedy = "Merge it with PEFT's merge_and_unload, and name the saved model."
        return StartupError(f"Cannot merge the adapter of {self.name}: {reason}.", remedy)

    def parse_key(self, key: str) -> tuple[str, str, Role]:
        """The base's module and parameter that one of the adapter's tensors changes, and how."""
        words = key.removeprefix("base_model.model.").split(".")
        path = [word for word in words if word not in _WRAPPERS]
        for index, word in enumerate(path):
            if word in _ROLES:
                return ".".join(path[:index]), ".".join(path[index + 1 :]) or "weight", _ROLES[word]
        module, _, parameter = ".".join(path).rpartition(".")
        copied = self.saves(module) and "original_module" not in words
        return module, parameter, Role.COPY if copied else Role.ORIGINAL

    def saves(self, module: str) -> bool:
        """Whether the adapter has a copy of this module, or of one around it."""
        return any(f".{name}." in f".{module}." for name in self.options.get("modules_to_save") or ())

    def targets(self, module: str) -> bool:
        targets, layers = self.options.get("target_modules"), self.options.get("layers_to_transform")
        if _selects(self.options.get("exclude_modules") or [], module):
            return False
        if targets in (None, "all-linear"):  # PEFT would choose by the model, as it did for these tensors.
            return True
        if layers in (None, []) or module in _as_list(targets):
            return _selects(targets, module)
        stack = "|".join(_as_list(self.options.get("layers_pattern") or "[^.]*"))
        layer = re.search(rf"(?:^|\.)(?:{stack})\.(\d+)\.", module)
        return _selects(targets, module) and layer is not None and int(layer[1]) in _as_list(layers)

    def rank(self, module: str) -> int:
        return int(self._by_pattern("rank_pattern", module, self.options.get("r", 8)))

    def scale(self, module: str) -> float:
        alpha, rank = self._by_pattern("alpha_pattern", module, self.options.get("lora_alpha", 8)), self.rank(module)
        return alpha / (math.sqrt(rank) if self.options.get("use_rslora") else rank)

    def trained_tokens(self, module: str) -> list[int]:
        indices = self.options.get("trainable_token_indices") or []
        if isinstance(indices, dict):
            return next((tokens for name, tokens in indices.items() if module.endswith(name)), [])
        return indices

    def vocab_size(self, base_size: int) -> int:
        """Fine-tuning often resizes the vocabulary, which only the shapes of the tensors show."""
        sizes = [base_size]
        for key, shape in self.shapes.items():
            module, _, role = self.parse_key(key)
            if not shape or module.rpartition(".")[2] not in _VOCABULARY_MODULES:
                continue
            if role in (Role.ORIGINAL, Role.COPY):
                return shape[0]
            if key.endswith(("lora_embedding_A", "lora_B.weight")):
                sizes.append(shape[-1] if role == Role.A else shape[0])
            sizes += [token + 1 for token in self.trained_tokens(module)]
        return max(sizes)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each stored tensor. Plans need these, and import no torch."""
        try:
            if self.file.suffix == ".safetensors":
                with safe_open(self.file, "numpy") as stored:
                    return {key: tuple(stored.get_slice(key).get_shape()) for key in stored.keys()}  # noqa: SIM118
            with zipfile.ZipFile(self.file) as archive:
                (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                shapes = _ShapeUnpickler(archive.open(index)).load()
            return {key: tuple(map(int, shape)) for key, shape in shapes.items()}
        except Exception as error:  # A damaged pickle can raise anything.
            raise StartupError(f"{self.file} is damaged: {error}", "Download or copy the adapter again.") from error

    def _by_pattern(self, option: str, module: str, default: float) -> float:
        patterns: dict[str, float] = self.options.get(option) or {}
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


class _ShapeUnpickler(pickle.Unpickler):
    """Puts each tensor's shape in its place, and runs nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda storage, offset, shape, *_: shape
        return OrderedDict if name == "OrderedDict" else lambda first, *_: first

    def persistent_load(self, pid: Any) -> None:
        return None


def _is_supported(option: str, value: Any) -> bool:
    match option:
        case "peft_type":
            return bool(value == "LORA")
        case "task_type":
            return value in ("CAUSAL_LM", None)
        case "init_lora_weights":
            return str(value).lower() in _INITIALISATIONS
        case "r":
            return isinstance(value, int) and value > 0
        case "lora_alpha":
            return isinstance(value, int | float)
        case _ if option in _INERT or not value:
            return True
        case "base_model_name_or_path" | "revision":
            return isinstance(value, str)
        case "rank_pattern" | "alpha_pattern":
            each = "r" if option == "rank_pattern" else "lora_alpha"
            return isinstance(value, dict) and all(_is_regex(k) and _is_supported(each, v) for k, v in value.items())
        case "target_modules" | "exclude_modules" | "layers_pattern":
            return all(map(_is_regex, _as_list(value)))
        case "modules_to_save":
            return isinstance(value, list)
        case "layers_to_transform" | "trainable_token_indices":
            lists = value.values() if isinstance(value, dict) else [value]
            return all(isinstance(index, int) and index >= 0 for indices in lists for index in _as_list(indices))
    return option in ("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying")


def _is_regex(value: Any) -> bool:
    with suppress(re.error, TypeError):
        return bool(re.compile(value))
    return False


def _selects(selection: str | list[str], module: str) -> bool:
    """As in PEFT, a string is a regular expression, and a list holds the endings of names."""
    if isinstance(selection, str):
        return bool(re.fullmatch(selection, module))
    return any(f".{module}".endswith(f".{name}") for name in selection)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]

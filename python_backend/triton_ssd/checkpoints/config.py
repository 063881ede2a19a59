"""Reads config.json through `AutoConfig`, which knows each family's defaults and its own names for the usual keys.

Importing Transformers takes seconds and brings torch along. So a process that has not done so asks a child, and the
answer is kept on disk for the server's other processes and for its next start.
"""

import inspect
import json
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from triton_ssd.checkpoints.cache import cache_path, write_atomically
from triton_ssd.errors import StartupError

# We add these two keys to a text config. The first lists the settings of its class that differ from their defaults.
CHANGED_KEYS = "changed keys"
# The second is the window beyond which a cache may drop KV. It counts only if the class declares it, since the model
# ignores any other key. The classes of Transformers 4 declare none, and its caches cannot roll back after dropping KV.
WINDOW = "declared window"

_CHILD_SECONDS = 300
_RECURRENT_KINDS = {"linear_attention", "mamba", "conv", "recurrent", "hybrid", "hybrid_sliding"}
_RECURRENT_KEYS = "linear_num_key_heads", "mamba_d_state", "ssm_state_size", "state_size", "conv_L_cache", "lru_width"


def read_text_config(folder: Path, remote_code: bool) -> dict[str, Any] | None:
    """The config of the part that writes text. None if Transformers lacks the architecture, and may not import it."""
    sources = [Path(__file__), folder / "config.json", *(sorted(folder.glob("*.py")) if remote_code else ())]
    entry = cache_path("configs", version("transformers"), remote_code, files=sources)
    answer = _answer(entry.with_suffix(".json"), folder, remote_code)
    if "error" in answer:
        cause = f"Transformers cannot read {folder / 'config.json'}: {answer['error']}"
        raise StartupError(cause, "Mend the file or, if the model is newer than Transformers, upgrade that.")
    return answer.get("config")


def rotations(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The parameters of the rotary embedding. Each kind of layer may have its own."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def switch_length(config: dict[str, Any], context: int) -> int | None:
    """The length beyond which `longrope` switches to its long factors, if that lies within the context."""
    key = "original_max_position_embeddings"
    lengths = (config.get(key) or rope.get(key) for rope in rotations(config) if "long_factor" in rope)
    return next((length for length in lengths if length and length < context), None)


def has_recurrent_layers(config: dict[str, Any]) -> bool:
    """Whether some layer carries a state from token to token. Not every family lists the kinds of its layers."""
    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        return not _RECURRENT_KINDS.isdisjoint(kinds)
    return any(config.get(key) for key in _RECURRENT_KEYS)


@cache
def _answer(file: Path, folder: Path, remote_code: bool) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(file.read_bytes()))
    is_imported = "transformers.configuration_utils" in sys.modules
    text = _ask(folder, remote_code) if is_imported else _ask_child(folder, remote_code)
    answer = dict(json.loads(text))
    if "error" not in answer:
        with suppress(OSError):  # The cache may be read-only.
            write_atomically(file, text)
    return answer


def _ask_child(folder: Path, remote_code: bool) -> str:
    command = [sys.executable, "-P", "-m", __name__, str(folder), "trusted" if remote_code else "untrusted"]
    asked = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_CHILD_SECONDS)
    last_line = (asked.stderr if asked.returncode else asked.stdout).strip().rpartition("\n")[2]
    return json.dumps({"error": last_line}) if asked.returncode else last_line


def _ask(folder: Path, remote_code: bool) -> str:
    """One line of JSON, with the config or an error."""
    try:
        return json.dumps({"config": _resolve(folder, remote_code)}, default=str)
    except KeyError as error:  # as for the `model_type` within a wrapper
        return json.dumps({"error": f"it does not know {error!s:.300}"})
    except Exception as error:  # Each family checks its config in its own way.
        return json.dumps({"error": f"{' '.join(str(error).split()):.300}"})


def _resolve(folder: Path, remote_code: bool) -> dict[str, Any] | None:
    import transformers

    stored = json.loads((folder / "config.json").read_bytes())
    if not remote_code:
        # Many models still name code for an architecture that Transformers has since gained.
        has_code = "AutoModelForCausalLM" in (stored.get("auto_map") or ())
        named = {name.lower() for name in stored.get("architectures") or ()} if has_code else set()
        is_unknown = named and named.isdisjoint(map(str.lower, dir(transformers)))
        if is_unknown or stored["model_type"] not in transformers.CONFIG_MAPPING:
            return None
    text = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote_code).get_text_config(decoder=True)
    values: dict[str, Any] = text.to_dict()
    values |= {usual: values[name] for usual, name in text.attribute_map.items() if name in values}
    if stored.get("tie_word_embeddings"):  # A wrapper has the head, so it may be the one to say so.
        values["tie_word_embeddings"] = True
    values |= _cache_settings(text, values)
    declared = inspect.signature(type(text)).parameters
    inherited = inspect.signature(transformers.PretrainedConfig).parameters
    own = (key for key in declared if key in values and key not in inherited)
    return values | {CHANGED_KEYS: [key for key in own if (values[key] or None) != (declared[key].default or None)]}


def _cache_settings(text: Any, values: dict[str, Any]) -> dict[str, Any]:
    """What a cache of Transformers reads of a config. Some classes derive the lists, and then do not store them."""
    lists = {key: getattr(text, key, None) for key in ("layer_types", "kv_sharing_modes") if key not in values}
    keys = (text.attribute_map.get(key, key) for key in ("sliding_window", "attention_chunk_size"))
    window = next((values[key] for key in keys if values.get(key) and hasattr(type(text), key)), None)
    return {key: value for key, value in (lists | {WINDOW: window}).items() if value}


if __name__ == "__main__":
    trusted = sys.argv[2] == "trusted"
    if not trusted:  # Transformers starts faster without torch, but a model's own code may import it.
        sys.modules["torch"] = None  # type: ignore[assignment]
    print(f"\n{_ask(Path(sys.argv[1]), trusted)}")

"""The folder that TensorRT-LLM is shown in place of the checkpoint's own.

Its PyTorch backend goes by the files, whatever `LLM` is told. It runs any code that a config names, takes the dtype
from config.json, and loads every file that is named like weights.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype

_MODEL_CONFIGS = ("config.json", "config.*.json")  # The first can name one of the others to be read in its place.
_CONFIGS = (*_MODEL_CONFIGS, "tokenizer_config.json", "*processor_config.json")
_DATA = ("*.json", "*.jinja", "*.model", "*.txt")
_WEIGHTS = ("*.safetensors", "*.bin", "*.pth")


@contextmanager
def staged(checkpoint: Checkpoint, dtype: Dtype) -> Iterator[Path]:
    """Links to the checkpoint's files, and amended copies of its configs. `LLM` reads them only as it starts."""
    with tempfile.TemporaryDirectory(prefix="triton-ssd-model-") as private:
        folder = Path(private, "model")  # Its parent may be put on the import path.
        folder.mkdir()
        for file in _shown_files(checkpoint):
            if _is_any(file, _CONFIGS):
                (folder / file.name).write_text(json.dumps(_amended(checkpoint, file, dtype)))
            else:
                (folder / file.name).symlink_to(file.absolute())
        yield folder


def _shown_files(checkpoint: Checkpoint) -> list[Path]:
    """Python files are left out without trust, since some models import one by its path with no config naming it."""
    others = (file for file in checkpoint.folder.iterdir() if not _is_any(file, _WEIGHTS))
    data = [file for file in others if checkpoint.remote_code or (_is_any(file, _DATA) and file.is_file())]
    return checkpoint.weight_files + data


def _amended(checkpoint: Checkpoint, file: Path, dtype: Dtype) -> dict[str, Any]:
    config = checkpoint.read_json(file.name)
    if _is_any(file, _MODEL_CONFIGS):
        for part in (config, config.get("text_config") or {}):
            part["dtype"] = part["torch_dtype"] = dtype.value
    return config if checkpoint.remote_code else _without_code(config)


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """Leaving out the Python files would not do, since `auto_map` can also name those of a model on the hub."""
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    return {key: _without_code(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _is_any(file: Path, patterns: tuple[str, ...]) -> bool:
    return any(map(file.match, patterns))

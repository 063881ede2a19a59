"""Reads the settings from flags, from a TOML file or from the `parameters` of config.pbtxt, and says what is wrong."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any, Self, cast, get_args

from pydantic import ValidationError

from triton_ssd.checkpoints.drafts import NGRAM, default_draft
from triton_ssd.config.key_file import read_key_file
from triton_ssd.config.settings_schema import KEY_VARIABLE, Chat, Everyday, Models, Operation, Research
from triton_ssd.config.value_types import OneOf
from triton_ssd.engines.choices import CAPABILITIES
from triton_ssd.errors import StartupError
from triton_ssd.speculation.config import DEFAULT_LOOKAHEAD
from triton_ssd.speculation.paths import MAX_LOOKAHEAD

# The names that users of other servers try first. The nearest spelling would mislead them: `mode` for `model`.
OTHER_NAMES = {
    "model": "target",
    "port": "openai-port",
    "tensor-parallel-size": "target-tensor-parallel",
    "max-num-seqs": "max-sequences",
    **dict.fromkeys(("draft-model", "speculative-model"), "draft"),
    **dict.fromkeys(("max-model-len", "ctx-size"), "max-context"),
    **dict.fromkeys(("num-speculative-tokens", "num-draft-tokens", "gamma"), "lookahead"),
}


class Settings(Research, Operation, Chat, Models, Everyday):  # Fields come in the reverse order of the bases.
    @property
    def draft_model(self) -> str | None:
        draft = self.draft or default_draft(self.target)
        return None if draft.lower() == NGRAM else draft

    @property
    def lookahead_ceiling(self) -> int:
        """The lookahead for which the engines are sized."""
        return self.lookahead or CAPABILITIES[self.target_engine].fixed_lookahead or DEFAULT_LOOKAHEAD

    @property
    def max_lookahead(self) -> int:
        return self.lookahead_ceiling if CAPABILITIES[self.target_engine].fixed_lookahead else MAX_LOOKAHEAD

    @property
    def origins(self) -> list[str]:
        return self.allowed_origins.split(",") if self.allowed_origins else []

    @property
    def own_key(self) -> str | None:
        """The API key that our commands show to a server which runs on these settings."""
        keys = self.api_key or (read_key_file(self.api_key_file) if self.api_key_file else ())
        return keys[0] if keys else None

    @property
    def scores_prompts(self) -> bool:
        return CAPABILITIES[self.target_engine].prompt_logprobs

    @classmethod
    def parse(cls, values: Mapping[str, object], source: str = "") -> Self:
        """Keys may have dashes or underscores. `source` names where they are from, unless they are flags."""
        keys: dict[str, str] = {}
        for key in values:
            name = key.lower().replace("-", "_")
            if name in keys:
                raise StartupError(f"{keys[name]} and {key} in {source} are the same setting.", "Keep one of them.")
            keys[name] = key
        try:
            return cls.model_validate({name: values[key] for name, key in keys.items()})
        except ValidationError as error:
            raise _explain(error.errors()[0], source) from error

    def replace(self, **changes: object) -> Self:
        """A copy with these values, which are not validated."""
        return self.model_copy(update=changes)

    def given(self) -> dict[str, Any]:
        """The settings that were named, not left to their defaults."""
        return self.model_dump(exclude_unset=True, exclude_none=True)


def models_of(setting: str) -> list[str]:
    return cast(dict[str, list[str]], Settings.model_fields[setting].json_schema_extra)["models"]


SERVE_ONLY = tuple(name for name in Settings.model_fields if not models_of(name))


def load_settings(file: Path | None, flags: Mapping[str, object]) -> Settings:
    """A flag wins over the environment, and that over the file."""
    if (key := os.environ.get(KEY_VARIABLE)) and flags.get("api_key") is None:
        flags = {**flags, "api_key": key}
    from_file = Settings.parse(_read_toml(file), str(file)).given() if file else {}
    return Settings.parse(from_file | {name: value for name, value in flags.items() if value is not None})


def flag_name(setting: str) -> str:
    return setting.replace("_", "-")


def meant_flag(unknown: str) -> str | None:
    flag = flag_name(unknown).lstrip("-")
    close = difflib.get_close_matches(flag, [*map(flag_name, Settings.model_fields), *OTHER_NAMES], n=1)
    return OTHER_NAMES.get(close[0], close[0]) if close else None


def allowed_values(setting: str) -> str:
    """Describes the values, as in "1..32" or "ar|sd|ssd". It is empty for free text."""
    field = Settings.model_fields[setting]
    if field.annotation is bool:
        return "true|false"
    if choices := [choice for each in (field.annotation, *field.metadata) for choice in _choices(each)]:
        return "|".join(choices)
    bounds = {end: getattr(limit, end) for limit in field.metadata for end in ("ge", "le") if hasattr(limit, end)}
    return f"{bounds['ge']}..{bounds['le']}" if len(bounds) == 2 else ""


def _choices(annotation: Any) -> list[str]:
    if isinstance(annotation, OneOf):
        return list(annotation.choices)
    if isinstance(annotation, type) and issubclass(annotation, StrEnum):
        return list(annotation)
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {file}: {error}", 'It must be TOML in UTF-8, such as: mode = "ssd"') from error


def _explain(problem: Mapping[str, Any], source: str) -> StartupError:
    setting = str(problem["loc"][0])
    name = f"{flag_name(setting)} in {source}" if source else f"--{flag_name(setting)}"
    if problem["type"] == "extra_forbidden":
        if isinstance(problem["input"], dict) and not setting.endswith(("options", "kwargs")):
            return StartupError(f"[{setting}] in {source} is not a setting.", "Write settings under no heading.")
        meant = meant_flag(setting)
        remedy = f"Did you mean {meant}?" if meant else "`triton-ssd serve --help` lists the settings."
        return StartupError(f"{name} is not a setting.", remedy)
    if setting == "api_key":  # No message may show a key.
        return StartupError(f"{name} cannot be used.", "Use 1 to 1,024 visible ASCII characters.")
    allowed, reason = allowed_values(setting), problem["msg"].removeprefix("Value error, ")
    return StartupError(f"{name} cannot be {problem['input']!r:.80}.", f"Use {allowed}." if allowed else f"{reason}.")

"""Reads the file of `--json-schema`."""

import json
from pathlib import Path

from triton_ssd.errors import StartupError

_WRAPPERS = ("response_format", "json_schema", "schema")  # OpenAI's, from the outside in


def read_schema(file: Path) -> str:
    """As JSON."""
    try:
        schema = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"Cannot read {file}: {error}", "Give --json-schema a file with one JSON object.") from error
    if not isinstance(schema, dict):
        raise StartupError(f"{file} holds no JSON object.", "Give --json-schema a file with one.")
    # JSON Schema ignores a key that it does not know, so a wrapper would allow any answer.
    if wrapper := next((name for name in _WRAPPERS if isinstance(schema.get(name), dict)), None):
        raise StartupError(f'{file} has its schema under "{wrapper}".', "Give --json-schema the bare schema.")
    return json.dumps(schema)

"""Reads the user's files: a JSON schema, tools, and prompts as text, JSON lines or JSON with the usual field names."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from triton_ssd.errors import StartupError

if TYPE_CHECKING:
    from triton_ssd_client import Message

_MAX_CHARACTERS = 2**28
# HumanEval, GSM8K, MT-Bench, OpenAI's chats, ShareGPT, Alpaca, and others. The first that a record has counts.
PROMPT_FIELDS = ("prompt", "question", "turns", "messages", "conversations", "instruction", "problem", "text", "input")
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".yaml", ".yml"}
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')
_VISIBLE = re.compile(r"[^\s\ufeff]")  # Files that were joined keep their byte order marks.
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
_FORMAT = 'A prompt file is UTF-8: text with a prompt on each line, or JSON such as {"prompt": "Why is the sky blue?"}.'
_WRAPPERS = ("response_format", "json_schema", "schema")  # OpenAI's, from the outside in


class Question(NamedTuple):
    chat: Sequence["Message"]
    task: str
    place: str  # where it is from, for an error


def from_user(text: str) -> list["Message"]:
    return [{"role": "user", "content": text}]


def read_questions(file: Path) -> list[Question]:
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    if suffix in _TABLE_SUFFIXES:
        raise StartupError(f"Cannot read {file}: prompts cannot come from a {suffix} file.", _FORMAT)
    text = _read(file)
    records = _json_records(text, file) if suffix in _JSON_SUFFIXES or _JSON_START.match(text) else _lines(text, file)
    if not (questions := [_question(record, place) for record, place in records]):
        raise StartupError(f"{file} has no prompts.", _FORMAT)
    return questions


def _read(file: Path) -> str:
    try:
        with (gzip.open if file.suffix.lower() == ".gz" else open)(file, "rt", encoding="utf-8-sig") as stream:
            text = str(stream.read(_MAX_CHARACTERS + 1))
    except (OSError, EOFError, UnicodeDecodeError, zlib.error) as error:
        raise StartupError(f"Cannot read {file}: {error}", _FORMAT) from error
    if len(text) > _MAX_CHARACTERS:
        raise StartupError(f"{file} is larger than {_MAX_CHARACTERS >> 20} MiB.", "Use a part of it.")
    return text


def _lines(text: str, file: Path) -> Iterator[tuple[Any, str]]:
    for number, line in enumerate(text.split("\n"), start=1):
        if _VISIBLE.search(line):
            yield line.lstrip("\ufeff").strip(), f"{file}, line {number}"


def _json_records(text: str, file: Path) -> Iterator[tuple[Any, str]]:
    """The file is a row of JSON values, however they are laid out. Each is a record or a list of them."""
    decoder = json.JSONDecoder()
    start, end, line = 0, 0, 1  # of the last value
    while visible := _VISIBLE.search(text, end):
        line += text.count("\n", start, visible.start())
        start = visible.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise StartupError(f"{file}, line {line} is not JSON: {error}.", _FORMAT) from error
        if (items := _items(value)) is None:
            yield value, f"{file}, line {line}"
        else:
            yield from ((item, f"{file}, line {line}, item {number}") for number, item in enumerate(items, start=1))


def _items(value: Any) -> list[Any] | None:
    """The items of a list, or of the only list in an object such as {"prompts": [...]}. A record or chat has None."""
    if isinstance(value, dict) and not any(name.lower() in PROMPT_FIELDS for name in value):
        lists = [each for each in value.values() if isinstance(each, list)]
        named = {name.lower() for name in value} & {"prompts", "questions", "data", "items", "records", "rows"}
        return lists[0] if named and len(lists) == 1 else None
    return value if isinstance(value, list) and not _is_chat(value) else None


def _question(record: Any, place: str) -> Question:
    fields = {name.lower(): value for name, value in record.items()} if isinstance(record, dict) else {"prompt": record}
    name = next((name for name in PROMPT_FIELDS if fields.get(name)), "")
    value = fields.get(name)
    if name == "instruction" and isinstance(value, str) and (more := fields.get("input") or fields.get("context")):
        value = f"{value}\n\n{more}"
    elif name == "turns" and isinstance(value, list) and not _is_chat(value):
        value = value[0]  # A later turn needs the answer to this one.
    chat: Any = _chat(value) if _is_chat(value) else [{"role": "user", "content": value}]
    if not chat or not all(isinstance(each["content"], str) for each in chat) or not chat[-1]["content"].strip():
        remedy = f"It must be text or a chat, under one of: {', '.join(PROMPT_FIELDS)}."
        raise StartupError(f"{place} has no prompt.", remedy)
    if any(_NOT_TEXT.search(message["content"]) for message in chat):
        raise StartupError(f"{place} has a NUL or half a character, as UTF-16 would.", _FORMAT)
    return Question(chat, str(fields.get("category") or fields.get("task") or "other"), place)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_role, value))


def _role(message: Any) -> str:
    is_message = isinstance(message, dict) and ("content" in message or "value" in message)
    role = str(message.get("role") or message.get("from") or "").lower() if is_message else ""
    return _ROLES.get(role, role)


def _chat(messages: Any) -> list[dict[str, Any]]:
    """The chat up to the user's last message."""
    chat = [{"role": _role(each), "content": each.get("content", each.get("value"))} for each in messages]
    while chat and chat[-1]["role"] != "user":
        chat.pop()
    return chat


def read_schema(file: Path) -> str:
    """The schema as JSON text."""
    schema = _read_json(file, "Give --json-schema a file with one JSON object.")
    if not isinstance(schema, dict):
        raise StartupError(f"{file} holds no JSON object.", "Give --json-schema a file with one.")
    # JSON Schema ignores a key that it does not know, so a wrapper would allow any answer.
    if wrapper := next((name for name in _WRAPPERS if isinstance(schema.get(name), dict)), None):
        raise StartupError(f'{file} has its schema under "{wrapper}".', "Give --json-schema the bare schema.")
    return json.dumps(schema)


def read_tools(file: Path) -> str:
    """The tools as JSON text. The file may also be a whole request. The server checks each tool."""
    remedy = "Give --tools a file with a JSON list of tools in OpenAI's format."
    value = _read_json(file, remedy)
    tools = value.get("tools") if isinstance(value, dict) else value
    if not (tools and isinstance(tools, list) and all(isinstance(each, dict) for each in tools)):
        raise StartupError(f"{file} holds no list of tools.", remedy)
    return json.dumps(tools)


def _read_json(file: Path, remedy: str) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"Cannot read {file}: {error}", remedy) from error

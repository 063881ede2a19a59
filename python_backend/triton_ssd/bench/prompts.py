"""The prompts of a benchmark: our own, or those in the user's files."""

import json
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from triton_ssd.errors import StartupError

if TYPE_CHECKING:
    from triton_ssd.text.tokenizer import Tokenizer
    from triton_ssd_client import Prompt

_BUILT_IN = (
    "Write a Python function that merges two sorted lists into one sorted list.",
    "A train covers 180 km in 2 hours and then 120 km in 3 hours. What is its average speed? Show your steps.",
    "Explain to a child why the sky is blue.",
    "Write a Python class for a stack, with push, pop and peek methods.",
    "A baker sells 48 rolls at 3 dollars for each bag of 6. How much does she earn? Show your steps.",
    "Write a short, polite email that asks to move a meeting from Tuesday to Thursday.",
    "Write a SQL query that lists the five customers who spent the most last year, and explain it.",
    "A tank holds 600 litres and loses 15 litres an hour. When is it a quarter full? Show your steps.",
    "Describe how bread is made, from flour to loaf.",
    "Write a shell script that renames every .txt file in a folder to .md.",
    "Three friends split a bill of 84 dollars and add a tip of 15%. What does each pay? Show your steps.",
    "Compare renting a home with buying one.",
    "Write a JavaScript function that counts how often each word occurs in a string.",
    "A garden is 12 m long and 7 m wide. What does a fence cost at 9 dollars a metre? Show your steps.",
    "Tell a short story about a lighthouse keeper who finds a map.",
    "Plan a weekend of walks and meals for a family that visits the mountains.",
)
_MAX_FILE_BYTES = 2**28
_FORMAT = 'A prompt file is UTF-8 with a JSON object on each line, such as {"prompt": "Why is the sky blue?"}.'


def load_prompts(files: Sequence[Path], count: int) -> list[str]:
    """The first `count`, taking one from each file in turn, so that a short run mixes their tasks."""
    if not files:
        return list(_BUILT_IN[:count])
    mixed = chain.from_iterable(zip_longest(*map(_read, files)))
    return [prompt for prompt in mixed if prompt is not None][:count]


def as_prompt(turns: Sequence[str], tokenizer: "Tokenizer") -> "Prompt":
    """What user and assistant said in turn: a chat, or plain text for a model without a template."""
    if not tokenizer.has_chat_template:
        return "\n".join(turns)
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(turns)]


def long_text(tokens: int, tokenizer: "Tokenizer") -> str:
    """A list of tasks, cut to about that many tokens."""
    lines = range(tokens // 8 + 1)  # Each has more than eight words.
    text = "".join(f"Task {line + 1}: {_BUILT_IN[line % len(_BUILT_IN)]}\n" for line in lines)
    return tokenizer.decode(tokenizer.encode(text)[:tokens])


def _read(file: Path) -> list[str]:
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise StartupError(f"{file} is larger than {_MAX_FILE_BYTES >> 20} MiB.", "Use a part of it.")
        lines = file.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"Cannot read {file}: {error}", _FORMAT) from error
    prompts = [_prompt(line, f"{file}, line {number}") for number, line in enumerate(lines, start=1) if line.strip()]
    if not prompts:
        raise StartupError(f"{file} has no prompts.", _FORMAT)
    return prompts


def _prompt(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{place} is not JSON.", _FORMAT) from error
    prompt = record.get("prompt") if isinstance(record, dict) else None
    if not isinstance(prompt, str) or not prompt.strip():
        raise StartupError(f'{place} has no text under "prompt".', _FORMAT)
    return prompt

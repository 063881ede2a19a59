"""The prompts of a benchmark: our own, or those in the user's files."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from triton_ssd.bench.input_files import Question, from_user, read_questions

if TYPE_CHECKING:
    from triton_ssd.text.chat.tokenizer import Tokenizer
    from triton_ssd_client import Message

_BUILT_IN = (
    ("code", "Write a Python function that merges two sorted lists into one sorted list."),
    (
        "math",
        "A train covers 180 km in 2 hours and then 120 km in 3 hours. What is its average speed? Show your steps.",
    ),
    ("prose", "Explain to a child why the sky is blue."),
    ("code", "Write a Python class for a stack, with push, pop and peek methods."),
    ("math", "A baker sells 48 rolls at 3 dollars for each bag of 6. How much does she earn? Show your steps."),
    ("prose", "Write a short, polite email that asks to move a meeting from Tuesday to Thursday."),
    ("code", "Write a SQL query that lists the five customers who spent the most last year, and explain it."),
    ("math", "A tank holds 600 litres and loses 15 litres an hour. When is it a quarter full? Show your steps."),
    ("prose", "Describe how bread is made, from flour to loaf."),
    ("code", "Write a shell script that renames every .txt file in a folder to .md."),
    ("math", "Three friends split a bill of 84 dollars and add a tip of 15%. What does each pay? Show your steps."),
    ("prose", "Compare renting a home with buying one."),
    ("code", "Write a JavaScript function that counts how often each word occurs in a string."),
    ("math", "A garden is 12 m long and 7 m wide. What does a fence cost at 9 dollars a metre? Show your steps."),
    ("prose", "Tell a short story about a lighthouse keeper who finds a map."),
    ("prose", "Plan a weekend of walks and meals for a family that visits the mountains."),
)


def load_questions(files: Sequence[Path], count: int) -> list[Question]:
    """The first `count`, taken from each file in turn and there from each category, so that a short run mixes them.

    Among several files, each is a task. In a single one, each category is.
    """
    if not files:
        return [Question(from_user(text), task, "a built-in prompt") for task, text in _BUILT_IN[:count]]
    by_file = []
    for file, name in zip(files, _task_names(files), strict=True):
        tasks: dict[str, list[Question]] = {}
        for question in read_questions(file):
            own = question if len(files) == 1 else question._replace(task=name)
            tasks.setdefault(question.task, []).append(own)
        by_file.append(_in_turn(tasks.values()))
    return _in_turn(by_file)[:count]


def load_prompts(files: Sequence[Path], count: int) -> list[str]:
    """The same as plain text."""
    return [_as_text(question.chat) for question in load_questions(files, count)]


def as_prompt(chat: Sequence["Message"], tokenizer: "Tokenizer") -> str | Sequence["Message"]:
    """A model without a template gets plain text."""
    return chat if tokenizer.has_chat_template else _as_text(chat)


def long_text(tokens: int, tokenizer: "Tokenizer") -> str:
    """A list of tasks, cut to about that many tokens."""
    lines = range(tokens // 8 + 1)  # Each has more than eight words.
    text = "".join(f"Task {line + 1}: {_BUILT_IN[line % len(_BUILT_IN)][1]}\n" for line in lines)
    return tokenizer.decode(tokenizer.encode(text)[:tokens])


def _task_names(files: Sequence[Path]) -> list[str]:
    """Many sets call their file test.jsonl. Namesakes keep the end of their paths that tells them apart."""
    names = [file.name.partition(".")[0] for file in files]
    shared = os.path.commonpath([file.absolute().parent for file in files])
    return [
        name if names.count(name) == 1 else os.path.relpath(file, shared)
        for file, name in zip(files, names, strict=True)
    ]


def _as_text(chat: Sequence["Message"]) -> str:
    return "\n".join(message["content"] for message in chat)


def _in_turn(groups: Iterable[list[Question]]) -> list[Question]:
    return [question for question in chain.from_iterable(zip_longest(*groups)) if question]

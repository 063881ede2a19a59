"""The manual's pages, and the little Markdown that the tests read and write."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def examples(page, language):
    found = _FENCED.findall(page.read_text(encoding="utf-8"))
    return [textwrap.dedent(text) for each, text in found if each == language]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in lines)


def code(*names):
    return ", ".join(f"`{name}`" for name in names)

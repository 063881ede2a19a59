"""The manual's pages, and the little Markdown that the tests read and write."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
USUAL_PORTS = {"8000": "http", "8001": "grpc", "8002": "metrics", "9000": "openai"}
USUAL_ADDRESS = re.compile(rf"(?:localhost|127\.0\.0\.1):({'|'.join(USUAL_PORTS)})\b")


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


def on(server, text):
    """An example, with this server's ports in place of the usual ones."""
    return USUAL_ADDRESS.sub(lambda found: f"127.0.0.1:{server.ports[USUAL_PORTS[found[1]]]}", text)

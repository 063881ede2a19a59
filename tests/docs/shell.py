"""The commands in the manual's shell examples, as bash itself splits and expands them."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.docs.markdown import PAGES, examples

# With an empty PATH no program runs, and bash hands each command to this function instead.
_RECORDER = r"""
command_not_found_handle() { printf '%s\0' "$PAGE" "$@" $'\1' >>"$RECORD"; }
scripts/triton-ssd() { triton-ssd "$@"; }
source() { :; }
"""


class Example(NamedTuple):
    page: str
    program: str
    arguments: list[str]

    def __str__(self):
        return f"{self.page}: {' '.join([self.program, *self.arguments]):.70}"


def shell_examples():
    """One shell reads all pages, because a page may use a variable of an earlier one."""
    blocks = (f"PAGE={page.name}\n{block}" for page in PAGES for block in examples(page, "sh"))
    with tempfile.TemporaryDirectory() as scratch:
        record = Path(scratch, "record")
        subprocess.run(
            [shutil.which("bash"), "-c", "\n".join([_RECORDER, *blocks, "wait"])],
            env={"PATH": scratch, "HOME": scratch, "RECORD": str(record)},
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=60,
        )
        commands = (command.split("\0") for command in record.read_text().split("\0\1\0")[:-1])
        return sorted(Example(page, program, arguments) for page, program, *arguments in commands)

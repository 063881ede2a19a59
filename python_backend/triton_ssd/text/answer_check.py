"""Checks a finished answer against a schema of which its grammar has left something out."""

import asyncio

from triton_ssd.errors import GenerationError
from triton_ssd.text import sandbox
from triton_ssd.text.formats.layout import Layout
from triton_ssd.text.formats.parser import AnswerParser, Kind


async def check_answer(schema: str, text: str, layout: Layout) -> None:
    """Raises GenerationError."""
    try:
        broken = await asyncio.wrap_future(sandbox.submit(_broken_constraint, schema, text, layout))
    except sandbox.OverLimitError as error:
        raise GenerationError(f"the answer cannot be checked against its schema within {sandbox.LIMITS}") from error
    if broken:
        raise GenerationError(f"the answer breaks its schema's {broken}, which cannot be enforced while it is written")


def _broken_constraint(schema: str, text: str, layout: Layout) -> str:
    """An answer that calls a tool, or that a stop has ended in its thought, has no JSON to check."""
    from triton_ssd.text.json_grammar.validation import broken_constraint

    content = "".join(part.text for part in AnswerParser(layout).read(text, last=True) if part.kind is Kind.CONTENT)
    if not content:
        return ""
    try:
        return broken_constraint(schema, content)
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # Nothing has checked the form of a constraint that was left out.
        reason = f"it has a malformed constraint ({type(error).__name__})"
        raise GenerationError(f"the answer cannot be checked against its schema: {reason}") from error

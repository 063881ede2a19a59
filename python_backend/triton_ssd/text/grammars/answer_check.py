"""Checks a finished answer against a schema of which its grammar has left something out."""

import asyncio

from triton_ssd.errors import GenerationError
from triton_ssd.text.grammars import sandbox


async def check_answer(schema: str, content: str) -> None:
    try:
        broken = await asyncio.wrap_future(sandbox.submit(_broken_constraint, schema, content))
    except sandbox.OverLimitError as error:
        raise GenerationError(f"the answer cannot be checked against its schema within {sandbox.LIMITS}") from error
    if broken:
        raise GenerationError(f"the answer breaks its schema's {broken}, which cannot be enforced while it is written")


def _broken_constraint(schema: str, content: str) -> str:
    from triton_ssd.text.grammars.validation import broken_constraint

    try:
        return broken_constraint(schema, content)
    except (RecursionError, MemoryError):
        raise
    except Exception as error:  # Nothing has checked the form of a constraint that was left out.
        reason = f"it has a malformed constraint ({type(error).__name__})"
        raise GenerationError(f"the answer cannot be checked against its schema: {reason}") from error

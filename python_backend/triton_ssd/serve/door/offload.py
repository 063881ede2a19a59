"""Keeps work that grows with a body or an answer off the event loop, which all clients share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

LARGE_BYTES = 2**15

# There is only one thread, because the loop waits its turn for the GIL behind each thread that is busy.
_worker = ThreadPoolExecutor(1, "conversions")


async def convert(size: int, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call a function whose input has about `size` bytes. A small input never waits behind the large ones."""
    if size <= LARGE_BYTES:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_worker, function, *arguments)

import asyncio
import sys
import threading

import pytest

from triton_ssd.pipeline import rpc
from triton_ssd.pipeline.rpc import ThreadCallee


def test_a_call_is_under_way_before_its_caller_goes_on(monkeypatch):
    monkeypatch.setattr(rpc, "_HAND_OVER_SECONDS", 60)
    interval, started = sys.getswitchinterval(), []
    append = ThreadCallee("target", started.append)

    async def call():
        reply, seen = append("call"), started.copy()
        await reply
        return seen

    sys.setswitchinterval(60)  # No thread loses the GIL unless it waits.
    try:
        assert asyncio.run(call()) == ["call"]
    finally:
        sys.setswitchinterval(interval)
        append.close()


def test_a_callee_outlives_an_error_a_cancelled_wait_and_a_closed_loop(caplog):
    gate = threading.Semaphore(0)
    divide = ThreadCallee("draft", lambda number: gate.acquire(timeout=60) and 6 // number)

    async def leave():
        divide(1)

    async def call():
        divide(1).cancel()
        gate.release(4)
        with pytest.raises(ZeroDivisionError):
            await asyncio.wait_for(divide(0), 60)
        return await asyncio.wait_for(divide(2), 60)

    asyncio.run(leave())
    assert (asyncio.run(call()), caplog.records) == (3, [])
    divide.close()

"""A few shared bytes that reach the draft during a call, which Triton cannot cancel.

It is only advice: a missed or torn write costs time, never correctness.
"""

STOP_FLAG_BYTES = 8


class StopFlag:
    def __init__(self, memory: memoryview | None = None) -> None:
        """Without `memory` that another process maps too, the flag works within this one."""
        self._memory = memory or memoryview(bytearray(STOP_FLAG_BYTES))

    def set(self, call: int) -> None:
        self._memory[:] = call.to_bytes(STOP_FLAG_BYTES)

    def is_set(self, call: int) -> bool:
        return int.from_bytes(self._memory) == call

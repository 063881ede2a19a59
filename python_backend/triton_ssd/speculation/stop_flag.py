"""A flag in shared memory that tells the draft to end its call, since Triton cannot cancel a running one.

It holds the number of the call to end. A missed or torn write costs only time.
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

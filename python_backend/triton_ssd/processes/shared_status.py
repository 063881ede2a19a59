"""A few bytes that `serve` shares with the models: how they are doing, and what it asks of them.

Triton's own endpoints say that all is well whatever happens to a stub, and a probe sent through Triton would queue
behind real work and count in its statistics. Each field has one writer.
"""

import ctypes
import mmap
import os
from pathlib import Path
from typing import Self

STATUS_VARIABLE = "TRITON_SSD_SHARED_STATUS"  # names the file to the models
# Without any of these, no request can be served. When several fall silent, the watchdog blames the first.
ESSENTIAL = ("target", "orchestrator", "preprocessing", "postprocessing")
MODELS = (*ESSENTIAL, "draft")
_TEXT_BYTES = 1000


class _Text(ctypes.Structure):
    _fields_ = (("_data", ctypes.c_char * _TEXT_BYTES),)

    def get(self) -> str:
        return bytes(self._data).decode(errors="replace")

    def set(self, text: str) -> None:
        self._data = text.encode(errors="replace")[:_TEXT_BYTES]


class SharedStatus(ctypes.Structure):
    _fields_ = (
        # The heartbeats. Each model counts its own up for as long as it is not stuck.
        *((model, ctypes.c_uint64) for model in MODELS),
        # From the target: why a process of its engine has failed, in the lines of an error's message, or empty.
        ("target_failure", _Text),
        # From the orchestrator:
        ("requests", ctypes.c_uint64),  # that have yet to get their last response
        ("draft_down", _Text),  # why, or empty
        ("target_down", _Text),
        # From `serve`:
        ("draining", ctypes.c_bool),  # refuse new requests
        ("abort", _Text),  # end every request with this error
        ("draft_gone", _Text),  # why its process is dead or hung, or empty
    )

    @classmethod
    def create(cls, file: Path) -> Self:
        file.write_bytes(bytes(cls()))
        return cls._map(file)

    @classmethod
    def inherit(cls) -> Self:
        """A model's view of the status. Under a stock tritonserver, it shares this with nobody."""
        return cls._map(Path(os.environ[STATUS_VARIABLE])) if STATUS_VARIABLE in os.environ else cls()

    def beats(self, model: str) -> int:
        return int(getattr(self, model, 0))  # Under a stock tritonserver, a model may have any name.

    def beat(self, model: str) -> None:
        setattr(self, model, self.beats(model) + 1)

    @classmethod
    def _map(cls, file: Path) -> Self:
        with file.open("r+b") as opened:
            return cls.from_buffer(mmap.mmap(opened.fileno(), 0))

"""What describes a tensor of the public model, and which values it can hold. The server goes by this too.

Names, types and [1, 1] shapes are those of TensorRT-LLM's stock ensemble, where it has them.
"""

from numbers import Integral, Real
from typing import Any, NamedTuple

from triton_ssd_client.errors import InvalidRequestError

MODEL = "ensemble"
# By datatype, the field of a gRPC tensor that holds its values.
CONTENTS = {
    "BYTES": "bytes_contents",
    "BOOL": "bool_contents",
    "INT32": "int_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
}
_INTEGER_RANGES = {"INT32": (-(2**31), 2**31 - 1), "UINT64": (0, 2**64 - 1)}


class Tensor(NamedTuple):
    datatype: str  # as the inference protocol spells it
    length: int = 1  # of the last axis; -1 for any
    beam_axis: bool = False  # The stock ensemble has one in some outputs. Here it always holds one beam.
    json: str = ""  # "object" or "list", if its text is JSON
    meaning: str = ""  # of an output. An input's is with its checks, in the server.

    @property
    def dims(self) -> list[int]:
        """The shape after the batch axis."""
        return [1, self.length] if self.beam_axis else [self.length]

    @property
    def is_list(self) -> bool:
        return self.length == -1


def checked(name: str, datatype: str, value: Any) -> Any:
    """Refuse what the tensor cannot hold, which one protocol or the other would round, wrap or garble."""
    if type(value) is int and datatype == "INT32" and 0 <= value < 2**31:  # A prompt may have many token ids.
        return value
    number = isinstance(value, Real) and not isinstance(value, bool)
    if datatype in _INTEGER_RANGES:
        low, high = _INTEGER_RANGES[datatype]
        if number and isinstance(value, Integral) and low <= int(value) <= high:
            return int(value)
        expected = f"an integer that fits {datatype}"
    elif datatype == "FP32":
        if number and abs(value) < 1e38:
            return float(value)
        expected = "a finite number"
    elif datatype == "BOOL":
        if isinstance(value, bool):
            return value
        expected = "true or false"
    else:
        if isinstance(value, str):
            return _checked_text(name, value)
        expected = "text"
    raise InvalidRequestError(f"{name}: expected {expected}, not {value!r:.60}")


def _checked_text(name: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{name}: not valid Unicode at character {error.start}") from error
    return text

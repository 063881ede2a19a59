"""What describes a tensor of the public model.

Names, types and [1, 1] shapes are those of TensorRT-LLM's stock ensemble, where it has them.
"""

from typing import NamedTuple

MODEL = "ensemble"


class Tensor(NamedTuple):
    datatype: str  # as the inference protocol spells it
    length: int = 1  # of the last axis; -1 for any
    beam_axis: bool = False  # The stock ensemble has one in some outputs. Here it always holds one beam.
    json: str = ""  # "object" or "list", if its text is JSON
    meaning: str = ""  # of an output. An input's is with its checks, in the server.

    @property
    def dims(self) -> list[int]:
        """The shape after the batch axis."""
        return [1] * self.beam_axis + [self.length]

    @property
    def is_list(self) -> bool:
        return self.length == -1

"""Shapes a chunk into the public model's outputs."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import triton_to_np_dtype

from triton_ssd.pipeline.request import Chunk
from triton_ssd_client.tensors import OUTPUTS


def public_outputs(chunk: Chunk) -> dict[str, NDArray[Any]]:
    values = {
        "text_output": [chunk.text.encode()],
        "output_ids": chunk.tokens,
        "num_output_tokens": [len(chunk.tokens)],
        "num_input_tokens": [chunk.prompt_length],
        "finish_reason": [(chunk.finish_reason or "").encode()],
        "stats": [msgspec.json.encode(chunk.stats) if chunk.stats else b""],
        "output_log_probs": [[entry.picked for entry in chunk.logprobs]],
        "logprobs": [b""],
    }
    return {name: np.array([values[name]], triton_to_np_dtype(tensor.datatype)) for name, tensor in OUTPUTS.items()}

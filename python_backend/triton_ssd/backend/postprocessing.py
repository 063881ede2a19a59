"""The `postprocessing` model: the orchestrator's chunks to public outputs."""

from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils
from tritonclient.utils import triton_to_np_dtype

from triton_ssd.backend.base import TritonModel, error_response, send
from triton_ssd.backend.wire import read_json
from triton_ssd.deploy.tensors import CHUNK
from triton_ssd.pipeline.request import Chunk
from triton_ssd_client.tensors import OUTPUTS


class PostprocessingModel(TritonModel):
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            try:
                response = pb_utils.InferenceResponse(_outputs(read_json(request, CHUNK, Chunk)))
            except Exception as error:
                response = error_response(error)
            send(request.get_response_sender(), response, last=True)  # Each chunk is a request of its own.


def _outputs(chunk: Chunk) -> list[Any]:
    values = {
        "text_output": [chunk.text.encode()],
        "output_ids": chunk.tokens,
        "num_output_tokens": [len(chunk.tokens)],
        "num_input_tokens": [chunk.prompt_length],
        "finish_reason": [(chunk.finish_reason or "").encode()],
        "stats": [msgspec.json.encode(chunk.stats) if chunk.stats else b""],
    }
    return [
        pb_utils.Tensor(name, np.array([values[name]], triton_to_np_dtype(tensor.datatype)))
        for name, tensor in OUTPUTS.items()
    ]

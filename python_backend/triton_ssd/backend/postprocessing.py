"""The `postprocessing` model: the orchestrator's chunks to public outputs."""

from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.backend.base import TritonModel, error_response, send
from triton_ssd.backend.outputs import public_outputs
from triton_ssd.backend.wire import read_json
from triton_ssd.deploy.tensors import CHUNK
from triton_ssd.pipeline.request import Chunk


class PostprocessingModel(TritonModel):
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            try:
                outputs = public_outputs(read_json(request, CHUNK, Chunk))
                response = pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in outputs.items()])
            except Exception as error:
                response = error_response(error)
            send(request.get_response_sender(), response, last=True)  # Each chunk is a request of its own.

"""The `postprocessing` model: makes public outputs of chunks, swallows keep-alives, and relays cancels."""

from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.api.outputs import public_outputs
from triton_ssd.api.stock import in_stock_shapes
from triton_ssd.backend.base import TritonModel
from triton_ssd.backend.messages import error_response, send
from triton_ssd.backend.relay import ChunkMessage, read_sealed, relay_cancel


class PostprocessingModel(TritonModel):
    def execute(self, requests: list[Any]) -> None:
        with self.heartbeat.working():
            for request in requests:
                try:
                    response = _answer(request, read_sealed(request, self.folder.secret))
                except Exception as error:
                    response = error_response(error)
                send(request.get_response_sender(), response, last=True)  # Each chunk is a request of its own.


def _answer(request: Any, message: ChunkMessage) -> Any:
    if message.relays and not message.chunk.finish_reason and request.is_cancelled():
        relay_cancel(message.ticket)
    if message.chunk.empty:
        return None
    try:
        outputs = public_outputs(message.chunk, message.logprob)
        shaped = in_stock_shapes(outputs) if message.stock else outputs
        return pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in shaped.items()])
    except Exception:
        relay_cancel(message.ticket)  # The ensemble holds an error back until the orchestrator has ended.
        raise

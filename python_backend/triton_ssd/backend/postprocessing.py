"""The `postprocessing` model: makes public outputs of chunks, swallows keep-alives, and relays cancels."""

from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.backend.base import TritonModel
from triton_ssd.backend.outputs import public_outputs
from triton_ssd.backend.relay import Parcel, read_parcel, relay_cancel
from triton_ssd.backend.responses import error_response, send
from triton_ssd.backend.stock import in_stock_shapes


class PostprocessingModel(TritonModel):
    def execute(self, requests: list[Any]) -> None:
        with self.heartbeat.working():
            for request in requests:
                try:
                    response = _answer(request, read_parcel(request, self.folder.secret))
                except Exception as error:
                    response = error_response(error)
                send(request.get_response_sender(), response, last=True)  # Each chunk is a request of its own.


def _answer(request: Any, parcel: Parcel) -> Any:
    if parcel.relays and not parcel.chunk.finish_reason and request.is_cancelled():
        relay_cancel(parcel.ticket)
    if parcel.chunk.empty:
        return None
    try:
        outputs = public_outputs(parcel.chunk, parcel.logprob)
        shaped = in_stock_shapes(outputs) if parcel.stock else outputs
        return pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in shaped.items()])
    except Exception:
        relay_cancel(parcel.ticket)  # The ensemble holds an error back until the orchestrator has ended.
        raise

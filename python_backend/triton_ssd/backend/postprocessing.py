"""The `postprocessing` model: makes public outputs of chunks, swallows keep-alives, and relays cancels."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from triton_ssd.api.outputs import public_outputs
from triton_ssd.api.stock import in_stock_shapes
from triton_ssd.backend.base import TritonModel
from triton_ssd.backend.messages import error_response, send
from triton_ssd.backend.relay import ChunkMessage, read_sealed, relay_cancel
from triton_ssd.config.settings import Settings

MakeTensor = Callable[[str, NDArray[Any]], Any]


class _LatestTensors:
    """Most outputs are the same as in the response before, and a tensor takes far longer to make than to send again.

    It is for one thread, since a tensor's first sending writes it to shared memory without a lock.
    """

    def __init__(self) -> None:
        self._latest: dict[str, tuple[list[Any], Any]] = {}  # by name: the values, and their tensor

    def __call__(self, name: str, array: NDArray[Any]) -> Any:
        values = array.tolist()
        if name not in self._latest or self._latest[name][0] != values:
            self._latest[name] = values, pb_utils.Tensor(name, array)
        return self._latest[name][1]


class PostprocessingModel(TritonModel):
    """Large chunks are converted on another thread, so that they hold up only each other and their own requests."""

    def load(self, settings: Settings) -> None:
        self._large_lane = ThreadPoolExecutor(1, "large chunks")
        self._in_lane: dict[str, Future[None]] = {}  # by ticket: the latest chunk, which the next must not overtake
        self._latest_tensors = _LatestTensors()

    def execute(self, requests: list[Any]) -> None:
        with self.heartbeat.working():
            for request in requests:
                try:
                    self._take(request)
                except Exception as error:
                    send(request.get_response_sender(), error_response(error), last=True)

    def unload(self) -> None:
        self._large_lane.shutdown()
        del self._latest_tensors  # They must go before the stub's shared memory does.

    def _take(self, request: Any) -> None:
        message = read_sealed(request, self.folder.secret)
        if message.relays and not message.chunk.finish_reason and request.is_cancelled():
            relay_cancel(message.ticket)
        sender = request.get_response_sender()
        self._in_lane = {ticket: work for ticket, work in self._in_lane.items() if not work.done()}
        if message.chunk.is_large or message.ticket in self._in_lane:
            self._in_lane[message.ticket] = self._large_lane.submit(self._answer, sender, message, pb_utils.Tensor)
        else:
            self._answer(sender, message, self._latest_tensors)

    def _answer(self, sender: Any, message: ChunkMessage, make_tensor: MakeTensor) -> None:
        """Each chunk is a request of its own, whose last response has the final flag."""
        latest = None
        try:
            with self.heartbeat.working():  # on either thread
                for response in _responses(message, make_tensor):
                    if latest is not None:
                        send(sender, latest, last=False)
                    latest = response
        except Exception as error:
            latest = error_response(error)
        send(sender, latest, last=True)


def _responses(message: ChunkMessage, make_tensor: MakeTensor) -> Iterator[Any]:
    if message.chunk.empty:
        return
    try:
        for outputs in public_outputs(message.chunk, message.logprob, message.splits_scores):
            shaped = in_stock_shapes(outputs) if message.stock else outputs
            yield pb_utils.InferenceResponse([make_tensor(*each) for each in shaped.items()])
    except Exception:
        relay_cancel(message.ticket)  # The ensemble holds an error back until the orchestrator has ended.
        raise

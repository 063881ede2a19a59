"""The `postprocessing` model: makes public outputs of chunks, drops keep-alives, and passes on Triton's cancels."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from triton_ssd.api.cancellation import cancel_message
from triton_ssd.api.envelopes import ChunkEnvelope, decode_chunk
from triton_ssd.api.outputs import public_outputs
from triton_ssd.api.stock import in_stock_shapes
from triton_ssd.api.tensors import CHUNK, REQUEST
from triton_ssd.backend.messages import DecoupledModel, error_response, read_text, send, text_tensor
from triton_ssd.config.settings import Settings

MakeTensor = Callable[[str, NDArray[Any]], Any]


class _TensorCache:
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


class PostprocessingModel(DecoupledModel):
    """Large chunks are converted on another thread, so that they hold up only each other and their own requests."""

    def load(self, settings: Settings) -> None:
        self._worker = ThreadPoolExecutor(1, "large chunks")
        self._on_worker: dict[str, Future[None]] = {}  # by ticket: the latest chunk, which no later one may overtake
        self._tensor_cache = _TensorCache()

    def unload(self) -> None:
        self._worker.shutdown()
        del self._tensor_cache  # Its tensors must go before the stub's shared memory does.

    def start(self, request: Any, sender: Any) -> None:
        envelope = decode_chunk(read_text(request, CHUNK), self.folder.secret)
        if envelope.polls_cancel and not envelope.chunk.finish_reason and request.is_cancelled():
            _cancel(envelope.ticket)
        self._on_worker = {ticket: work for ticket, work in self._on_worker.items() if not work.done()}
        if envelope.chunk.is_large or envelope.ticket in self._on_worker:
            self._on_worker[envelope.ticket] = self._worker.submit(self._answer, sender, envelope, pb_utils.Tensor)
        else:
            self._answer(sender, envelope, self._tensor_cache)

    def _answer(self, sender: Any, envelope: ChunkEnvelope, make_tensor: MakeTensor) -> None:
        """Each chunk is a request of its own, whose last response has the final flag."""
        latest = None
        try:
            with self.heartbeat.working():  # on either thread
                for response in _responses(envelope, make_tensor):
                    if latest is not None:
                        send(sender, latest, last=False)
                    latest = response
        except Exception as error:
            latest = error_response(error)
        send(sender, latest, last=True)


def _responses(envelope: ChunkEnvelope, make_tensor: MakeTensor) -> Iterator[Any]:
    if envelope.chunk.empty:
        return
    try:
        for outputs in public_outputs(envelope.chunk, envelope.logprob, envelope.splits_scores):
            shaped = in_stock_shapes(outputs) if envelope.stock else outputs
            yield pb_utils.InferenceResponse([make_tensor(*each) for each in shaped.items()])
    except Exception:
        _cancel(envelope.ticket)  # The ensemble holds an error back until the orchestrator has ended.
        raise


def _cancel(ticket: str) -> None:
    inputs = [text_tensor(REQUEST, cancel_message(ticket))]
    call = pb_utils.InferenceRequest(model_name="orchestrator", inputs=inputs, requested_output_names=[CHUNK])
    list(call.exec(decoupled=True))

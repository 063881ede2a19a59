"""The messages along the ensemble, and how a cancel gets back up it.

An ensemble never cancels a step that is running: it only flags the steps that it starts afterwards. So each chunk
carries its request's ticket, and when postprocessing finds its step flagged, it calls the orchestrator with that
ticket. A ticket is random and never leaves the server, so no client can cancel another's request.

The front door of `serve` needs no relay: it names each request's ticket, and calls the orchestrator itself.
"""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils

from triton_ssd.api.tensors import CHUNK, INNER_MODEL, REQUEST
from triton_ssd.backend.messages import read_text, text_tensor
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import Chunk, Request
from triton_ssd.text.chat.formats.layout import Layout

MAX_REQUEST_BYTES = 2**25  # above anything that preprocessing writes
_SEAL_CHARS = 32


@dataclass(frozen=True, slots=True)
class RequestMessage:
    """What the orchestrator is called with. A client may instead send a bare request, and gets bare chunks."""

    request: Request | None = None
    cancel: str = ""  # a ticket
    relayed: bool = True  # The chunks go to postprocessing.
    stock: bool = False  # The client expects the stock ensemble's shapes.
    seal: str = ""  # on the request's grammar and layout


@dataclass(frozen=True, slots=True)
class ChunkMessage:
    ticket: str
    chunk: Chunk  # An empty one is a keep-alive: it gives postprocessing a step whose flag it can read.
    logprob: float  # of the whole answer so far, which postprocessing could not add up: it keeps no state
    stock: bool
    relays: bool  # whether postprocessing is to look out for a cancel
    splits_scores: bool  # whether a prompt's logprobs may become several responses


def request_tensor(request: Request, stock: bool, secret: bytes) -> Any:
    return text_tensor(
        REQUEST, msgspec.json.encode(RequestMessage(request, stock=stock, seal=_request_seal(request, secret)))
    )


def read_request(triton_request: Any, secret: bytes) -> RequestMessage:
    received = _decode_request(read_text(triton_request, REQUEST))
    expected = _request_seal(received.request, secret) if received.request else ""
    if not secrets.compare_digest(received.seal.encode(), expected.encode()):
        field = "layout" if received.request and not received.request.sampling.processors.grammar else "grammar"
        raise RequestError(f"{field}: only preprocessing may write one; send the request to `ensemble`")
    return received


def _decode_request(data: bytes) -> RequestMessage:
    if len(data) > MAX_REQUEST_BYTES:
        raise RequestError(f"{REQUEST}: {len(data)} bytes is over the limit of {MAX_REQUEST_BYTES}")
    try:
        received = msgspec.json.decode(data, type=RequestMessage)
        return (
            received
            if received.request or received.cancel
            else RequestMessage(msgspec.json.decode(data, type=Request), relayed=False)
        )
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"{REQUEST}: {error!s:.300}") from error


def chunk_tensor(chunk: Chunk) -> Any:
    return text_tensor(CHUNK, msgspec.json.encode(chunk))


def sealed_tensor(message: ChunkMessage, secret: bytes) -> Any:
    """Sealed with the secret rather than carrying it, because a client can have the orchestrator send it messages."""
    data = msgspec.json.encode(message)
    return text_tensor(CHUNK, _seal(data, secret) + data)


def read_sealed(triton_request: Any, secret: bytes) -> ChunkMessage:
    sealed = read_text(triton_request, CHUNK)
    seal, data = sealed[:_SEAL_CHARS], sealed[_SEAL_CHARS:]
    if not secrets.compare_digest(seal, _seal(data, secret)):
        raise RequestError(INNER_MODEL)
    return msgspec.json.decode(data, type=ChunkMessage)


def relay_cancel(ticket: str) -> None:
    inputs = [text_tensor(REQUEST, msgspec.json.encode(RequestMessage(cancel=ticket)))]
    call = pb_utils.InferenceRequest(model_name="orchestrator", inputs=inputs, requested_output_names=[CHUNK])
    list(call.exec(decoupled=True))


def _request_seal(request: Request, secret: bytes) -> str:
    """An engine could take minutes over a grammar that has not been tried, and the parser for ever over a layout."""
    grammar = request.sampling.processors.grammar
    if not grammar and request.layout == Layout():
        return ""
    return _seal(msgspec.json.encode((grammar, request.layout)), secret).decode()


def _seal(data: bytes, secret: bytes) -> bytes:
    return hashlib.blake2b(data, key=secret, digest_size=_SEAL_CHARS // 2).hexdigest().encode()

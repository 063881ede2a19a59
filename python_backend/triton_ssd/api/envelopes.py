"""The JSON that goes along the ensemble: a request to the orchestrator, and its chunks on to postprocessing.

Any client can call these models, so what only the model before them may write is signed with the server's secret.
"""

import hashlib
import secrets
from dataclasses import dataclass

import msgspec

from triton_ssd.api.tensors import INNER_MODEL, REQUEST
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import Chunk, Request
from triton_ssd.text.chat.formats.layout import Layout

_MAX_REQUEST_BYTES = 2**25  # above anything that preprocessing writes
_SIGNATURE_CHARS = 32


@dataclass(frozen=True, slots=True)
class RequestEnvelope:
    """A request, or else the ticket of one to cancel."""

    request: Request | None = None
    cancel: str = ""
    bare: bool = False  # A client has sent the request without an envelope, and gets its chunks without one.
    stock: bool = False  # The client expects the stock ensemble's shapes.
    signature: str = ""  # of the request's grammar and layout


@dataclass(frozen=True, slots=True)
class ChunkEnvelope:
    """Postprocessing keeps no state, so each chunk comes with all that it must know of the request."""

    ticket: str
    chunk: Chunk
    logprob: float  # of the whole answer so far
    stock: bool
    polls_cancel: bool  # whether to ask Triton if the client has left, which costs 0.1 ms
    splits_scores: bool  # whether a prompt's logprobs may become several responses


def encode_request(request: Request, stock: bool, secret: bytes) -> bytes:
    return msgspec.json.encode(RequestEnvelope(request, stock=stock, signature=_request_signature(request, secret)))


def decode_request(data: bytes, secret: bytes) -> RequestEnvelope:
    if len(data) > _MAX_REQUEST_BYTES:
        raise RequestError(f"{REQUEST}: {len(data)} bytes is over the limit of {_MAX_REQUEST_BYTES}")
    try:
        envelope = msgspec.json.decode(data, type=RequestEnvelope)
        if not (envelope.request or envelope.cancel):
            envelope = RequestEnvelope(msgspec.json.decode(data, type=Request), bare=True)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"{REQUEST}: {error!s:.300}") from error
    if not (request := envelope.request):
        return envelope
    if not secrets.compare_digest(envelope.signature.encode(), _request_signature(request, secret).encode()):
        field = "grammar" if request.sampling.processors.grammar else "layout"
        raise RequestError(f"{field}: only preprocessing may write one; send the request to `ensemble`")
    return envelope


def encode_chunk(envelope: ChunkEnvelope, secret: bytes) -> bytes:
    """It cannot simply carry the secret, because a client can have the orchestrator send it such envelopes."""
    data = msgspec.json.encode(envelope)
    return _sign(data, secret).encode() + data


def decode_chunk(signed: bytes, secret: bytes) -> ChunkEnvelope:
    signature, data = signed[:_SIGNATURE_CHARS], signed[_SIGNATURE_CHARS:]
    if not secrets.compare_digest(signature, _sign(data, secret).encode()):
        raise RequestError(INNER_MODEL)
    return msgspec.json.decode(data, type=ChunkEnvelope)


def _request_signature(request: Request, secret: bytes) -> str:
    """Unless preprocessing has checked them, a grammar could hold an engine for minutes, and a layout the parser."""
    grammar = request.sampling.processors.grammar
    if not grammar and request.layout == Layout():
        return ""
    return _sign(msgspec.json.encode((grammar, request.layout)), secret)


def _sign(data: bytes, secret: bytes) -> str:
    return hashlib.blake2b(data, key=secret, digest_size=_SIGNATURE_CHARS // 2).hexdigest()

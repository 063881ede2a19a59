"""The gRPC port. Every method is served as a stream of bytes, so that nothing is read before the key is checked."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from triton_ssd.api.tensors import GENERATING
from triton_ssd.serve.door.keys import Keys
from triton_ssd.serve.door.limits import (
    MAX_BODY_BYTES,
    MAX_CONTROL_BYTES,
    MAX_HEADER_BYTES,
    Limits,
    Refusal,
    invalid,
    status_of,
    unavailable,
)
from triton_ssd.serve.door.link import SERVICE, STREAM_INFER, FindLink, Metadata
from triton_ssd.serve.door.messages import Messages, Read
from triton_ssd.serve.door.outbox import Backlog, Outbox
from triton_ssd.serve.door.tensors import check_message, declared_inputs
from triton_ssd.serve.door.triton_http import CLOSED_API
from triton_ssd.serve.triton.flags import Forwarding
from triton_ssd_client.keys import GRPC_KEY_HEADER

_HEALTH = {
    "/grpc.health.v1.Health/Check",
    *(f"{SERVICE}/{name}" for name in ("ServerLive", "ServerReady", "ModelReady")),
}
_METHODS = _HEALTH | {
    f"{SERVICE}/{method.name}" for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
}
_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.REQUEST_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.INTERNAL_SERVER_ERROR: grpc.StatusCode.INTERNAL,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
_MAX_DETAILS = 1000  # characters. They travel as a header, and clients refuse long ones.


def server_options(limits: Limits) -> dict[str, int]:
    milliseconds = int(1000 * limits.send_seconds)
    return {
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": MAX_BODY_BYTES,  # also once it is decompressed
        "grpc.max_metadata_size": MAX_HEADER_BYTES,
        "grpc.absolute_max_metadata_size": MAX_HEADER_BYTES,
        "grpc.max_allowed_incoming_connections": limits.connections,
        "grpc.server.max_pending_requests": limits.connections,  # Beyond these, it cancels calls of a burst.
        "grpc.server.max_pending_requests_hard_limit": 2 * limits.connections,
        "grpc.server_handshake_timeout_ms": milliseconds,
        "grpc.max_connection_idle_ms": milliseconds,  # without any call. Clients connect again by themselves.
        "grpc.http2.bdp_probe": 0,  # It would let a call send megabytes before anyone has asked for them.
        "grpc.http2.lookahead_bytes": 2**16,
    }


class GrpcPort(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, link: FindLink, forwarding: Forwarding, keys: Keys, limits: Limits, backlog: Backlog) -> None:
        self._link, self._forwarding, self._keys, self._limits, self._backlog = link, forwarding, keys, limits, backlog
        self._messages, self._calls = Messages(limits), 0

    def service(self, details: Any) -> Any:
        if details.method not in _METHODS:
            return None
        return grpc.stream_stream_rpc_method_handler(partial(self._handle, details.method))

    async def _handle(self, method: str, _: object, context: Any) -> None:
        headers = {name: value for name, value in context.invocation_metadata() if isinstance(value, str)}
        tenant = self._keys.tenant(headers)
        keyed = tenant is not None
        self._calls += keyed  # Those without the key have a small limit of their own, so they keep nobody out.
        try:
            self._admit(method, keyed)
            read, metadata = self._messages.reader(context, keyed), self._forwarding.of(headers.items())
            if method == STREAM_INFER:
                outbox: Outbox[bytes | None] = Outbox(self._backlog)
                infer = partial(self._infer, metadata, tenant or "")
                stream = _Stream(infer, outbox, with_codes=headers.get("triton_grpc_error") == "true")
                await outbox.relay(stream.serve(read), partial(_write, context))
            else:
                await context.write(await self._unary(method, await read(self._limits.send_seconds), metadata))
        except Refusal as refusal:
            _end(context, _CODES[refusal.status], str(refusal))
        except grpc.aio.AioRpcError as error:
            _end(context, error.code(), error.details() or "")
        except grpc.aio.InternalError:  # The client has left during a write.
            pass
        finally:
            self._calls -= keyed

    def _admit(self, method: str, keyed: bool) -> None:
        if not (keyed or method in _HEALTH):
            raise Refusal(HTTPStatus.UNAUTHORIZED, f"This protocol is restricted, expecting header '{GRPC_KEY_HEADER}'")
        if "SharedMemory" in method and not self._forwarding.shared_memory:
            raise Refusal(HTTPStatus.FORBIDDEN, CLOSED_API)
        if self._calls > self._limits.connections:
            raise unavailable(f"the server has reached its limit of {self._limits.connections} calls at once")

    async def _unary(self, method: str, data: bytes | None, metadata: Metadata) -> bytes:
        if data is None:
            raise invalid("the call has no request")
        if method == f"{SERVICE}/ModelInfer":
            data = self._checked(_parsed(data)).SerializeToString()
        elif method != f"{SERVICE}/RepositoryModelLoad" and len(data) > MAX_CONTROL_BYTES:
            message = f"the message is over the limit of {MAX_CONTROL_BYTES} bytes for this method"
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        return await self._link("").unary(method, data, metadata)

    async def _infer(self, metadata: Metadata, tenant: str, request: Any, take: Callable[[bytes], None]) -> None:
        await self._link(request.model_name).infer(self._checked(request), take, metadata, tenant=tenant)

    def _checked(self, request: Any) -> Any:
        if inputs := declared_inputs(request.model_name, self._forwarding.other_models):
            check_message(request, inputs)
        return request


class _Stream:
    """One ModelStreamInfer. An error is a response, unless the client has asked for codes: then it ends the stream."""

    def __init__(self, infer: Callable[..., Awaitable[None]], outbox: Outbox[bytes | None], with_codes: bool) -> None:
        self._infer, self._outbox, self._with_codes = infer, outbox, with_codes
        self._error = ""

    async def serve(self, read: Read) -> None:
        self._outbox.put(None, 0)
        try:
            async with asyncio.TaskGroup() as requests:
                while (data := await read(None)) is not None:
                    request = _parsed(data)
                    task = requests.create_task(self._answer(request))
                    in_order = request.model_name not in GENERATING  # as Triton answers a model that does not stream
                    del data, request  # which a stream that rests would keep
                    if in_order:
                        await task
        except* Refusal as refusals:
            raise refusals.exceptions[0] from None

    async def _answer(self, request: Any) -> None:
        try:
            await self._infer(request, self._take)
        except Refusal as refusal:
            response = service_pb2.ModelStreamInferResponse(error_message=refusal.tagged)
            response.infer_response.id = request.id[:_MAX_DETAILS]
            response.infer_response.parameters["triton_final_response"].bool_param = True
            self._take(response.SerializeToString())
        if self._error:
            raise Refusal(status_of(self._error), self._error)

    def _take(self, response: bytes) -> None:
        if self._with_codes and not self._error:
            self._error = service_pb2.ModelStreamInferResponse.FromString(response).error_message
        if not self._error:
            self._outbox.put(response, len(response))


async def _write(context: Any, response: bytes | None) -> None:
    """None for the headers. If they went with a first response that is never read, no status could follow."""
    await (context.send_initial_metadata(()) if response is None else context.write(response))


def _parsed(data: bytes) -> Any:
    try:
        return service_pb2.ModelInferRequest.FromString(data)
    except DecodeError as error:
        raise invalid("the message is no ModelInferRequest") from error


def _end(context: Any, code: Any, details: str) -> None:
    context.set_code(code)
    context.set_details(details[:_MAX_DETAILS])

"""The gRPC port. Every method is served as a stream of bytes, so that nothing is read before the key is checked."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import grpc
from tritonclient.grpc import service_pb2

from triton_ssd.api.tensors import GENERATING
from triton_ssd.serve.door.access import OTHER_ROUTE, Access, AccessLog
from triton_ssd.serve.door.grpc_reader import MessageReader, Read
from triton_ssd.serve.door.keys import Keys
from triton_ssd.serve.door.limits import MAX_CONTROL_BYTES, Limits, Refusal, invalid, status_of, unavailable
from triton_ssd.serve.door.link import SERVICE, STREAM_INFER, FindLink, Metadata
from triton_ssd.serve.door.offload import convert
from triton_ssd.serve.door.outbox import Backlog, Outbox
from triton_ssd.serve.door.structure import read_message
from triton_ssd.serve.door.tensors import check_message, declared_inputs
from triton_ssd.serve.door.triton_http import CLOSED_API
from triton_ssd.serve.health import Health
from triton_ssd.serve.triton.flags import Forwarding
from triton_ssd_client.keys import GRPC_KEY_HEADER

# By method, and by whether the server is ready: the response.
_READINESS: Mapping[str, Mapping[bool, bytes]] = {
    "/grpc.health.v1.Health/Check": {True: b"\x08\x01", False: b"\x08\x02"},  # `status` is SERVING or NOT_SERVING.
    f"{SERVICE}/ServerReady": {True: service_pb2.ServerReadyResponse(ready=True).SerializeToString(), False: b""},
    f"{SERVICE}/ModelReady": {True: service_pb2.ModelReadyResponse(ready=True).SerializeToString(), False: b""},
}
_HEALTH = {f"{SERVICE}/ServerLive", *_READINESS}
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
    HTTPStatus.NOT_IMPLEMENTED: grpc.StatusCode.UNIMPLEMENTED,
}
_STATUSES = {code: status for status, code in _CODES.items()}
_LOCKED = HTTPStatus.UNAUTHORIZED, f"This protocol is restricted, expecting header '{GRPC_KEY_HEADER}'"
_ERROR_FIELD = b"\x0a"  # `error_message` is a response's first field, so an answer of any size need not be parsed.
_MAX_DETAILS = 1000  # characters. They travel as a header, and clients refuse long ones.


@dataclass(eq=False)
class GrpcPort(grpc.GenericRpcHandler):  # type: ignore[misc]
    link: FindLink
    health: Callable[[], Health]
    forwarding: Forwarding
    keys: Keys
    limits: Limits
    reader: MessageReader
    backlog: Backlog
    log: AccessLog
    keyed_calls: int = 0  # Calls without the key have a small limit of their own, so they keep nobody out.

    def service(self, details: Any) -> Any:
        return grpc.stream_stream_rpc_method_handler(partial(self._handle, details.method))

    async def _handle(self, method: str, _: object, context: Any) -> None:
        headers = {name: value for name, value in context.invocation_metadata() if isinstance(value, str)}
        route = method if method in _METHODS else OTHER_ROUTE
        access = Access(route, _host(context.peer()), headers.get("x-request-id", ""), is_probe=method in _HEALTH)
        keyed = self.keys.tenant(headers) is not None
        stream = None
        if keyed:
            self.keyed_calls += 1
        try:
            self._admit(method, keyed)
            read = self.reader.for_call(context, keyed)
            metadata = self.forwarding.select(headers.items())
            if method == STREAM_INFER:
                infer = partial(self._checked_infer, headers, metadata)
                with_codes = headers.get("triton_grpc_error") == "true"
                stream = _Stream(infer, Outbox(self.backlog), with_codes, access, self.log)
                await stream.outbox.relay(stream.serve(read), partial(_write, context))
            else:
                await context.write(await self._unary(method, await read(self.limits.send_seconds), metadata, access))
                access.answered(HTTPStatus.OK)
        except Refusal as refusal:
            _end(context, access, _CODES[refusal.status], str(refusal))
        except grpc.aio.AioRpcError as error:
            _end(context, access, error.code(), error.details() or "")
        except grpc.aio.InternalError:  # The client has left during a write.
            pass
        except Exception:
            access.failed(HTTPStatus.INTERNAL_SERVER_ERROR, "")
            raise
        finally:
            if keyed:
                self.keyed_calls -= 1
            if not (stream and stream.is_logged):
                self.log.add(access)

    def _admit(self, method: str, keyed: bool) -> None:
        if method not in _METHODS:
            raise Refusal(HTTPStatus.NOT_IMPLEMENTED, "Method not found!")
        if not (keyed or method in _HEALTH):
            raise Refusal(*_LOCKED)
        if "SharedMemory" in method and not self.forwarding.shared_memory:
            raise Refusal(HTTPStatus.FORBIDDEN, CLOSED_API)
        if self.keyed_calls > self.limits.connections:
            raise unavailable(f"the server has reached its limit of {self.limits.connections} calls at once")

    async def _unary(self, method: str, data: bytes | None, metadata: Metadata, access: Access) -> bytes:
        if data is None:
            raise invalid("the call has no request")
        if method == f"{SERVICE}/ModelInfer":
            request = await convert(len(data), read_message, data, service_pb2.ModelInferRequest)
            access.request_id = request.id or access.request_id
            await convert(len(data), self._check, request)
            data = await convert(len(data), request.SerializeToString)
        elif method != f"{SERVICE}/RepositoryModelLoad" and len(data) > MAX_CONTROL_BYTES:
            message = f"the message is over the limit of {MAX_CONTROL_BYTES} bytes for this method"
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        elif method in _READINESS and (ready := self._is_ready(method, data, access)) is not None:
            return _READINESS[method][ready]
        return await self.link("").unary(method, data, metadata)

    def _is_ready(self, method: str, data: bytes, access: Access) -> bool | None:
        model = read_message(data, service_pb2.ModelReadyRequest).name if method == f"{SERVICE}/ModelReady" else ""
        health = self.health()
        if (ready := health.is_ready(model)) is False:
            access.failed(HTTPStatus.SERVICE_UNAVAILABLE, f"the server's status is {health.state}")
        return ready

    async def _checked_infer(
        self, headers: Mapping[str, str], metadata: Metadata, request: Any, size: int, take: Callable[[bytes], None]
    ) -> None:
        if (tenant := self.keys.tenant(headers)) is None:  # A stream may outlast its key.
            raise Refusal(*_LOCKED)
        await convert(size, self._check, request)
        await self.link(request.model_name).infer(request, take, metadata, tenant=tenant, size=size)

    def _check(self, request: Any) -> None:
        if inputs := declared_inputs(request.model_name, self.forwarding.other_models):
            check_message(request, inputs)


@dataclass
class _Stream:
    """One ModelStreamInfer. An error is a response, unless the client has asked for codes: then it ends the stream."""

    infer: Callable[..., Awaitable[None]]
    outbox: Outbox[bytes | None]
    with_codes: bool
    call: Access
    log: AccessLog
    has_requests: bool = False
    ending: Refusal | None = None  # the error of a request that ends the whole stream

    @property
    def is_logged(self) -> bool:
        """Whether the lines of its requests say all. A stream that has none, or fails by itself, needs its own."""
        return self.has_requests and (self.call.error is None or self.ending is not None)

    async def serve(self, read: Read) -> None:
        self.outbox.put(None, 0)
        try:
            async with asyncio.TaskGroup() as requests:
                while (data := await read(None)) is not None:
                    request = await convert(len(data), read_message, data, service_pb2.ModelInferRequest)
                    task = self._start(requests, request, len(data))
                    in_order = request.model_name not in GENERATING  # as Triton answers a model that does not stream
                    del data, request  # An idle stream would otherwise keep both.
                    if in_order:
                        await task
        except* Refusal as refusals:
            raise refusals.exceptions[0] from None

    def _start(self, requests: asyncio.TaskGroup, request: Any, size: int) -> asyncio.Task[None]:
        self.has_requests = True
        access = Access(self.call.route, self.call.client, request.id[:_MAX_DETAILS] or self.call.request_id)
        task = requests.create_task(self._answer(request, size, access))
        task.add_done_callback(lambda _: self.log.add(access))
        return task

    async def _answer(self, request: Any, size: int, access: Access) -> None:
        try:
            await self.infer(request, size, partial(self._take, access))
            access.answered(HTTPStatus.OK)
        except Refusal as refusal:
            if refusal.status == HTTPStatus.UNAUTHORIZED:
                self.ending = self.ending or refusal
            response = service_pb2.ModelStreamInferResponse(error_message=refusal.tagged)
            response.infer_response.id = request.id[:_MAX_DETAILS]
            response.infer_response.parameters["triton_final_response"].bool_param = True
            self._take(access, response.SerializeToString())
            access.failed(refusal.status, str(refusal))
        except Exception:
            access.failed(HTTPStatus.INTERNAL_SERVER_ERROR, "")
            raise
        if self.ending:
            raise self.ending

    def _take(self, access: Access, response: bytes) -> None:
        if response.startswith(_ERROR_FIELD):
            error = service_pb2.ModelStreamInferResponse.FromString(response).error_message
            status = status_of(error)
            access.failed(status, error)
            if self.with_codes and not self.ending:
                self.ending = Refusal(status, error)
        if not self.ending:
            self.outbox.put(response, len(response))


async def _write(context: Any, response: bytes | None) -> None:
    """None stands for the headers. If they went with a first response that is never read, no status could follow."""
    await (context.send_initial_metadata(()) if response is None else context.write(response))


def _host(peer: str) -> str:
    """The address in a peer such as ipv4:127.0.0.1:5000 or ipv6:%5B::1%5D:5000."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def _end(context: Any, access: Access, code: Any, details: str) -> None:
    access.failed(_STATUSES.get(code, HTTPStatus.INTERNAL_SERVER_ERROR), details)
    context.set_code(code)
    context.set_details(details[:_MAX_DETAILS])

"""The calls to Triton, over its Unix sockets.

Triton never sees a client leave: every call is read to its end. When a client leaves, its request is cancelled as
api/cancellation.py describes, which makes that end come at once.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
import grpc
from tritonclient.grpc import service_pb2

from triton_ssd.api.cancellation import cancel_message, new_ticket
from triton_ssd.api.tensors import GENERATING, REQUEST, TICKET
from triton_ssd.serve.door.limits import Budget, Claim, Limits, unavailable
from triton_ssd.serve.door.offload import convert
from triton_ssd.serve.ports import Sockets

Result = TypeVar("Result")
Metadata = tuple[tuple[str, str], ...]

SERVICE = "/inference.GRPCInferenceService"
STREAM_INFER = f"{SERVICE}/ModelStreamInfer"

_CANCEL_SECONDS = 0.1
_MAX_CANCEL_RATE = 320  # repeats a second, of all cancels together
_CHANNEL_OPTIONS = (("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1))


class Link:
    """The connections to one run of Triton, on the door's event loop. A call that cannot be made raises Refusal."""

    def __init__(self, sockets: Sockets, limits: Limits, budget: Budget, keys: Metadata = ()) -> None:
        """`keys` are the headers for the APIs that the user has restricted in Triton. Only a cancel sends them."""
        self._limits, self._budget, self._keys = limits, budget, keys
        self._channel = grpc.aio.insecure_channel(f"unix:{sockets.grpc}", _CHANNEL_OPTIONS)
        self._stream_infer = self._channel.unary_stream(STREAM_INFER)  # Each request has a stream of its own.
        self._sessions = {"http": _session(sockets.http), "metrics": _session(sockets.metrics)}
        self._calls: set[asyncio.Task[Any]] = set()
        self._cancels: set[asyncio.Task[None]] = set()

    async def infer(
        self,
        request: Any,
        take: Callable[[bytes], None],
        metadata: Metadata = (),
        caller: str = "",
        tenant: str = "",
        size: int = 0,
    ) -> None:
        """`take` gets each ModelStreamInferResponse, also after this has been cancelled.

        `size` is roughly the request's bytes, where the caller knows them.
        """
        ticket = ""
        if request.model_name in GENERATING:  # Other calls are too short to cancel.
            ticket = new_ticket(tenant, caller)
            request.parameters[TICKET].string_param = ticket  # in place of any that the client has sent
        data = await convert(size, request.SerializeToString)
        await self._call(lambda: self._infer(data, take, metadata), len(data), ticket)

    async def unary(self, method: str, data: bytes, metadata: Metadata) -> bytes:
        """Triton's own refusal comes as an AioRpcError."""

        async def call() -> bytes:
            return bytes(await self._channel.unary_unary(method)(data, metadata=metadata))

        return await self._call(call, len(data))

    async def http(
        self,
        port: str,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes,
        take: Callable[[aiohttp.ClientResponse], Awaitable[None]],
        ticket: str = "",
    ) -> None:
        """`take` must read the response to its end."""

        async def call() -> None:
            try:
                request = self._sessions[port].request(method, f"http://triton{path}", headers=headers, data=body)
                async with request as response:
                    await take(response)
            except aiohttp.ClientError as error:
                raise unavailable("the connection to Triton broke") from error

        await self._call(call, len(body), ticket)

    async def close(self) -> None:
        """Call this once Triton has gone, which ends every call. Each still reads what Triton wrote before."""
        await asyncio.gather(*self._calls, *self._cancels, return_exceptions=True)
        await self._channel.close()
        for session in self._sessions.values():
            await session.close()

    async def _call(self, call: Callable[[], Coroutine[Any, Any, Result]], size: int, ticket: str = "") -> Result:
        """A call counts against the limits for as long as Triton has it, whether or not its client is there."""
        if len(self._calls) >= self._limits.connections:
            raise unavailable(f"the server has reached its limit of {self._limits.connections} requests at once")
        claim = Claim(self._budget)
        claim.grow(size)
        task = _tracked(call(), self._calls)
        task.add_done_callback(lambda _: claim.close())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            _tracked(self._cancel(task, ticket), self._cancels)
            raise
        return task.result()

    async def _infer(self, data: bytes, take: Callable[[bytes], None], metadata: Metadata = ()) -> None:
        try:
            async for response in self._stream_infer(data, metadata=metadata):
                take(response)
        except grpc.aio.AioRpcError as error:
            raise unavailable(f"Triton broke off the request: {error.details()}") from error

    async def _cancel(self, task: asyncio.Task[Any], ticket: str) -> None:
        """It is repeated until the call ends, because the orchestrator does not know a request in preprocessing."""
        message = service_pb2.ModelInferRequest(model_name="orchestrator")
        tensor = message.inputs.add(name=REQUEST, datatype="BYTES", shape=[1, 1])
        tensor.contents.bytes_contents.append(cancel_message(ticket))
        while ticket and not task.done():
            with suppress(Exception):
                await self._infer(message.SerializeToString(), lambda _: None, self._keys)
            await asyncio.wait([task], timeout=_CANCEL_SECONDS + len(self._cancels) / _MAX_CANCEL_RATE)
        await asyncio.gather(task, return_exceptions=True)


FindLink = Callable[[str], Link]  # by the model of an inference, or "". It raises Refusal if the server takes none.


def _tracked(work: Coroutine[Any, Any, Result], tasks: set[asyncio.Task[Any]]) -> asyncio.Task[Result]:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
    return task


def _session(socket: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(socket, force_close=True, limit=0),  # Triton's exit waits for open ones.
        timeout=aiohttp.ClientTimeout(),  # The orchestrator has the deadline, and the supervisor notices a hang.
        skip_auto_headers=("accept-encoding",),
    )

"""The connections of the HTTP ports: how many there are, and how long each may take to send a request."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import cast

import h11
from starlette.responses import Response
from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from triton_ssd.serve.door.access import OTHER_ROUTE, Access, AccessLog
from triton_ssd.serve.door.limits import MAX_HEADER_BYTES, MAX_HEADERS, Limits, Refusal, invalid, unavailable

Render = Callable[[Refusal], Response]

_IDLE_SECONDS = 650  # longer than load balancers keep a connection, so that they are the ones to close it
_MAX_REFUSED = 64
_SLICE_BYTES = 2**13
_RETRY_SECONDS = 0.05
# A client's states once its request has arrived. The last follows `Upgrade: h2c`, which gets an answer in HTTP/1.1.
_SENT_WHOLE = (h11.DONE, h11.MUST_CLOSE, h11.MIGHT_SWITCH_PROTOCOL)  # type: ignore[attr-defined]


class Connections:
    """The connections of all HTTP ports. At the limit, the one that has kept the server waiting longest makes room."""

    def __init__(self, limits: Limits, log: AccessLog, keep_alive: bool) -> None:
        self.limits, self.log, self.state = limits, log, ServerState()
        self.state.default_headers = [] if keep_alive else [(b"connection", b"close")]
        self.open: set[Connection] = set()
        self.waiting: dict[Connection, None] = {}  # for the client to send or to read, the longest first
        self.refused: dict[Connection, None] = {}

    async def accept(self, listener: socket.socket, app: ASGIApp, render: Render) -> None:
        """Accepts one at a time. asyncio's own server would take a whole burst uncounted, and run out of files."""
        config = Config(
            app,
            ws="none",
            proxy_headers=False,
            log_level="error",
            timeout_keep_alive=_IDLE_SECONDS,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        )
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which each connection inherits
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(lambda: Connection(self, config, render), client)
            except OSError:  # The client has gone already, or something else has taken the files.
                await asyncio.sleep(_RETRY_SECONDS)

    def make_room(self) -> None:
        if len(self.open) > (limit := self.limits.connections):
            next(iter(self.waiting)).refuse(unavailable(f"the server has reached its limit of {limit} connections"))
        if len(self.refused) > _MAX_REFUSED:
            next(iter(self.refused)).abort()

    async def close(self, grace_seconds: float) -> None:
        if self.state.tasks:
            await asyncio.wait(self.state.tasks, timeout=grace_seconds)
        for connection in (*self.open, *self.refused):
            connection.abort()


class _WritingOnly(FlowControl):
    """The connection decides by itself when it reads."""

    def pause_reading(self) -> None:
        pass

    def resume_reading(self) -> None:
        pass


class Connection(H11Protocol):
    """uvicorn's own class waits for a request for ever, parses any amount at once, and does not notice that a client
    has left once it has sent ahead."""

    def __init__(self, connections: Connections, config: Config, render: Render) -> None:
        super().__init__(config, connections.state, {"refuse": self.refuse})
        self._all, self._render = connections, render
        self._timer: asyncio.TimerHandle | None = None
        self._unparsed = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        self.flow = _WritingOnly(self.transport)
        self._all.open.add(self)
        self._track()
        self._all.make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(None)  # After an error, it would leave its keep-alive timer holding the connection.
        self._detach()
        self._stop_timer()

    def data_received(self, data: bytes) -> None:
        if self in self._all.open:
            self._unparsed += data
            self._parse()

    def handle_events(self) -> None:
        earlier = self.cycle
        super().handle_events()
        if self.cycle is not earlier:
            size = sum(len(name) + len(value) + 4 for name, value in self.headers) + len(self.scope["raw_path"])
            if size > MAX_HEADER_BYTES or len(self.headers) > MAX_HEADERS:
                self.refuse(_long_headers())

    def send_400_response(self, msg: str) -> None:
        too_long = self.conn.our_state is h11.IDLE and len(self.conn.trailing_data[0]) > MAX_HEADER_BYTES
        self.refuse(_long_headers() if too_long else invalid("the request is not valid HTTP/1.1"))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._parse()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._track()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._track()

    def refuse(self, refusal: Refusal) -> None:
        """End the connection. What still comes is dropped: closed at once, the client might never see the refusal."""
        if self not in self._all.open:
            return
        self._record(refusal)
        if self.transport.is_closing() or self.conn.our_state is h11.SEND_BODY:
            self.abort()
            return
        self._detach()
        self._all.refused[self] = None
        self.transport.write(_as_bytes(self._render(refusal)))
        with suppress(OSError):
            self.transport.write_eof()
        self.transport.resume_reading()
        self._stop_timer()
        self._timer = self.loop.call_later(self._all.limits.send_seconds, self.abort)
        self._all.make_room()

    def abort(self) -> None:
        self._detach()
        self.transport.abort()

    def _record(self, refusal: Refusal) -> None:
        """The middleware logs a request once its headers have come. Until then, only the connection knows of it."""
        if self.cycle and not self.cycle.response_complete:
            self.scope["state"]["refusal"] = refusal
        else:
            client = self.client[0] if self.client else ""
            self._all.log.add(Access(OTHER_ROUTE, client, status=refusal.status, error=str(refusal)))

    def _detach(self) -> None:
        """The request that is under way sees its client leave."""
        self._all.open.discard(self)
        self._all.waiting.pop(self, None)
        self._all.refused.pop(self, None)
        self._unparsed.clear()
        if self.cycle:
            self.cycle.disconnected, self.cycle.waiting_for_100_continue = True, False
            self.cycle.message_event.set()

    @property
    def _answering(self) -> bool:
        return self.conn.their_state in _SENT_WHOLE and not self.cycle.response_complete

    def _parse(self) -> None:
        """Parses one slice in each turn of the loop, since a body of one-byte chunks takes seconds for a megabyte."""
        if self._unparsed and not (self._answering or self.transport.is_closing()):
            data = bytes(self._unparsed[:_SLICE_BYTES])
            del self._unparsed[:_SLICE_BYTES]
            super().data_received(data)
        self._track()
        if self.transport.is_closing():
            return
        if self._unparsed and not self._answering:
            self.transport.pause_reading()
            self.loop.call_soon(self._parse)
            return
        self.transport.resume_reading()  # also while it is answered: only a read shows that the client has left
        if len(self._unparsed) > MAX_HEADER_BYTES:  # The client is far ahead, and must repeat that on a new connection.
            self._unparsed.clear()
            self.cycle.keep_alive = False

    def _track(self) -> None:
        """Notes whether the server waits for the client, and times the arrival of a request."""
        if self not in self._all.open:
            return
        if self._answering and not self.flow.write_paused:
            self._all.waiting.pop(self, None)
        else:
            self._all.waiting.setdefault(self)
        if self._answering:
            self._stop_timer()
        elif not (self._timer or self.timeout_keep_alive_task):
            self._timer = self.loop.call_later(self._all.limits.send_seconds, self.refuse, self._all.limits.too_slow)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


def _long_headers() -> Refusal:
    message = f"the headers are over the limit of {MAX_HEADER_BYTES} bytes, or of {MAX_HEADERS} lines"
    return Refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)


def _as_bytes(response: Response) -> bytes:
    status = HTTPStatus(response.status_code)
    lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), *map(b": ".join, response.raw_headers)]
    return b"\r\n".join([*lines, b"connection: close", b"", response.body])

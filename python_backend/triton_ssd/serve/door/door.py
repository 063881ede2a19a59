"""Opens the ports. They have a thread of their own, so they answer while Triton loads, drains or is restarted."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, closing
from functools import partial
from typing import Any, Self, TypeVar

import grpc

from triton_ssd.api.tensors import GENERATING
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.serve.door.access import AccessLog
from triton_ssd.serve.door.connections import Connections
from triton_ssd.serve.door.grpc_reader import MessageReader
from triton_ssd.serve.door.keys import Keys
from triton_ssd.serve.door.limits import Budget, Limits, unavailable
from triton_ssd.serve.door.link import Link
from triton_ssd.serve.door.middleware import HttpPort, Middleware
from triton_ssd.serve.door.outbox import Backlog
from triton_ssd.serve.door.triton_grpc import GrpcPort
from triton_ssd.serve.door.triton_http import http_port, metrics_port
from triton_ssd.serve.health import Health, State
from triton_ssd.serve.ports import Sockets, bracketed, listen
from triton_ssd.serve.triton.flags import Tls, TritonFlags
from triton_ssd.serve.triton.logs import ServerLog

Result = TypeVar("Result")

_EXIT_SECONDS = 2  # for clients to read their last responses


class Door:
    log: ServerLog  # It exists while the door is open, and each run of Triton writes to it too.

    def __init__(
        self, settings: Settings, flags: TritonFlags, limits: Limits, openai: HttpPort, health: Callable[[], Health]
    ) -> None:
        import uvloop  # Windows has none, and is told before this that it cannot serve.

        self._health = health
        self._settings, self._flags, self._limits, self._openai = settings, flags, limits, openai
        self._keys, self._budget, self._backlog = Keys(settings), Budget(limits.request_bytes), Backlog(limits)
        self._link: Link | None = None
        self._reader = MessageReader(limits)
        self._ports = AsyncExitStack()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="door", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            self._run(self._open())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._run(self._ports.aclose())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def connect(self, sockets: Sockets) -> Link:
        async def connect() -> Link:
            self._link = Link(sockets, self._limits, self._budget, self._flags.grpc.keys)
            self._reader.reset_baseline()
            return self._link

        return self._run(connect())

    def disconnect(self) -> None:
        """Call this once that Triton has gone."""
        link, self._link = self._link, None
        if link:
            self._run(link.close())

    def _find_link(self, model: str) -> Link:
        """A server that drains refuses only calls to the models that generate."""
        link, health = self._link, self._health()
        if not link or (model in GENERATING and not health.takes_requests):
            raise unavailable(f"the server is {health.reason if health.state == State.DRAINING else 'not ready'}")
        return link

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _run_while_open(self, work: Coroutine[Any, Any, None]) -> None:
        self._ports.push_async_callback(_stop, asyncio.create_task(work))

    async def _open(self) -> None:
        settings, flags = self._settings, self._flags
        self.log = self._ports.enter_context(closing(ServerLog()))
        self._ports.push_async_callback(_stop_other_tasks)  # before the log closes, since each request has a line
        accesses = AccessLog(partial(self.log.write, logging.INFO))
        self._run_while_open(self._keys.follow_file(partial(self.log.write, logging.WARNING)))
        # A balancer of connections, such as a Kubernetes Service, can only move a client that connects again.
        connections = Connections(self._limits, accesses, keep_alive=not settings.drain_delay)
        self._ports.push_async_callback(connections.close, _EXIT_SECONDS)
        triton = http_port(self._find_link, self._health, flags.http)
        ports = [(settings, "openai_port", self._openai), (settings, "http_port", triton)]
        if flags.allow_metrics:
            metrics = metrics_port(self._find_link, accesses.metrics)
            ports.append((settings.replace(**flags.metrics_place), "metrics_port", metrics))
        for place, name, port in ports:
            listener = self._ports.enter_context(listen(place, name))
            app = Middleware(port, self._keys, settings.origins, self._budget, self._backlog, accesses)
            self._run_while_open(connections.accept(listener, app, port.response))
        if flags.allow_grpc:
            await self._open_grpc(accesses)

    async def _open_grpc(self, accesses: AccessLog) -> None:
        settings, flags = self._settings, self._flags
        # With short-lived connections, clients come back through the balancer within the delay. Their calls go on.
        ageing = {"grpc.max_connection_age_ms": settings.drain_delay * 1000 // 3} if settings.drain_delay else {}
        options = self._limits.grpc_options() | ageing | flags.grpc_options
        port = GrpcPort(
            self._find_link, self._health, flags.grpc, self._keys, self._limits, self._reader, self._backlog, accesses
        )
        server = grpc.aio.server(handlers=[port], options=list(options.items()))
        listen(settings, "grpc_port").close()  # gRPC's own error would not say what is wrong.
        address = f"{bracketed(settings.host)}:{settings.grpc_port}"
        if flags.tls:
            _add_secure_port(server, address, flags.tls)
        else:
            server.add_insecure_port(address)
        await server.start()
        self._ports.push_async_callback(server.stop, _EXIT_SECONDS)


async def _stop(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


async def _stop_other_tasks() -> None:
    await asyncio.gather(*map(_stop, asyncio.all_tasks() - {asyncio.current_task()}))


def _add_secure_port(server: Any, address: str, tls: Tls) -> None:
    try:
        pair = tls.key.read_bytes(), tls.certificate.read_bytes()
        root = tls.root.read_bytes() if tls.root else None
        server.add_secure_port(address, grpc.ssl_server_credentials([pair], root, tls.mutual))
    except (OSError, ValueError, RuntimeError) as error:
        remedy = "Give PEM files in --grpc-server-key and --grpc-server-cert, and for mutual TLS in --grpc-root-cert."
        raise StartupError(f"Cannot serve gRPC with TLS: {str(error).partition(';')[0]}.", remedy) from error

"""The server's public ports, and Triton's private sockets."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx

from triton_ssd.config.settings import Settings, flag_name
from triton_ssd.errors import StartupError

PORTS = ("http_port", "grpc_port", "metrics_port", "openai_port")


class Sockets(NamedTuple):
    """The paths of the Unix sockets on which Triton listens."""

    http: str
    grpc: str
    metrics: str

    def flags(self) -> list[str]:
        grpc, _, port = self.grpc.rpartition(":")  # Triton adds the port to the path.
        addresses = {"http": self.http, "grpc": grpc, "metrics": self.metrics}
        return [f"--grpc-port={port}", *(f"--{name}-address=unix:{path}" for name, path in addresses.items())]

    def http_client(self, timeout: float) -> httpx.Client:
        limits = httpx.Limits(max_keepalive_connections=0)  # Triton's exit would wait for one that is kept open.
        transport = httpx.HTTPTransport(uds=self.http, limits=limits, verify=False)
        return httpx.Client(base_url="http://triton", transport=transport, timeout=timeout, trust_env=False)


@contextmanager
def private_sockets(folder: Path) -> Iterator[Sockets]:
    """A socket's path may have only 107 bytes, so these go by a descriptor of the folder, whatever its own path."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield Sockets(*(f"/proc/{os.getpid()}/fd/{descriptor}/{name}" for name in ("http", "grpc:1", "metrics")))
    finally:
        os.close(descriptor)


def listen(settings: Settings, name: str) -> socket.socket:
    """Open the port that the setting `name` gives."""
    host, port = settings.host, getattr(settings, name)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, TypeError, OverflowError) as error:  # TypeError: a host name that cannot be encoded
        states = {errno.EADDRINUSE: "is in use", errno.EACCES: "needs privileges"}
        if state := states.get(getattr(error, "errno", 0)):
            remedy = f"Choose another with --{flag_name(name)}, or stop what is using it."
            raise StartupError(f"Port {port} on {host} {state}.", remedy) from error
        remedy = "Give --host an address of this machine, such as 127.0.0.1 or 0.0.0.0."
        raise StartupError(f"Cannot listen on {host}.", remedy) from error


def on_private_ports(settings: Settings) -> Settings:
    """The same settings on free ports of the loopback address, for a server that only we will use."""
    with ExitStack() as held:
        sockets = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))) for name in PORTS}
        ports = {name: listener.getsockname()[1] for name, listener in sockets.items()}
    return settings.replace(host="127.0.0.1", api_key=None, api_key_file=None, **ports)


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def local_url(settings: Settings, protocol: str) -> str:
    """Where a client on this machine reaches the port for "grpc", "http", "metrics" or "openai"."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "grpc" if protocol == "grpc" else "http"
    return f"{scheme}://{bracketed(host)}:{getattr(settings, f'{protocol}_port')}"

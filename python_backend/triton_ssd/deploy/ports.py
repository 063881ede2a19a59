"""The server's ports."""

import errno
import socket
from contextlib import ExitStack

from triton_ssd.deploy.settings import Settings, flag_name
from triton_ssd.errors import StartupError

TRITON_PORTS = ("http_port", "grpc_port", "metrics_port")
PORTS = (*TRITON_PORTS, "openai_port")


def listen(settings: Settings, name: str) -> socket.socket:
    """Open the port that the setting `name` gives."""
    host, port = settings.host, getattr(settings, name)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        states = {errno.EADDRINUSE: "is in use", errno.EACCES: "needs privileges"}
        if state := states.get(getattr(error, "errno", 0)):
            remedy = f"Choose another with --{flag_name(name)}, or stop what is using it."
            raise StartupError(f"Port {port} on {host} {state}.", remedy) from error
        remedy = "Give --host an address of this machine, such as 127.0.0.1 or 0.0.0.0."
        raise StartupError(f"Cannot listen on {host}.", remedy) from error


def check_ports(settings: Settings) -> None:
    """Triton opens its ports only after it has loaded the models, which is a late time to fail."""
    with ExitStack() as held:
        for name in TRITON_PORTS:
            held.enter_context(listen(settings, name))


def on_private_ports(settings: Settings) -> Settings:
    """The same settings on free ports of the loopback address, for a server that only we will use."""
    with ExitStack() as held:
        sockets = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))) for name in PORTS}
        ports = {name: listener.getsockname()[1] for name, listener in sockets.items()}
    return settings.model_copy(update={"host": "127.0.0.1", "api_key": None, **ports})


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def local_url(settings: Settings, protocol: str) -> str:
    """Where a client on this machine reaches the port for "grpc", "http", "metrics" or "openai"."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "grpc" if protocol == "grpc" else "http"
    return f"{scheme}://{bracketed(host)}:{getattr(settings, f'{protocol}_port')}"

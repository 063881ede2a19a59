"""A server for one Python program, with no terminal and no ports to choose."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path

from triton_ssd.config.settings import load_settings
from triton_ssd.processes.log_lines import LogLine
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd_client import Client

logger = logging.getLogger(__name__)


@contextmanager
def local_server(config: str | PathLike[str] | None = None, **settings: object) -> Iterator[Client]:
    """Start a server on free ports of this machine, and give its client. It ends with the block.

    `settings` are the flags of `triton-ssd serve`, with underscores. They win over the `config` file.
    Raises StartupError, with the cause and what to do.
    """
    flags = {name: fspath(value) if isinstance(value, PathLike) else value for name, value in settings.items()}
    chosen = on_private_ports(load_settings(Path(config) if config else None, flags))
    with running_server(chosen, _log) as server, Client(server.url(), timeout=chosen.request_timeout) as client:
        yield client


def _log(line: LogLine) -> None:
    logger.log(line.level or logging.DEBUG, "%s", f"{line.model}: {line.text}" if line.model else line.text)

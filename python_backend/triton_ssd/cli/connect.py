"""Gets `generate` and `chat` a server: the one that is running, or a temporary one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from triton_ssd.checkpoints.hub import cached_folder, is_folder_name
from triton_ssd.cli.console import console, started_server
from triton_ssd.config.repository import parameters
from triton_ssd.config.settings import SERVE_ONLY, Settings, flag_name
from triton_ssd.errors import StartupError
from triton_ssd.serve.ports import local_url, on_private_ports
from triton_ssd.serve.triton.server import ANSWER_SECONDS
from triton_ssd_client import Client, ClientError

_PROBE_SECONDS = 2
_PER_REQUEST = ("mode", "lookahead")


@contextmanager
def connected(settings: Settings, url: str | None, verbose: bool) -> Iterator[Client]:
    with ExitStack() as stack:
        if url is not None:
            _check_given_server(settings, url)
        elif (url := _find_running(settings)) is None:
            url = stack.enter_context(started_server(on_private_ports(settings), verbose)).url()
        yield stack.enter_context(Client(url, timeout=ANSWER_SECONDS, api_key=settings.own_key))


def _check_given_server(settings: Settings, url: str) -> None:
    try:
        difference = _difference(settings, url)
    except (ClientError, ValueError) as error:
        raise StartupError(
            f"Cannot use a server at {url}: {error}", "Check --url, or leave it out to start one."
        ) from error
    if difference:
        raise StartupError(f"The server at {url} has another {difference}.", f"Leave out {difference} or --url.")


def _find_running(settings: Settings) -> str | None:
    given = settings.given()
    url = local_url(settings, "http" if "http_port" in given and "grpc_port" not in given else "grpc")
    try:
        difference = _difference(settings, url)
    except (ClientError, ValueError):
        return None
    if difference:
        console.print(f"The server at {url} has another {difference}, so this starts its own.", style="dim")
        return None
    console.print(f"Using the server at {url}", style="dim")
    return url


def _difference(settings: Settings, url: str) -> str | None:
    """The flag of a setting that the user named and that the server at `url` does not have."""
    with Client(url, timeout=_PROBE_SECONDS, api_key=settings.own_key) as client:
        running = client.parameters("preprocessing") | client.parameters("orchestrator") | client.parameters("target")
        if Settings.parse({"draft": running.get("draft")}).draft_model:
            running |= client.parameters("draft")
    wanted = parameters(settings)
    for role in ("target", "draft"):  # `serve` pins a branch or a tag to its commit.
        revision = f"{role}-revision"
        if revision in wanted and _commit(wanted[role], wanted[revision]) == running.get(revision):
            wanted[revision] = running[revision]
    named = (flag_name(name) for name in settings.given() if name not in SERVE_ONLY + _PER_REQUEST)
    return next((f"--{name}" for name in named if running.get(name) != wanted[name]), None)


def _commit(model: str, revision: str) -> str:
    folder = None if is_folder_name(model) else cached_folder(model, revision)
    return folder.name if folder else revision

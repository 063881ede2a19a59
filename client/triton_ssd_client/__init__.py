"""A typed client for triton-ssd: gRPC or HTTP, streaming or not, sync or async."""

from triton_ssd_client.client import DEFAULT_URL, AsyncClient, Client
from triton_ssd_client.errors import ClientError, InvalidRequestError, ServerError, TooLongError, UnavailableError
from triton_ssd_client.schema import Options
from triton_ssd_client.values import Completion, Event, Logprob, Message, Prompt, Stats

__all__ = [
    "DEFAULT_URL",
    "AsyncClient",
    "Client",
    "ClientError",
    "Completion",
    "Event",
    "InvalidRequestError",
    "Logprob",
    "Message",
    "Options",
    "Prompt",
    "ServerError",
    "Stats",
    "TooLongError",
    "UnavailableError",
]

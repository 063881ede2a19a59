"""A typed client for triton-ssd: gRPC or HTTP, streaming or not, sync or async."""

from triton_ssd_client.client import DEFAULT_URL, AsyncClient, Client
from triton_ssd_client.errors import ClientError, InvalidRequestError, ServerError, TooLongError, UnavailableError
from triton_ssd_client.schema import Options
from triton_ssd_client.values import Call, Completion, Event, Logprob, Message, Part, Prompt, Stats, Text

__all__ = [
    "DEFAULT_URL",
    "AsyncClient",
    "Call",
    "Client",
    "ClientError",
    "Completion",
    "Event",
    "InvalidRequestError",
    "Logprob",
    "Message",
    "Options",
    "Part",
    "Prompt",
    "ServerError",
    "Stats",
    "Text",
    "TooLongError",
    "UnavailableError",
]

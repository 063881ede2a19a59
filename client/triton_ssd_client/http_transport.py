"""HTTP, through Triton's `generate_stream` route. It serves unstreamed requests too, as a single event."""

import json
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager

import httpx

from triton_ssd_client.conversion import Tensors
from triton_ssd_client.errors import InvalidRequestError, ServerError, UnavailableError, from_message
from triton_ssd_client.keys import key_headers
from triton_ssd_client.tensors import MODEL

_GENERATE = f"/v2/models/{MODEL}/generate_stream"
_ERRORS = {httpx.codes.BAD_REQUEST.value: InvalidRequestError, httpx.codes.SERVICE_UNAVAILABLE.value: UnavailableError}


class HttpTransport:
    def __init__(self, url: str, use_proxy: bool, timeout: float, api_key: str | None) -> None:
        self._http = httpx.Client(base_url=url, headers=key_headers(api_key), timeout=timeout, trust_env=use_proxy)

    def infer(self, inputs: Tensors) -> Generator[Tensors, None, None]:
        with _translated_errors(), self._http.stream("POST", _GENERATE, json=inputs) as response:
            if not response.is_success:
                raise _refusal(response.status_code, response.read())
            events = _EventReader()
            for data in response.iter_bytes():
                yield from events.feed(data)

    def parameters(self, model: str) -> dict[str, str]:
        with _translated_errors():
            return _parameters(self._http.get(f"/v2/models/{model}/config"))

    def close(self) -> None:
        self._http.close()


class AsyncHttpTransport:
    def __init__(self, url: str, use_proxy: bool, timeout: float, api_key: str | None) -> None:
        self._http = httpx.AsyncClient(base_url=url, headers=key_headers(api_key), timeout=timeout, trust_env=use_proxy)

    async def infer(self, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        with _translated_errors():
            async with self._http.stream("POST", _GENERATE, json=inputs) as response:
                if not response.is_success:
                    raise _refusal(response.status_code, await response.aread())
                events = _EventReader()
                async for data in response.aiter_bytes():
                    for outputs in events.feed(data):
                        yield outputs

    async def parameters(self, model: str) -> dict[str, str]:
        with _translated_errors():
            return _parameters(await self._http.get(f"/v2/models/{model}/config"))

    async def close(self) -> None:
        await self._http.aclose()


class _EventReader:
    """Splits bytes, because httpx's own lines also end at characters such as U+2028, which an answer may hold."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> Iterator[Tensors]:
        self._rest += data
        if b"\n" not in data:  # so that a long event is split once
            return
        *lines, self._rest = self._rest.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:  # The first event has already fixed the status.
                    raise from_message(event["error"])
                # Triton writes a tensor of one element as a scalar.
                yield {name: value if isinstance(value, list) else [value] for name, value in event.items()}


def _refusal(status: int, body: bytes) -> Exception:
    try:
        message = json.loads(body.removeprefix(b"data:"))["error"]
    except (ValueError, KeyError, TypeError):  # not from Triton
        message = f"HTTP status {status}"
    if not isinstance(message, str):  # OpenAI's shape
        return ServerError("this is an OpenAI endpoint. Use Triton's HTTP or gRPC port, by default 8000 and 8001")
    return from_message(message, _ERRORS.get(status, ServerError))


def _parameters(response: httpx.Response) -> dict[str, str]:
    if not response.is_success:
        raise _refusal(response.status_code, response.content)
    return {name: value["string_value"] for name, value in response.json().get("parameters", {}).items()}


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise UnavailableError(f"{error.request.url.netloc.decode()}: {str(error) or type(error).__name__}") from error
    except json.JSONDecodeError as error:
        raise ServerError(f"the reply is not Triton's: {error}") from error

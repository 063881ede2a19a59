"""The two clients. They differ only in `await`."""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Generic, Self, TypeVar, Unpack
from urllib.parse import urlsplit

from triton_ssd_client.batches import concurrency_for, run_async_batch, run_batch
from triton_ssd_client.conversion import from_outputs, to_inputs
from triton_ssd_client.errors import ClientError, ServerError
from triton_ssd_client.grpc_transport import AsyncGrpcTransport, GrpcTransport
from triton_ssd_client.http_transport import AsyncHttpTransport, HttpTransport
from triton_ssd_client.schema import Options
from triton_ssd_client.values import Completion, Prompt

DEFAULT_URL = "grpc://127.0.0.1:8001"
_DEFAULT_TIMEOUT = 600.0
_CUT_SHORT = "the server ended the answer without a finish reason"


_Transport = TypeVar("_Transport")


class _Connected(Generic[_Transport]):
    _grpc: Callable[..., _Transport]
    _http: Callable[..., _Transport]

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float = _DEFAULT_TIMEOUT,
        api_key: str | None = None,
        use_proxy: bool = True,
    ) -> None:
        """`url` starts with grpc://, grpcs://, http:// or https://.

        `timeout`, in seconds, bounds a whole request over gRPC, and each wait for data over HTTP.
        `use_proxy=False` ignores a proxy that the environment names.
        """
        parts = urlsplit(url)
        if parts.scheme not in ("grpc", "grpcs", "http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"expected a URL such as {DEFAULT_URL} or http://127.0.0.1:8000, not {url!r}")
        if parts.hostname in ("127.0.0.1", "::1", "localhost"):  # No proxy can reach this machine's loopback.
            use_proxy = False
        if parts.scheme.startswith("grpc"):
            self._transport = self._grpc(parts.netloc, parts.scheme == "grpcs", use_proxy, timeout, api_key)
        else:
            self._transport = self._http(f"{parts.scheme}://{parts.netloc}{parts.path}", use_proxy, timeout, api_key)


class Client(_Connected[GrpcTransport | HttpTransport]):
    """Sends requests to one server, and may be shared by threads."""

    _grpc, _http = GrpcTransport, HttpTransport

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        return Completion.join(self._infer(prompt, options, stream=False))

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        progress: bool = True,
        concurrency: int | None = None,
        return_errors: bool = False,
        **options: Unpack[Options],
    ) -> list[Completion | ClientError]:
        """The answers, in order. The first error is raised, or with `return_errors` each takes its answer's place."""
        if isinstance(prompts, str):
            raise TypeError("expected a list of prompts, not one text")
        width = concurrency or concurrency_for(self.parameters("orchestrator"))
        return run_batch(partial(self.generate, **options), prompts, width, progress, return_errors)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Completion, None, None]:
        """Closing the generator cancels the request."""
        return self._infer(prompt, options, stream=True)

    def parameters(self, model: str) -> dict[str, str]:
        """The settings that one of the server's models, such as `target`, was loaded with."""
        return self._transport.parameters(model)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _infer(self, prompt: Prompt, options: Options, stream: bool) -> Generator[Completion, None, None]:
        piece = None
        with closing(self._transport.infer(to_inputs(prompt, options, stream))) as responses:
            for outputs in responses:
                yield (piece := from_outputs(outputs))
        if not (piece and piece.finish_reason):
            raise ServerError(_CUT_SHORT)


class AsyncClient(_Connected[AsyncGrpcTransport | AsyncHttpTransport]):
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    _grpc, _http = AsyncGrpcTransport, AsyncHttpTransport

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        return Completion.join([piece async for piece in self._infer(prompt, options, stream=False)])

    async def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        progress: bool = True,
        concurrency: int | None = None,
        return_errors: bool = False,
        **options: Unpack[Options],
    ) -> list[Completion | ClientError]:
        """The answers, in order. The first error is raised, or with `return_errors` each takes its answer's place."""
        if isinstance(prompts, str):
            raise TypeError("expected a list of prompts, not one text")
        width = concurrency or concurrency_for(await self.parameters("orchestrator"))
        return await run_async_batch(partial(self.generate, **options), prompts, width, progress, return_errors)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Completion, None]:
        return self._infer(prompt, options, stream=True)

    async def parameters(self, model: str) -> dict[str, str]:
        return await self._transport.parameters(model)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _infer(self, prompt: Prompt, options: Options, stream: bool) -> AsyncGenerator[Completion, None]:
        piece = None
        async with aclosing(self._transport.infer(to_inputs(prompt, options, stream))) as responses:
            async for outputs in responses:
                yield (piece := from_outputs(outputs))
        if not (piece and piece.finish_reason):
            raise ServerError(_CUT_SHORT)

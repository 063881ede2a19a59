"""The two clients, one for threads and one for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import aclosing, closing
from typing import Generic, Self, TypeVar, Unpack
from urllib.parse import urlsplit

from tqdm.auto import tqdm

from triton_ssd_client.conversion import from_outputs, to_inputs
from triton_ssd_client.errors import ClientError, ServerError
from triton_ssd_client.grpc_transport import AsyncGrpcTransport, GrpcTransport
from triton_ssd_client.http_transport import AsyncHttpTransport, HttpTransport
from triton_ssd_client.schema import Options
from triton_ssd_client.values import Completion, Prompt

DEFAULT_URL = "grpc://127.0.0.1:8001"
_USUAL_SEQUENCES, _USUAL_QUEUE = 8, 1024
_CUT_SHORT = "the server ended the answer without a finish reason"

_Transport = TypeVar("_Transport")


class _Connected(Generic[_Transport]):
    _grpc: Callable[..., _Transport]
    _http: Callable[..., _Transport]

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float = 600.0,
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

        def one(index: int) -> Completion | ClientError:
            try:
                return self.generate(prompts[index], **options)
            except ClientError as error:
                return _kept(error, index, return_errors)

        pool = ThreadPoolExecutor(concurrency or _concurrency_for(self.parameters("orchestrator")), "batch")
        try:
            futures = [pool.submit(one, index) for index in range(len(prompts))]
            with tqdm(total=len(prompts), unit="prompt", disable=not progress) as bar:
                for future in as_completed(futures):
                    future.result()
                    bar.update()
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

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
        width = concurrency or _concurrency_for(await self.parameters("orchestrator"))
        results: dict[int, Completion | ClientError] = {}
        unsent = enumerate(prompts)

        async def work() -> None:
            for index, prompt in unsent:
                try:
                    results[index] = await self.generate(prompt, **options)
                except ClientError as error:
                    results[index] = _kept(error, index, return_errors)
                bar.update()

        with tqdm(total=len(prompts), unit="prompt", disable=not progress) as bar:
            workers = [asyncio.create_task(work()) for _ in range(width)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
        return [results[index] for index in range(len(prompts))]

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


def _concurrency_for(parameters: Mapping[str, str]) -> int:
    """Takes the orchestrator's parameters. One request waits for each that runs, so a free place is filled at once."""
    sequences = int(parameters.get("max-sequences", _USUAL_SEQUENCES))
    return sequences + min(sequences, int(parameters.get("max-queue", _USUAL_QUEUE)))


def _kept(error: ClientError, index: int, keep: bool) -> ClientError:
    error.add_note(f"This was prompt {index} of the batch.")
    if not keep:
        raise error
    return error

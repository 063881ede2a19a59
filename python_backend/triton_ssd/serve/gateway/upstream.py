"""The Triton server behind the gateway, and what the gateway must know of its target."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, cast

import msgspec
from tritonclient.grpc import service_pb2

from triton_ssd.api.tensors import CHOICES
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import is_folder_name
from triton_ssd.config.settings import Settings
from triton_ssd.serve.door.limits import Refusal
from triton_ssd.serve.door.link import Link
from triton_ssd.serve.door.offload import convert
from triton_ssd.serve.gateway.errors import from_client
from triton_ssd_client import ClientError, Completion, Options, Prompt, ServerError, UnavailableError
from triton_ssd_client.conversion import from_outputs, to_inputs
from triton_ssd_client.grpc_transport import request_message, response_outputs

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SLACK_SECONDS = 10  # so that the server's own deadline, with its message, comes first


def model_name(settings: Settings) -> str:
    """A folder's place on the disk is no business of clients."""
    target = settings.target
    return settings.served_model_name or (
        Path(target).expanduser().absolute().name if is_folder_name(target) else target
    )


@dataclass(frozen=True)
class Upstream:
    settings: Settings
    link: Link
    defaults: Options
    max_context: int
    request_id: str = ""  # of the client's request that this copy serves, for the log and for Triton's trace
    tenant: str = ""  # of that request's API key
    on_admission: Callable[[int], None] | None = None  # gets the prompt's length once the first request is in the queue
    # The requests that follow a first one, until each has a token. A drain must still admit them.
    held_back: set[object] = field(default_factory=set)

    @classmethod
    def of(cls, settings: Settings, target: Checkpoint, link: Link) -> Self:
        defaults: Options = {"temperature": 1.0}
        if settings.generation_config:
            defaults |= _sampling_of(target)
        return cls(settings, link, defaults, target.context_within(settings.max_context))

    @property
    def model_name(self) -> str:
        return model_name(self.settings)

    async def prompt_alone(self, prompt: Prompt, options: Options) -> Completion:
        """What the server makes of a prompt, without running a model."""
        async with aclosing(self.stream([(prompt, options | {"max_tokens": 0, "min_tokens": None})])) as pieces:
            return Completion.join([piece async for _, piece in pieces])

    async def stream(self, requests: Sequence[tuple[Prompt, Options]]) -> AsyncGenerator[tuple[int, Completion], None]:
        """The pieces of all the answers as they come, by request. An ApiError, or closing this, cancels them all.

        The first goes ahead until it has a token. So a bad request is refused once, and a prompt is prefilled once.
        Then as many are sent as could run, since more would only take the places of others in the queue.
        """
        if self.on_admission:
            (prompt, options), *others = requests
            requests = [(prompt, options | {"return_admission": True}), *others]
        responses: asyncio.Queue[tuple[int, bytes] | Exception] = asyncio.Queue()
        caller, unsent = secrets.token_hex(16), enumerate(requests)
        followers = {(caller, index) for index in range(1, len(requests))}
        has_choices = len(requests) > 1 and requests[0][0] is requests[1][0]
        deadline = asyncio.get_running_loop().time() + self.settings.request_timeout + _SLACK_SECONDS

        async def pump() -> None:
            try:
                for index, request in unsent:
                    message = await self._message(*request, choices=caller if has_choices else "")
                    await self._ask(message, caller, deadline, lambda data, at=index: responses.put_nowait((at, data)))
            except Exception as error:
                responses.put_nowait(error)

        pumps, running = [asyncio.create_task(pump())], len(requests)
        try:
            self.held_back.update(followers)
            while running:
                if isinstance(item := await responses.get(), Exception):
                    raise item
                index, data = item
                piece = await convert(len(data), _piece, data)
                if self.on_admission and not (piece.token_ids or piece.prompt_logprobs or piece.finish_reason):
                    self.on_admission(piece.prompt_tokens)
                    continue
                width = min(len(requests), self.settings.max_sequences)
                pumps += [asyncio.create_task(pump()) for _ in range(len(pumps), width)]
                self.held_back.discard((caller, index))
                running -= bool(piece.finish_reason)
                yield index, piece
                await asyncio.sleep(0)  # Other clients get their turn, however many pieces are waiting.
        except ClientError as error:
            raise from_client(error) from error
        finally:
            self.held_back.difference_update(followers)
            for each in pumps:
                each.cancel()
            await asyncio.wait(pumps)

    async def _message(self, prompt: Prompt, options: Options, choices: str) -> Any:
        """`choices` names an answer that has several, so that preprocessing makes their request once."""
        size = len(msgspec.json.encode((prompt, options)))  # This is many times quicker than the conversion.
        message = await convert(size, lambda: request_message(to_inputs(prompt, self.defaults | options, stream=True)))
        message.id = self.request_id
        if choices:
            message.parameters[CHOICES].string_param = choices
        return message

    async def _ask(self, message: Any, caller: str, deadline: float, take: Callable[..., None]) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                await self.link.infer(message, take, caller=caller, tenant=self.tenant)
        except Refusal as refusal:
            raise UnavailableError(str(refusal)) from refusal
        except TimeoutError as error:
            raise ServerError("the choices together passed the server's --request-timeout") from error


def _piece(response: bytes) -> Completion:
    return from_outputs(response_outputs(service_pb2.ModelStreamInferResponse.FromString(response)))


def _sampling_of(target: Checkpoint) -> Options:
    config = target.read_json("generation_config.json")
    values = {name: config[name] for name in _SAMPLING if config.get(name) is not None}
    return cast(Options, values | ({"temperature": 0.0} if config.get("do_sample") is False else {}))

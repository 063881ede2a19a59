"""The Triton server behind the gateway, and what the gateway must know of its target."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec
from tritonclient.grpc import service_pb2

from triton_ssd.api.tensors import CHOICES
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import is_folder_name
from triton_ssd.config.settings import Settings
from triton_ssd.serve.door.limits import Refusal
from triton_ssd.serve.door.link import Link
from triton_ssd.serve.door.offload import convert
from triton_ssd.serve.gateway.errors import ApiError, from_client
from triton_ssd.serve.gateway.generation import Generation, infer_request
from triton_ssd.serve.gateway.shapes import Json
from triton_ssd_client import ClientError, Completion, ServerError, UnavailableError
from triton_ssd_client.conversion import from_outputs
from triton_ssd_client.grpc_transport import response_outputs

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SLACK_SECONDS = 10  # so that the server's own deadline, with its message, comes first


def model_name(settings: Settings) -> str:
    """A folder's place on the disk is no business of clients."""
    if settings.served_model_name:
        return settings.served_model_name
    return Path(settings.target).expanduser().absolute().name if is_folder_name(settings.target) else settings.target


@dataclass(frozen=True)
class Upstream:
    settings: Settings
    link: Link
    defaults: Json
    max_context: int
    request_id: str = ""  # of the client's request that this copy serves, for the log and for Triton's trace
    tenant: str = ""  # of that request's API key
    on_admission: Callable[[int], None] | None = None  # gets the prompt's length once the first request is in the queue
    # The requests that follow a first one, until each has a token. A drain must still admit them.
    held_back: set[object] = field(default_factory=set)

    @classmethod
    def of(cls, settings: Settings, target: Checkpoint, link: Link) -> Self:
        defaults: Json = {"temperature": 1.0}
        if settings.generation_config:
            config = target.read_json("generation_config.json")
            defaults |= {name: config[name] for name in _SAMPLING if config.get(name) is not None}
            if config.get("do_sample") is False:
                defaults["temperature"] = 0.0
        return cls(settings, link, defaults, target.context_within(settings.max_context))

    @property
    def model_name(self) -> str:
        return model_name(self.settings)

    async def prompt_alone(self, generation: Generation) -> Completion:
        """What the server makes of a prompt, without running a model."""
        inputs = generation.inputs | {"max_tokens": 0, "min_tokens": None}
        async with aclosing(self.stream(replace(generation, inputs=inputs))) as pieces:
            return Completion.join([piece async for _, piece in pieces])

    async def stream(self, generation: Generation) -> AsyncGenerator[tuple[int, Completion], None]:
        """The pieces of all the answers as they come, by request. An ApiError, or closing this, cancels them all.

        The first goes ahead until it has a token. So a bad request is refused once, and a prompt is prefilled once.
        Then as many are sent as could run, since more would only take the places of others in the queue.
        """
        responses: asyncio.Queue[tuple[int, bytes] | Exception] = asyncio.Queue()
        caller = secrets.token_hex(16)
        unsent = iter(range(len(generation)))
        followers = {(caller, index) for index in range(1, len(generation))}
        deadline = asyncio.get_running_loop().time() + self.settings.request_timeout + _SLACK_SECONDS

        async def send(shared: Any) -> None:
            try:
                for index in unsent:
                    request = await self._request(generation, index, shared)
                    await self._ask(request, caller, deadline, lambda data, at=index: responses.put_nowait((at, data)))
            except Exception as error:
                responses.put_nowait(error)

        senders: list[asyncio.Task[None]] = []
        running = len(generation)
        try:
            self.held_back.update(followers)
            shared = await self._shared(generation, caller)
            senders.append(asyncio.create_task(send(shared)))
            while running:
                if isinstance(item := await responses.get(), Exception):
                    raise item
                index, data = item
                piece = await convert(len(data), _piece, data)
                if self.on_admission and not (piece.token_ids or piece.prompt_logprobs or piece.finish_reason):
                    self.on_admission(piece.prompt_tokens)
                    continue
                while len(senders) < min(len(generation), self.settings.max_sequences):
                    senders.append(asyncio.create_task(send(shared)))
                self.held_back.discard((caller, index))
                if piece.finish_reason:
                    running -= 1
                yield index, piece
                await asyncio.sleep(0)  # Other clients get their turn, however many pieces are waiting.
        except ClientError as error:
            raise from_client(error).renamed(generation.places) from error
        except ApiError as error:
            raise error.renamed(generation.places) from error
        finally:
            self.held_back.difference_update(followers)
            for sender in senders:
                sender.cancel()
            if senders:
                await asyncio.wait(senders)

    async def _shared(self, generation: Generation, caller: str) -> Any:
        """The part that all its requests have, which is encoded once."""
        inputs = self.defaults | generation.inputs | {"stream": True}
        shared = await convert(_size(inputs), infer_request, inputs)
        shared.id = self.request_id
        if len(generation.seeds) > 1:  # Preprocessing then makes the request of a prompt's choices once.
            shared.parameters[CHOICES].string_param = caller
        return shared

    async def _request(self, generation: Generation, index: int, shared: Any) -> Any:
        inputs = generation.own_inputs(index)
        if self.on_admission and index == 0:
            inputs["return_admission"] = True
        return await convert(_size(inputs), infer_request, inputs, shared)

    async def _ask(self, request: Any, caller: str, deadline: float, take: Callable[..., None]) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                await self.link.infer(request, take, caller=caller, tenant=self.tenant)
        except Refusal as refusal:
            raise UnavailableError(str(refusal)) from refusal
        except TimeoutError as error:
            raise ServerError("the choices together passed the server's --request-timeout") from error


def _size(inputs: Json) -> int:
    """This is many times quicker than making their tensors."""
    return len(msgspec.json.encode(inputs))


def _piece(response: bytes) -> Completion:
    return from_outputs(response_outputs(service_pb2.ModelStreamInferResponse.FromString(response)))

"""The Triton server behind the gateway, and what the gateway must know of its target."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, cast

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import is_folder_name
from triton_ssd.deploy.ports import local_url
from triton_ssd.deploy.settings import Settings
from triton_ssd.text.chat_format import ChatFormat, read_template
from triton_ssd_client import AsyncClient, Completion, Options, Prompt

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_NO_PLAIN_GRPC = ("--grpc-use-ssl", "--allow-grpc")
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
    url: str
    format: ChatFormat
    defaults: Options
    # The requests that follow a first one, until each has a token. A drain must still admit them.
    held_back: set[object] = field(default_factory=set)

    @classmethod
    def of(cls, settings: Settings, target: Checkpoint, triton_flags: Sequence[str] = ()) -> Self:
        protocol = "http" if any(flag.startswith(_NO_PLAIN_GRPC) for flag in triton_flags) else "grpc"
        chat_format = ChatFormat.of(target, read_template(settings.chat_template), settings.tool_format)
        defaults: Options = {"temperature": 1.0}
        if settings.generation_config:
            defaults |= _sampling_of(target)
        return cls(settings, local_url(settings, protocol), chat_format, defaults)

    async def stream(self, requests: Sequence[tuple[Prompt, Options]]) -> AsyncGenerator[tuple[int, Completion], None]:
        """The pieces of all the answers as they come, by request. An error or closing this cancels them all.

        The first goes ahead until it has a token. So a bad request is refused once, and a prompt is read once.
        """
        pieces: asyncio.Queue[tuple[int, Completion] | Exception] = asyncio.Queue()  # at most the whole answers
        followers = {(pieces, index) for index in range(1, len(requests))}

        async def pump(index: int, prompt: Prompt, options: Options) -> None:
            try:
                async with aclosing(client.stream(prompt, **self.defaults | options)) as answer:
                    async for piece in answer:
                        pieces.put_nowait((index, piece))
            except Exception as error:
                pieces.put_nowait(error)

        # A connection of its own: one that outlived a request would have to notice Triton's restarts.
        timeout = self.settings.request_timeout + _SLACK_SECONDS
        async with AsyncClient(self.url, timeout=timeout, api_key=self.settings.api_key, use_proxy=False) as client:
            pumps = [asyncio.create_task(pump(0, *requests[0]))]
            try:
                self.held_back.update(followers)
                running = len(requests)
                while running:
                    if isinstance(item := await pieces.get(), Exception):
                        raise item
                    pumps += [asyncio.create_task(pump(at, *requests[at])) for at in range(len(pumps), len(requests))]
                    self.held_back.discard((pieces, item[0]))
                    running -= bool(item[1].finish_reason)
                    yield item
            finally:
                self.held_back.difference_update(followers)
                for each in pumps:
                    each.cancel()
                await asyncio.wait(pumps)


def _sampling_of(target: Checkpoint) -> Options:
    config = target.read_json("generation_config.json")
    values = {name: config[name] for name in _SAMPLING if config.get(name) is not None}
    return cast(Options, values | ({"temperature": 0.0} if config.get("do_sample") is False else {}))

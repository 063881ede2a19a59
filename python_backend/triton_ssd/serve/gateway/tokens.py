"""vLLM's `/tokenize` and `/detokenize`. A request for no new tokens ends in the orchestrator, and runs no model."""

from typing import cast

import msgspec
from pydantic import Field

from triton_ssd.api.messages import ChatMessage, Document, Tool
from triton_ssd.serve.gateway.completions.bodies import TokenIds
from triton_ssd.serve.gateway.errors import ApiError, refusal
from triton_ssd.serve.gateway.shapes import BoundedList, Json, JsonBody
from triton_ssd.serve.gateway.upstream import Upstream
from triton_ssd_client import Options, Prompt


class TokenizeBody(JsonBody):
    idle = {"return_token_strs": False}  # noqa: RUF012

    prompt: str | None = None
    messages: BoundedList[ChatMessage] | None = Field(None, min_length=1)
    tools: BoundedList[Tool] = Field(default_factory=list)
    documents: BoundedList[Document] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    tool_choice: str | None = None

    def check(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise refusal("prompt", "give exactly one of prompt and messages")


class DetokenizeBody(JsonBody):
    tokens: TokenIds


class TokenizeAnswer:
    def __init__(self, body: TokenizeBody, upstream: Upstream) -> None:
        self._upstream = upstream
        self._prompt: Prompt = [message.plain() for message in body.messages] if body.messages else body.prompt or ""
        self._options = cast(Options, body.model_dump(exclude={"model", "prompt", "messages"}, exclude_none=True))

    async def whole(self) -> bytes:
        found = await self._upstream.prompt_alone(self._prompt, self._options | {"return_prompt_ids": True})
        tokens = found.prompt_ids
        return msgspec.json.encode(
            {"count": len(tokens), "max_model_len": self._upstream.max_context, "tokens": tokens}
        )


class DetokenizeAnswer:
    def __init__(self, body: DetokenizeBody, upstream: Upstream) -> None:
        self._tokens, self._upstream = body.tokens, upstream

    async def whole(self) -> bytes:
        options: Options = {"exclude_input_in_output": False, "skip_special_tokens": False}
        try:
            text = (await self._upstream.prompt_alone(self._tokens, options)).text if self._tokens else ""
        except ApiError as error:
            raise error.renamed({"prompt": "tokens"}) from error
        return msgspec.json.encode({"prompt": text})

"""vLLM's `/tokenize` and `/detokenize`. A request for no new tokens ends in the orchestrator, and runs no model."""

import msgspec
from pydantic import Field

from triton_ssd.api.messages import ChatMessage, Document, Tool
from triton_ssd.serve.gateway.completions.bodies import TokenIds
from triton_ssd.serve.gateway.errors import refusal
from triton_ssd.serve.gateway.generation import Generation
from triton_ssd.serve.gateway.shapes import BoundedList, Json, JsonBody
from triton_ssd.serve.gateway.upstream import Upstream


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
        prompt: Json = {"text_input": body.prompt}
        if body.messages:
            prompt = {"messages": [message.plain() for message in body.messages]}
        inputs = body.model_dump(exclude={"model", "prompt", "messages"}, exclude_none=True)
        self._generation = Generation([prompt], inputs | {"return_prompt_ids": True})

    async def whole(self) -> bytes:
        tokens = (await self._upstream.prompt_alone(self._generation)).prompt_ids
        return msgspec.json.encode(
            {"count": len(tokens), "max_model_len": self._upstream.max_context, "tokens": tokens}
        )


class DetokenizeAnswer:
    def __init__(self, body: DetokenizeBody, upstream: Upstream) -> None:
        self._tokens, self._upstream = body.tokens, upstream

    async def whole(self) -> bytes:
        inputs = {"exclude_input_in_output": False, "skip_special_tokens": False}
        generation = Generation([{"input_ids": self._tokens}], inputs, places={"prompt": "tokens"})
        text = (await self._upstream.prompt_alone(generation)).text if self._tokens else ""
        return msgspec.json.encode({"prompt": text})

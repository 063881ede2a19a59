"""vLLM's `/tokenize` and `/detokenize`. A request for no new tokens ends in the orchestrator, and runs no model."""

from pydantic import Field

from triton_ssd.api.messages import ChatMessage, Tool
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
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None

    def check(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise refusal("prompt", "give exactly one of prompt and messages")


class DetokenizeBody(JsonBody):
    tokens: TokenIds


async def tokenize(body: TokenizeBody, upstream: Upstream) -> Json:
    prompt: Prompt = [message.plain() for message in body.messages] if body.messages else body.prompt or ""
    options = Options(**body.model_dump(exclude={"model", "prompt", "messages"}, exclude_none=True))  # type: ignore[typeddict-item]
    tokens = (await upstream.prompt_alone(prompt, options | {"return_prompt_ids": True})).prompt_ids
    return {"count": len(tokens), "max_model_len": upstream.max_context, "tokens": tokens}


async def detokenize(body: DetokenizeBody, upstream: Upstream) -> Json:
    options: Options = {"exclude_input_in_output": False, "skip_special_tokens": False}
    try:
        return {"prompt": (await upstream.prompt_alone(body.tokens, options)).text if body.tokens else ""}
    except ApiError as error:
        raise error.renamed({"prompt": "tokens"}) from error

"""What a request's body may hold, and which inputs of the public model that comes to. The model checks their ranges."""

import difflib
import hashlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, create_model
from pydantic_core import from_json

from triton_ssd.api.declaration import traits_of
from triton_ssd.api.inputs import Inputs
from triton_ssd.api.messages import ChatMessage, Closed, Tool
from triton_ssd.pipeline.request import MAX_INT
from triton_ssd.sampling.settings import MAX_LOGPROBS
from triton_ssd.serve.door.structure import check_structure
from triton_ssd.serve.gateway.errors import ApiError, refusal
from triton_ssd.serve.gateway.response_format import ResponseFormat
from triton_ssd.serve.gateway.shapes import BoundedList, Json, Lenient
from triton_ssd_client import Options, Prompt
from triton_ssd_client.tensors import Tensor

MAX_CHOICES = 128
_RANDOM_SEED = -1  # as in vLLM and llama.cpp

# They cannot change the answer. `prediction` only asks for it sooner.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
}
# They can, unless they have this value.
_IDLE: Mapping[str, object] = {"modalities": ["text"], "suffix": "", "best_of": 1, "functions": []}

_JSON_TYPES = {"BYTES": str, "BOOL": bool, "INT32": int, "UINT64": int, "FP32": float}
_Strings = Annotated[BoundedList[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_MaxTokens = Annotated[int, Field(ge=1, le=MAX_INT)]


class _Named(Closed):
    name: str
    # Some clients name a tool by sending it once more. What counts is its entry in `tools`.
    description: object = None
    parameters: object = None
    strict: object = None


class _NamedChoice(Closed):
    type: Literal["function"]
    function: _Named


def _tool_choice(value: object) -> object:
    if isinstance(value, dict):
        return _NamedChoice.model_validate(value)
    if value not in ("auto", "none", "required"):
        raise ValueError("expected auto, none, required or a named function")
    return value


ToolChoice = Annotated[str | _NamedChoice, BeforeValidator(_tool_choice)]


class _StreamOptions(Lenient):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


def _json_type(tensor: Tensor) -> Any:
    element = Json if tensor.json else _JSON_TYPES[tensor.datatype]
    return (BoundedList[element] if tensor.is_list else element) | None  # type: ignore[valid-type]


# The inputs of the public model that are fields here under the same name.
_SHARED: dict[str, Any] = {
    name: (_json_type(each.tensor), None) for name, each in traits_of(Inputs).items() if each.openai
}
_Inputs = create_model("Inputs", __config__=ConfigDict(strict=True), **_SHARED)


class Body(_Inputs):  # type: ignore[misc, valid-type]
    temperature: float | None = Field(None, ge=0, le=2)  # OpenAI's range is narrower than ours.
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: _Strings = Field(default_factory=list)
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    @classmethod
    def parse(cls, data: bytes) -> Self:
        check_structure(data)
        try:
            fields = from_json(data.removeprefix("\N{BYTE ORDER MARK}".encode()), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(HTTPStatus.BAD_REQUEST, f"the body is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise ApiError(HTTPStatus.BAD_REQUEST, "the body must be a JSON object")
        given = {name: value for name, value in fields.items() if value not in (None, _IDLE.get(name))}
        if unknown := given.keys() - cls.model_fields.keys() - _IGNORED:
            raise cls._unsupported(min(unknown)[:60])
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            raise _explain(error.errors()[0]) from error
        if body.stream_options and not body.stream:
            raise refusal("stream_options", "allowed only when stream is true")
        if len(body.prompts) * body.n > MAX_CHOICES:
            raise refusal("n", f"all prompts together may have up to {MAX_CHOICES} choices")
        return cast(Self, body)

    @property
    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def options(self) -> Options:
        options = cast(Options, self.model_dump(include=set(_SHARED), exclude_none=True))
        return options | self.response_format.options() | {"stop_words": self.stop}

    def seed_of(self, choice: int) -> int | None:
        """Hashed, or the second choice of one seed would be the first of the next."""
        if self.seed is None or self.seed == _RANDOM_SEED:
            return None
        if choice == 0:
            return self.seed % 2**64
        return int.from_bytes(hashlib.blake2b(f"{self.seed},{choice}".encode(), digest_size=8).digest())

    @classmethod
    def _unsupported(cls, param: str) -> ApiError:
        close = difflib.get_close_matches(param, cls.model_fields, n=1, cutoff=0.8)
        hint = f"; did you mean {close[0]}?" if close else ""
        return refusal(param, f"not supported by this server{hint}", "unsupported_parameter")


def _explain(problem: Mapping[str, Any]) -> ApiError:
    param = ".".join(f"{part!s:.60}" for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return refusal(param, "not supported by this server", "unsupported_parameter")
    reason = problem["msg"].removeprefix("Value error, ")
    return refusal(param, reason[0].lower() + reason[1:])


class CompletionBody(Body):
    prompt: _Strings = Field(min_length=1)
    max_tokens: _MaxTokens = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False

    @property
    def prompts(self) -> list[Prompt]:
        return [*self.prompt]

    def options(self) -> Options:
        if self.echo and self.logprobs is not None:
            raise refusal("echo", "not supported with logprobs: the prompt's are not computed", "unsupported_parameter")
        return super().options() | {
            "max_tokens": self.max_tokens,
            "return_log_probs": self.logprobs is not None,
            "top_logprobs": self.logprobs,
            "exclude_input_in_output": not self.echo,
        }


class ChatBody(Body):
    messages: BoundedList[ChatMessage] = Field(min_length=1)
    max_tokens: _MaxTokens = MAX_INT
    max_completion_tokens: _MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: BoundedList[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None

    @property
    def prompts(self) -> list[Prompt]:
        return [[message.plain() for message in self.messages]]

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "allowed only when logprobs is true")
        for index, message in enumerate(self.messages):
            if message.role in ("developer", "system", "user") and "content" not in message.model_fields_set:
                raise refusal(f"messages.{index}.content", "missing")
        choice = self.tool_choice
        own: Options = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "return_log_probs": self.logprobs,
            "top_logprobs": self.top_logprobs,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools] or None,
            "tool_choice": choice if isinstance(choice, str) else None,
            "forced_tool": None if isinstance(choice, str) else choice.function.name,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.chat_template_kwargs,
            "allow_reasoning": True,
        }
        return super().options() | own

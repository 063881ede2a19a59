"""What the body of a completion may hold, and which requests to the public model that comes to."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from triton_ssd.api.messages import ChatMessage, Closed, Tool
from triton_ssd.pipeline.request import MAX_INT
from triton_ssd.sampling.settings import MAX_LOGPROBS
from triton_ssd.serve.gateway.completions.response_format import ResponseFormat
from triton_ssd.serve.gateway.errors import ApiError, refusal
from triton_ssd.serve.gateway.shapes import BoundedList, GeneratingBody, Json, Lenient
from triton_ssd.text.answer_parser import AnswerParser
from triton_ssd.text.chat_format import ChatFormat
from triton_ssd_client import Options, Prompt

MAX_CHOICES, MAX_PROMPTS = 128, 2048  # for one prompt; and of all prompts together, with their choices
# They cannot change the answer, or only ask for it sooner, or only a model of OpenAI's knows them.
IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
)
_RANDOM_SEED = -1  # as in vLLM and llama.cpp

TokenIds = Annotated[list[Annotated[int, Field(strict=True, ge=0, le=MAX_INT)]], Field(fail_fast=True)]
_Strings = Annotated[BoundedList[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
_MaxTokens = Annotated[int, Field(ge=1, le=MAX_INT)]
_TEXTS: TypeAdapter[list[str]] = TypeAdapter(BoundedList[Annotated[str, Field(strict=True)]])
_TOKENS: TypeAdapter[list[int]] = TypeAdapter(TokenIds)
_TOKEN_LISTS: TypeAdapter[list[list[int]]] = TypeAdapter(BoundedList[Annotated[TokenIds, Field(min_length=1)]])


def _prompts(sent: object) -> object:
    """A text, token ids, or a list of either."""
    first = sent[0] if isinstance(sent, list) and sent else None
    if isinstance(first, int):
        return [_TOKENS.validate_python(sent)]
    return (_TOKEN_LISTS if isinstance(first, list) else _TEXTS).validate_python(
        [sent] if isinstance(sent, str) else sent
    )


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


class _StructuredOutputs(Lenient):
    """vLLM's newer names for its `guided_` fields."""

    model_config = ConfigDict(extra="forbid")

    regex: str | None = None
    choice: BoundedList[str] | None = None
    json_schema: Json | None = Field(default=None, alias="json")
    json_object: bool = False


class Body(GeneratingBody):
    ignored = IGNORED
    idle = {"modalities": ["text"], "suffix": "", "best_of": 1, "functions": []}  # noqa: RUF012

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: _Strings = Field(default_factory=list)
    stream_options: _StreamOptions | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs | None = None
    guided_json: Json | None = None

    @property
    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def check(self) -> None:
        if self.stream_options and not self.stream:
            raise refusal("stream_options", "allowed only when stream is true")
        if (count := len(self.prompts)) * self.n > MAX_PROMPTS:
            field = "prompt" if count > MAX_PROMPTS else "n"
            raise refusal(
                field, f"{count} prompts with {self.n} choices each are over the limit of {MAX_PROMPTS} in all"
            )

    def requests(self) -> list[tuple[Prompt, Options]]:
        """One for each choice of each prompt."""
        options = self._options()
        return [
            (prompt, options | {"seed": self._seed_of(choice)}) for prompt in self.prompts for choice in range(self.n)
        ]

    def _options(self) -> Options:
        options, structured = self.shared() | {"stop_words": self.stop}, self.structured_outputs or _StructuredOutputs()
        sources: dict[str, Mapping[str, object]] = {
            "response_format": self.response_format.options(),
            "guided_json": {"guided_decoding_guide": self.guided_json},
            "structured_outputs": {
                "guided_regex": structured.regex,
                "guided_choice": structured.choice,
                "guided_decoding_guide": structured.json_schema,
                "guided_decoding_guide_type": "json" if structured.json_object else None,
            },
        }
        for field, inputs in sources.items():
            if any(options.setdefault(name, value) != value for name, value in inputs.items() if value is not None):
                raise refusal(field, "another field gives the answer a different form; send one of the two")
        return cast(Options, options)

    def _seed_of(self, choice: int) -> int | None:
        """Hashed, or the second choice of one seed would be the first of the next."""
        if self.seed is None or self.seed == _RANDOM_SEED:
            return None
        if choice == 0:
            return self.seed % 2**64
        return int.from_bytes(hashlib.blake2b(f"{self.seed},{choice}".encode(), digest_size=8).digest())


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)] = Field(min_length=1)
    max_tokens: int = Field(16, ge=0, le=MAX_INT)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False

    @property
    def prompts(self) -> list[Prompt]:
        return self.prompt

    def _options(self) -> Options:
        return super()._options() | {
            "max_tokens": self.max_tokens,
            "return_log_probs": self.logprobs is not None,
            "return_prompt_log_probs": (self.echo and self.logprobs is not None) or None,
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

    def parser(self, chat_format: ChatFormat, separate_reasoning: bool) -> AnswerParser:
        """A thought would spoil an answer that has a form, and may spell out a call that is none."""
        formed = any(name.startswith("guided_") for name in self._options())
        apart = separate_reasoning or self.may_call or formed
        return AnswerParser(chat_format.thinks and apart, chat_format.calls if self.may_call else None)

    def _options(self) -> Options:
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
        return super()._options() | own


class TranslatedBody(GeneratingBody):
    """Of another API for chats. It becomes a chat completion, so one conversation gives the same tokens in each."""

    names: ClassVar[Mapping[str, str]]  # its own for the fields of that

    chat_template_kwargs: Json | None = None

    def as_chat(self) -> ChatBody:
        own = {name: value for name, value in self._chat_fields().items() if value is not None}
        extras = {"seed": self.seed, "chat_template_kwargs": self.chat_template_kwargs}
        try:
            return ChatBody.of(self.shared() | extras | own)
        except ApiError as error:
            raise error.renamed(self.names) from error

    def _chat_fields(self) -> Json:
        raise NotImplementedError

"""What the body of a completion may hold, and which requests to the public model that comes to."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, StrictStr, TypeAdapter

from triton_ssd.api.inputs import MAX_PREDICTION_CHARS
from triton_ssd.api.json_reader import read_json
from triton_ssd.api.messages import ChatMessage, Closed, Document, Text, Tool
from triton_ssd.ranges import MAX_INT, NATURAL, POSITIVE
from triton_ssd.sampling.settings import LOGPROBS_RANGE
from triton_ssd.serve.gateway.completions.response_format import ResponseFormat
from triton_ssd.serve.gateway.errors import refusal, unsupported
from triton_ssd.serve.gateway.generation import Generation
from triton_ssd.serve.gateway.shapes import BoundedList, GeneratingBody, Json, Lenient, TextAsPart, text_as

MAX_CHOICES = 128  # of one prompt
MAX_PROMPTS = 2048  # Each choice counts as one.
# They cannot change the answer, or only ask for it sooner, or only a model of OpenAI's knows them.
IGNORED = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
)
# vLLM's. They concern beams, media, slow tokenizers, routing, or how it batches chunks and which library it masks with.
_IGNORED_OF_VLLM = (
    *("length_penalty", "early_stopping", "mm_processor_kwargs", "media_io_kwargs", "spaces_between_special_tokens"),
    *("session_id", "stream_interval", "guided_decoding_backend"),
)
_ANY_LAYOUT = "a schema allows any layout of its JSON; use guided_regex for a fixed one"
_NO_GRAMMARS = "use response_format for JSON, guided_regex or guided_choice for a pattern, or tools for calls"
_NO_PROCESSORS = "use logit_bias, bad_words or allowed_token_ids"
_REASONS = {
    "best_of": "use n with logprobs, and pick the best choice",
    "use_beam_search": "use n with logprobs, and pick the best choice",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "suffix": "write the model's own tokens for filling in the middle into prompt",
    "echo": "use return_token_ids for a chat's prompt, or echo on /v1/completions",
    "return_prompt_text": "use return_token_ids, and /detokenize for the text",
    "chat_template": "use chat_template_kwargs, or serve with --chat-template",
    "documents": "send a chat, or write them into prompt",
    "kv_transfer_params": "send the whole request to one server, which does both prefill and decoding",
    "prompt_embeds": "send a text or token ids in prompt",
    "logprob_token_ids": "use top_logprobs, or score each token with prompt_logprobs",
    "repetition_detection": "use repetition_penalty, frequency_penalty or max_tokens",
    "logits_processors": _NO_PROCESSORS,
    "vllm_xargs": _NO_PROCESSORS,
    "guided_grammar": _NO_GRAMMARS,
    "structural_tag": _NO_GRAMMARS,
    "guided_whitespace_pattern": _ANY_LAYOUT,
}
_RANDOM_SEED = -1  # as in vLLM and llama.cpp

TokenIds = Annotated[list[Annotated[int, Field(strict=True, **NATURAL.bounds)]], Field(fail_fast=True)]
_TopLogprobs = Annotated[int, Field(**LOGPROBS_RANGE.bounds)]
_MaxTokens = Annotated[int, Field(**POSITIVE.bounds)]
_Schema = Annotated[
    Json, BeforeValidator(lambda sent: read_json(sent, last_key_wins=True) if isinstance(sent, str) else sent)
]
_TEXTS: TypeAdapter[list[str]] = TypeAdapter(Annotated[BoundedList[StrictStr], text_as(str)])
_TOKENS: TypeAdapter[list[int]] = TypeAdapter(TokenIds)
_TOKEN_LISTS: TypeAdapter[list[list[int]]] = TypeAdapter(BoundedList[Annotated[TokenIds, Field(min_length=1)]])


def _prompts(sent: object) -> object:
    """A text, token ids, or a list of either."""
    first = sent[0] if isinstance(sent, list) and sent else None
    if isinstance(first, int):
        return [_TOKENS.validate_python(sent)]
    return (_TOKEN_LISTS if isinstance(first, list) else _TEXTS).validate_python(sent)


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


class _PredictedPart(Closed):
    type: Literal["text"]
    text: Text


class _Prediction(Closed):
    type: Literal["content"] = "content"
    content: Annotated[BoundedList[_PredictedPart], TextAsPart] = Field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)


class _StreamOptions(Lenient):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _StructuredOutputs(Lenient):
    """vLLM's newer names for its `guided_` fields."""

    model_config = ConfigDict(extra="forbid")

    regex: str | None = None
    choice: BoundedList[str] | None = None
    json_schema: _Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    disable_fallback: bool = False  # There is no other library to fall back on.
    grammar: object = None
    structural_tag: object = None
    whitespace_pattern: object = None
    disable_any_whitespace: object = None
    disable_additional_properties: object = None

    def options(self) -> Json:
        refused = {
            **dict.fromkeys(("grammar", "structural_tag"), _NO_GRAMMARS),
            **dict.fromkeys(("whitespace_pattern", "disable_any_whitespace"), _ANY_LAYOUT),
            "disable_additional_properties": "set additionalProperties to false in the schema",
        }
        for name, reason in refused.items():
            if getattr(self, name) not in (None, False):
                raise unsupported(f"structured_outputs.{name}", reason)
        options = {
            "guided_regex": self.regex,
            "guided_choice": self.choice,
            "guided_decoding_guide": self.json_schema,
            "guided_decoding_guide_type": "json" if self.json_object else None,
        }
        if all(value is None for value in options.values()):
            raise refusal("structured_outputs", "expected one of json, json_object, regex and choice")
        return options


class Body(GeneratingBody):
    ignored = (*IGNORED, *_IGNORED_OF_VLLM)
    idle: ClassVar[Mapping[str, object]] = {
        "modalities": ["text"],
        "suffix": "",
        "best_of": 1,
        "functions": [],
        "logits_processors": [],
        "documents": [],
        "vllm_xargs": {},
        **dict.fromkeys(("use_beam_search", "echo", "return_prompt_text", "watermarking"), False),
    }
    reasons = _REASONS

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[BoundedList[str], text_as(str)] = Field(default_factory=list)
    stream_options: _StreamOptions | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs | None = None
    guided_json: _Schema | None = None
    prediction: _Prediction = _Prediction()
    prompt_logprobs: _TopLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    include_stop_str_in_output: bool | None = None
    request_id: str = Field("", max_length=256)

    @property
    def prompts(self) -> list[Json]:
        """Each as the input of the public model that takes it."""
        raise NotImplementedError

    def check(self) -> None:
        if self.stream_options and not self.stream:
            raise refusal("stream_options", "allowed only when stream is true")
        if self.prompt_logprobs is not None and self.stream:
            raise refusal("prompt_logprobs", "allowed only when stream is false")
        if (count := len(self.prompts)) * self.n > MAX_PROMPTS:
            field = "prompt" if count > MAX_PROMPTS else "n"
            raise refusal(
                field, f"{count} prompts with {self.n} choices each are over the limit of {MAX_PROMPTS} in all"
            )
        if count > 1 and count * len(self.prediction.text) > MAX_PREDICTION_CHARS:  # Each prompt gets it tokenized.
            cause = f"it counts once for each of the {count} prompts, which is over {MAX_PREDICTION_CHARS} characters"
            raise refusal("prediction", cause)

    def generation(self) -> Generation:
        seeds = [self._seed_of(choice) for choice in range(self.n)]
        return Generation(self.prompts, self._inputs(), seeds, self._sent_names())

    def _sent_names(self) -> dict[str, str]:
        """The fields that were sent in place of those which the model's refusals name."""
        names = {"echo": "prompt_logprobs"} if self.prompt_logprobs is not None else {}
        if self.guided_json is not None:
            names["response_format"] = "guided_json"
        if self.structured_outputs:
            within = {"response_format": "json", "guided_regex": "regex", "guided_choice": "choice"}
            names |= {name: f"structured_outputs.{own}" for name, own in within.items()}
        return names

    def _inputs(self) -> Json:
        own = {
            "stop_words": self.stop,
            "prediction": self.prediction.text or None,
            "return_prompt_ids": self.return_token_ids or None,
        }
        return self.shared() | self._form() | own

    def _form(self) -> Json:
        """The inputs that give the answer's text a form."""
        options = self.model_dump(include={"guided_regex", "guided_choice"}, exclude_none=True)
        sources: dict[str, Mapping[str, object]] = {
            "response_format": self.response_format.options(),
            "guided_json": {"guided_decoding_guide": self.guided_json},
            "structured_outputs": self.structured_outputs.options() if self.structured_outputs else {},
        }
        for field, inputs in sources.items():
            if any(options.setdefault(name, value) != value for name, value in inputs.items() if value is not None):
                raise refusal(field, "another field gives the answer a different form; send one of the two")
        return options

    def _scoring(self, top: int | None, scores_prompt: bool = False) -> Json:
        """`top` is None if the answer needs no logprobs. The model lists as many tokens for the prompt as for it."""
        tops = [each for each in (top, self.prompt_logprobs) if each is not None]
        inputs = {"return_log_probs": bool(tops), "top_logprobs": max(tops, default=None)}
        if scores_prompt or self.prompt_logprobs is not None:
            inputs |= {"return_prompt_log_probs": True, "split_prompt_log_probs": True}
        return inputs

    def _seed_of(self, choice: int) -> int | None:
        """Further seeds are hashes, or the second choice of one seed would be the first of the next."""
        if self.seed is None or self.seed == _RANDOM_SEED:
            return None
        if choice == 0:
            return self.seed % 2**64
        return int.from_bytes(hashlib.blake2b(f"{self.seed},{choice}".encode(), digest_size=8).digest())


class CompletionBody(Body):
    prompt: Annotated[list[Any], BeforeValidator(_prompts)] = Field(min_length=1)
    max_tokens: Annotated[int, Field(**NATURAL.bounds)] = 16
    logprobs: _TopLogprobs | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Json]:
        return [{"text_input" if isinstance(each, str) else "input_ids": each} for each in self.prompt]

    def _inputs(self) -> Json:
        own = {"max_tokens": self.max_tokens, "exclude_input_in_output": not self.echo}
        return super()._inputs() | own | self._scoring(self.logprobs, self.echo and self.logprobs is not None)


class ChatBody(Body):
    messages: BoundedList[ChatMessage] = Field(min_length=1)
    max_tokens: _MaxTokens = MAX_INT
    max_completion_tokens: _MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: BoundedList[Tool] = Field(default_factory=list)
    tool_choice: Annotated[str | _NamedChoice, BeforeValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool | None = None
    documents: BoundedList[Document] | None = None
    chat_template_kwargs: Json | None = None
    include_reasoning: bool = True

    @property
    def prompts(self) -> list[Json]:
        return [{"messages": [message.plain() for message in self.messages]}]

    @property
    def needs_thought_apart(self) -> bool:
        """A thought would spoil an answer that has a form, and may spell out a call that is none."""
        may_call = bool(self.tools) and self.tool_choice != "none"
        return may_call or bool(self._form()) or not self.include_reasoning

    def _inputs(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "allowed only when logprobs is true")
        choice = self.tool_choice
        own = {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools] or None,
            "tool_choice": choice if isinstance(choice, str) else None,
            "forced_tool": None if isinstance(choice, str) else choice.function.name,
            "parallel_tool_calls": self.parallel_tool_calls,
            "documents": self.documents,
            "chat_template_kwargs": self.chat_template_kwargs,
            "allow_reasoning": True,
            "return_parts": True,
        }
        return super()._inputs() | own | self._scoring(self.top_logprobs if self.logprobs else None)

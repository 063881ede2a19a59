"""What the public model's inputs may hold. Each refusal starts with the input's name and says what is allowed."""

import difflib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, ValidationError
from pydantic_core import from_json
from typing_extensions import TypedDict

from triton_ssd.backend.chat_inputs import MAX_INPUT_BYTES, JsonObject, Message, Tool, ToolName
from triton_ssd.deploy.value_types import AnyCase, Number, Real
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import (
    MAX_BAD_WORDS,
    MAX_BIASED_TOKENS,
    MAX_INT,
    MAX_STOP_TOKENS,
    MAX_STOP_WORD_CHARS,
    MAX_STOP_WORDS,
)
from triton_ssd.sampling.settings import (
    MAX_BIAS,
    MAX_CACHE_SALT_CHARS,
    MAX_LOGPROBS,
    MAX_PENALTY,
    MAX_REPETITION_PENALTY,
)
from triton_ssd.speculation.fallback import Fallback
from triton_ssd.speculation.messages import MAX_BRANCHES, MAX_LOOKAHEAD, Mode
from triton_ssd.speculation.ngram import LONGEST_MATCH
from triton_ssd.speculation.spread import Spread
from triton_ssd_client.tensors import JSON_INPUTS

MAX_MESSAGES = 4096
MAX_WORDS = MAX_BAD_WORDS // 2  # to ban, each in two forms, or to bias
MAX_WORD_CHARS = 128
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 2**19

_FREE_JSON_INPUTS = ("tools", "guided_decoding_guide", "chat_template_kwargs")  # They may hold any JSON somewhere.
_LIMITS = dict.fromkeys(_FREE_JSON_INPUTS, MAX_SCHEMA_BYTES)
_BIAS_RANGE = f"from {-MAX_BIAS:g} to {MAX_BIAS:g}"


class _Speculation(TypedDict, total=False):
    confidence: Annotated[Real, Field(ge=0, le=1)]
    branches: Annotated[Number, Field(ge=1, le=MAX_BRANCHES)]
    spread: Annotated[Spread, AnyCase]
    fallback: Annotated[Fallback, AnyCase]
    long_match: Annotated[Number, Field(ge=0, le=LONGEST_MATCH)]


_StopWord = Annotated[str, Field(max_length=MAX_STOP_WORD_CHARS)]
_Word = Annotated[str, Field(max_length=MAX_WORD_CHARS)]
_Bias = Annotated[StrictFloat, Field(ge=-MAX_BIAS, le=MAX_BIAS)]
_TokenName = Annotated[str, Field(pattern="^(0|-?[1-9][0-9]{0,9})$")]  # One id has one spelling.


def _integer(default: int | None, low: int, high: int = MAX_INT) -> Any:
    return Field(default, ge=low, le=high, description=f"an integer from {low} to {high}")


def _real(default: float | None, low: float, high: float) -> Any:
    return Field(default, ge=low, le=high, description=f"a number from {low:g} to {high:g}")


def _flag(default: bool | None) -> Any:
    return Field(default, description="true or false")


def _list(count: int, elements: str) -> Any:
    return Field([], max_length=count, fail_fast=True, description=f"up to {count} {elements}")


class Inputs(BaseModel):
    """A field's description completes "expected ..."."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    text_input: str | None = Field(None, description="text")
    messages: list[Message] | None = Field(
        None,
        min_length=1,
        max_length=MAX_MESSAGES,
        fail_fast=True,
        description=f"a JSON list of 1 to {MAX_MESSAGES} objects, each with a role (system, user, assistant or tool), "
        "a content of valid Unicode, and perhaps name, reasoning_content, tool_calls or tool_call_id",
    )
    chat_template_kwargs: JsonObject = Field({}, description="a JSON object")
    tools: list[Tool] = _list(MAX_TOOLS, "functions in OpenAI's format, each named with up to 128 of a-zA-Z0-9_.:-")
    tool_choice: Literal["auto", "none", "required"] = Field("auto", description="'auto', 'none' or 'required'")
    forced_tool: ToolName | None = Field(None, description="the name of one of the tools")
    parallel_tool_calls: bool = _flag(True)
    allow_reasoning: bool = _flag(False)
    guided_decoding_guide_type: Literal["", "json", "json_schema"] = Field("", description="'json' or 'json_schema'")
    guided_decoding_guide: JsonObject | None = Field(None, description="a JSON schema that is an object")
    max_tokens: Number | None = _integer(None, 1)
    min_tokens: Number = _integer(0, 0)
    ignore_eos: bool = _flag(False)
    stop_words: list[_StopWord] = _list(MAX_STOP_WORDS, f"strings of up to {MAX_STOP_WORD_CHARS} characters")
    stop_token_ids: list[int] = _list(MAX_STOP_TOKENS, "token ids")
    stream: bool = _flag(False)
    temperature: float | None = Field(None, ge=0, lt=1e39, description="a finite number of at least 0")
    top_k: Number = _integer(0, -1)
    top_p: float = _real(1.0, 0, 1)
    min_p: float = _real(0.0, 0, 1)
    seed: Number | None = _integer(None, 0, 2**64 - 1)
    repetition_penalty: float = Field(
        1.0, gt=0, le=MAX_REPETITION_PENALTY, description=f"a number above 0 and up to {MAX_REPETITION_PENALTY:g}"
    )
    presence_penalty: float = _real(0.0, -MAX_PENALTY, MAX_PENALTY)
    frequency_penalty: float = _real(0.0, -MAX_PENALTY, MAX_PENALTY)
    bad_words: list[_Word] = _list(MAX_WORDS, f"strings of up to {MAX_WORD_CHARS} characters")
    logit_bias: dict[_TokenName, _Bias] = Field(
        {},
        max_length=MAX_BIASED_TOKENS,
        description=f"a JSON object of up to {MAX_BIASED_TOKENS} token ids, with biases {_BIAS_RANGE}",
    )
    embedding_bias_words: list[_Word] = _list(MAX_WORDS, f"strings of up to {MAX_WORD_CHARS} characters")
    embedding_bias_weights: list[_Bias] = _list(MAX_WORDS, f"numbers {_BIAS_RANGE}")
    return_log_probs: bool | None = _flag(None)
    top_logprobs: Number = _integer(0, 0, MAX_LOGPROBS)
    return_timeline: bool = _flag(False)
    exclude_input_in_output: bool = _flag(True)
    cache_salt: str = Field("", max_length=MAX_CACHE_SALT_CHARS, description=f"up to {MAX_CACHE_SALT_CHARS} characters")
    mode: Annotated[Mode, AnyCase] | None = Field(None, description="'auto', 'ar', 'sd' or 'ssd'")
    num_draft_tokens: Number | None = _integer(None, 1, MAX_LOOKAHEAD)
    speculation: _Speculation = Field(
        _Speculation(),
        description=f"a JSON object with any of confidence (0 to 1), branches (1 to {MAX_BRANCHES}), spread "
        f"({', '.join(Spread)}), fallback ({', '.join(Fallback)}) and long_match (0 to {LONGEST_MATCH})",
    )

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        decoded = {name: _decoded(name, value) for name, value in values.items()}
        try:
            inputs = cls.model_validate({name: value for name, value in decoded.items() if value is not None})
        except ValidationError as error:
            raise RequestError(_explain(error.errors()[0])) from error
        inputs._check_agreement()
        inputs._check_tools()
        inputs._check_guide()
        return inputs

    @property
    def prompt_name(self) -> str:
        return "messages" if self.messages else "text_input"

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def guided_by(self) -> str:
        """The input that gives the answer a grammar, if one does."""
        if self.guided_decoding_guide_type or self.guided_decoding_guide is not None:
            return "guided_decoding_guide"
        return "tools" if self.offered_tools else ""

    def _check_tools(self) -> None:
        names = [tool["function"]["name"] for tool in self.tools]
        if not self.messages and (names or self.chat_template_kwargs):
            raise RequestError(f"{'tools' if names else 'chat_template_kwargs'}: expected messages, not text_input")
        if twice := [name for name in names if names.count(name) > 1]:
            raise RequestError(f"tools: two are named {twice[0]}")
        if self.tool_choice == "required" and not names:
            raise RequestError("tool_choice: a call is required, but there are no tools")
        if self.forced_tool and self.forced_tool not in names:
            raise RequestError(f"forced_tool: none of the tools is named {self.forced_tool}")

    def _check_guide(self) -> None:
        kind, schema = self.guided_decoding_guide_type, self.guided_decoding_guide
        if kind and (kind == "json_schema") != (schema is not None):
            raise RequestError(f"guided_decoding_guide: expected {'none' if schema is not None else 'one'} for {kind}")
        for name in ("ignore_eos", "min_tokens"):
            if self.guided_by and getattr(self, name):
                raise RequestError(
                    f"{name}: not with a schema or tools, whose grammar decides where the answer may end"
                )

    def _check_agreement(self) -> None:
        if (self.text_input is None) == (self.messages is None):
            raise RequestError("text_input: give exactly one of text_input and messages")
        if self.max_tokens and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens: expected at most max_tokens ({self.max_tokens}), not {self.min_tokens}")
        if self.top_logprobs and self.return_log_probs is False:
            raise RequestError("top_logprobs: expected 0, since return_log_probs is false")
        words, weights = self.embedding_bias_words, self.embedding_bias_weights
        if len(words) != len(weights) and (any(words) or weights):
            raise RequestError(
                f"embedding_bias_weights: expected one for each of embedding_bias_words ({len(words)}), "
                f"not {len(weights)}"
            )


def _decoded(name: str, value: object) -> object:
    """Text for bytes, and what it holds for JSON. None for JSON that is left blank."""
    if isinstance(value, list):
        return [_decoded(name, element) for element in value]
    if isinstance(value, str):  # a request parameter
        value = value.encode(errors="surrogatepass")
    if not isinstance(value, bytes):
        return value
    if len(value) > (limit := _LIMITS.get(name, MAX_INPUT_BYTES)):
        raise RequestError(f"{name}: {len(value)} bytes is over the limit of {limit}")
    try:
        text = value.decode()
    except UnicodeDecodeError as error:
        raise RequestError(f"{name}: not valid UTF-8 at byte {error.start}") from error
    return _from_json(name, text) if name in JSON_INPUTS else text


def _from_json(name: str, text: str) -> object:
    try:
        text = text.removeprefix("\N{BYTE ORDER MARK}") or "null"
        if name in _FREE_JSON_INPUTS:
            from_json(text, allow_inf_nan=False)  # which refuses what no field would: NaN, lone surrogates, great depth
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError as error:
        raise RequestError(f"{name}: invalid JSON: it is nested too deeply") from error
    except ValueError as error:
        raise RequestError(f"{name}: invalid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Parsers disagree on which of two values counts, so a filter in front of us may have seen the other."""
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.60} occurs twice")
        found[key] = value
    return found


def _explain(problem: Mapping[str, Any]) -> str:
    name, *within = problem["loc"]
    place = ".".join(f"{part!r:.60}".strip("'") for part in problem["loc"] if part != "[key]")
    if name not in Inputs.model_fields:
        longer = [known for known in Inputs.model_fields if known.startswith(f"{place}_")]  # such as for OpenAI's stop
        close = longer or difflib.get_close_matches(place, Inputs.model_fields, n=1)
        return f"{place}: no such input; did you mean {close[0]}?" if close else f"{place}: no such input"
    expected = f"expected {Inputs.model_fields[name].description}"
    if within and problem["type"] in ("missing", "extra_forbidden"):
        return f"{place}: {'missing' if problem['type'] == 'missing' else 'unknown'}; {expected}"
    found = problem["input"]
    return f"{place}: {expected}, not {f'{len(found)} items' if isinstance(found, list | dict) else _short(found)}"


def _short(value: object) -> str:
    if isinstance(value, str) and len(value) > 40:
        return f"{value[:40]!r}... ({len(value)} characters)"
    return f"{value:.7g}" if isinstance(value, float) else f"{value!r:.60}"

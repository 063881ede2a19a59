"""The public model's inputs: what each may hold, its default and its meaning."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, JsonValue, StrictBool, StrictFloat
from typing_extensions import TypedDict

from triton_ssd.api.declaration import (
    INTEGER,
    JSON_LIST,
    JSON_OBJECT,
    REAL,
    TEXT,
    Declared,
    declare,
    flag,
    integer,
    one_of,
    parse,
    real,
    some,
    text,
    traits_of,
    up_to,
)
from triton_ssd.api.messages import MAX_NAME_CHARS, Document, PlainMessage, PlainTool, ToolName
from triton_ssd.api.values import AnyCase, NullsLeftOut, Number, Real
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import (
    DEFAULT_MAX_TOKENS,
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORD_TOKENS,
    MAX_BAD_WORDS,
    MAX_BIASED_TOKENS,
    MAX_PROMPT_TOKENS,
    MAX_SCORES,
    MAX_STOP_TOKENS,
    MAX_STOP_WORD_CHARS,
    MAX_STOP_WORDS,
    MAX_UNSPLIT_SCORES,
)
from triton_ssd.ranges import MAX_INT, NATURAL, NATURAL_OR_OFF, UNIT, Range
from triton_ssd.sampling.settings import (
    BIAS_RANGE,
    LOGPROBS_RANGE,
    MAX_CACHE_SALT_CHARS,
    PENALTY_RANGE,
    REPETITION_PENALTY_RANGE,
    SEED_RANGE,
    TEMPERATURE_RANGE,
)
from triton_ssd.speculation.config import (
    BRANCHES_RANGE,
    LONG_MATCH_RANGE,
    LOOKAHEAD_RANGE,
    Fallback,
    Mode,
    ProposalShape,
    Spread,
)

MAX_MESSAGES = 4096
MAX_WORDS = MAX_BAD_WORDS // 2  # to ban, each in two forms, or to bias
MAX_WORD_CHARS = 128
MAX_TOOLS = 512
MAX_DOCUMENTS = 1024
MAX_REGEX_CHARS = 2**14
MAX_PREDICTION_CHARS = 2**19

_CHOICES = f"strings of 1 to {MAX_STOP_WORD_CHARS} characters"
_WORDS = f"strings of up to {MAX_WORD_CHARS} characters"


class _Speculation(TypedDict, total=False):
    proposal: Annotated[ProposalShape, AnyCase]
    confidence: Annotated[Real, Field(**UNIT.bounds)]
    branches: Annotated[Number, Field(**BRANCHES_RANGE.bounds)]
    spread: Annotated[Spread, AnyCase]
    fallback: Annotated[Fallback, AnyCase]
    long_match: Annotated[Number, Field(**LONG_MATCH_RANGE.bounds)]
    fast_forward: StrictBool
    guesses: StrictBool


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)

JsonObject = dict[str, JsonValue]
_Side = Literal["left", "right"]
_GuideType = Literal["", "json", "json_schema"]
_ToolChoice = Literal["auto", "none", "required"]
_StopWord = Annotated[str, Field(max_length=MAX_STOP_WORD_CHARS)]
_Word = Annotated[str, Field(max_length=MAX_WORD_CHARS)]
_Choice = Annotated[str, Field(min_length=1, max_length=MAX_STOP_WORD_CHARS)]
_Bias = Annotated[StrictFloat, Field(**BIAS_RANGE.bounds)]
_TokenName = Annotated[str, Field(pattern="^(0|-?[1-9][0-9]{0,9})$")]  # One id has one spelling.


class PromptInputs(Declared):
    text_input: str | None = declare(
        TEXT, None, "text", "The prompt, with no chat template. It must be shorter than the context.", is_prompt=True
    )
    input_ids: list[int] = up_to(MAX_PROMPT_TOKENS, INTEGER, "token ids", "The prompt as tokens. Nothing is added.")
    add_special_tokens: bool | None = flag(
        None, "Adds BOS and the like. By default `text_input` gets them, and a chat follows its template.", openai=True
    )
    messages: list[PlainMessage] | None = declare(
        JSON_LIST,
        None,
        f"a JSON list of 1 to {MAX_MESSAGES} objects, each with a role (system, user, assistant or tool), "
        "a content of valid Unicode, and perhaps name, reasoning_content, tool_calls, tool_call_id or prefix",
        "The prompt as a chat in OpenAI's format. Special tokens that are spelt here, or in `tools`, `documents` or "
        "`chat_template_kwargs`, stay text.",
        min_length=1,
        max_length=MAX_MESSAGES,
        fail_fast=True,
        is_prompt=True,
    )
    documents: list[Document] = up_to(
        MAX_DOCUMENTS,
        JSON_LIST,
        "objects whose values are strings or integers, such as a title and a text",
        "A JSON list of documents for the chat template.",
        is_prompt=True,
    )
    chat_template_kwargs: JsonObject = declare(
        JSON_OBJECT,
        {},
        "a JSON object",
        "Template variables, on top of the server's. Names of Transformers' arguments and special tokens are refused.",
        holds_any_json=True,
    )
    add_generation_prompt: bool | None = flag(None, "If false, no assistant's turn is opened.", openai=True)
    continue_final_message: bool = flag(False, "Continues the last message, which is the assistant's.", openai=True)
    reasoning_effort: Effort | None = one_of(Effort, None, "How hard the model thinks. `none` is off.", openai=True)
    thinking_token_budget: Number | None = integer(
        None, NATURAL_OR_OFF, "Closes a thought after so many tokens. -1 is off.", openai=True
    )
    truncate_prompt_tokens: Number | None = integer(
        None, NATURAL_OR_OFF, "Cuts the prompt to so many tokens, not 0. -1 leaves room for `max_tokens`.", openai=True
    )
    truncation_side: _Side = one_of(_Side, "left", "The side that is cut.", openai=True)
    cache_salt: str = text(
        MAX_CACHE_SALT_CHARS,
        "Only requests with the same salt and API key share cached prefixes and earlier answers. Give each user of a "
        "shared key a salt, so that timing and `stats` reveal nothing of the others.",
        openai=True,
    )


class StructureInputs(Declared):
    guided_decoding_guide: JsonObject | None = declare(
        JSON_OBJECT, None, "a JSON schema that is an object", "The answer fits it.", holds_any_json=True, guides=True
    )
    guided_decoding_guide_type: _GuideType = one_of(
        _GuideType, "", "`json` is any object. `json_schema` needs a schema.", guides=True
    )
    guided_decoding_strict: bool | None = flag(
        None,
        "A constraint that cannot be enforced is refused if true, and dropped if false. "
        "By default, an answer that breaks it ends in an error.",
    )
    guided_regex: str | None = declare(
        TEXT,
        None,
        f"a regular expression of 1 to {MAX_REGEX_CHARS} characters",
        "The whole answer matches it. The syntax is Rust's, with no lookaround or backreferences.",
        min_length=1,
        max_length=MAX_REGEX_CHARS,
        openai=True,
        guides=True,
    )
    guided_choice: list[_Choice] | None = some(
        MAX_WORDS, TEXT, _CHOICES, "The answer is one of them.", openai=True, guides=True
    )
    tools: list[PlainTool] = up_to(
        MAX_TOOLS,
        JSON_LIST,
        f"functions in OpenAI's format, each named with up to {MAX_NAME_CHARS} of a-zA-Z0-9_.:-",
        "A JSON list of what the model may call in a chat.",
        holds_any_json=True,
        guides=True,
    )
    tool_choice: _ToolChoice = one_of(_ToolChoice, "auto", "The model may, must not or must call one.")
    forced_tool: ToolName | None = declare(TEXT, None, "the name of one of the tools", "The model must call this one.")
    parallel_tool_calls: bool = flag(True, "Allows several calls in an answer.")
    allow_reasoning: bool = flag(False, "The answer may start with a thought, also before JSON or calls.")


class StoppingInputs(Declared):
    max_tokens: Number | None = integer(
        None,
        NATURAL,
        f"By default {DEFAULT_MAX_TOKENS} or `min_tokens`, whichever is more, and unlimited if the answer may think. "
        f"{MAX_INT} is all that the context and the KV memory hold. 0 only scores or tokenizes the prompt.",
    )
    min_tokens: Number = integer(
        0, NATURAL, "No end token or stop ends the answer sooner. At most `max_tokens`.", openai=True
    )
    ignore_eos: bool = flag(False, "Goes on past the model's own end tokens.", openai=True)
    stop_token_ids: list[int] = up_to(
        MAX_STOP_TOKENS, INTEGER, "token ids", "Further end tokens, also under `ignore_eos`.", openai=True
    )
    stop_words: list[_StopWord] = up_to(
        MAX_STOP_WORDS,
        TEXT,
        f"strings of up to {MAX_STOP_WORD_CHARS} characters",
        "The text ends before the first match. The ids end with the token that completes it.",
    )
    include_stop_str_in_output: bool = flag(False, "Keeps the stop string or stop token in the text.", openai=True)


class SamplingInputs(Declared):
    """These apply in the order in which they stand here."""

    logit_bias: dict[_TokenName, _Bias] = declare(
        JSON_OBJECT,
        {},
        f"a JSON object of up to {MAX_BIASED_TOKENS} token ids, with biases {BIAS_RANGE}",
        'Added to the logits, as in `{"42": -5}`.',
        max_length=MAX_BIASED_TOKENS,
        openai=True,
    )
    embedding_bias_words: list[_Word] = up_to(MAX_WORDS, TEXT, _WORDS, "Each token of a word gets its weight as bias.")
    embedding_bias_weights: list[_Bias] = up_to(
        MAX_WORDS, REAL, f"numbers {BIAS_RANGE}", "One for each word. A token's biases add up, within this range."
    )
    bad_words: list[_Word] = up_to(
        MAX_WORDS,
        TEXT,
        _WORDS,
        f"Bans each word's tokens (up to {MAX_BAD_WORD_TOKENS}) in a row, with and without a leading space. "
        "Other tokens can still spell it.",
        openai=True,
    )
    allowed_token_ids: list[int] | None = some(
        MAX_ALLOWED_TOKENS,
        INTEGER,
        "token ids",
        "Bans all others, end tokens too. Not with a schema, a pattern or tools.",
        openai=True,
    )
    repetition_penalty: float = real(1.0, REPETITION_PENALTY_RANGE, "For tokens of prompt and answer.", openai=True)
    presence_penalty: float = real(0.0, PENALTY_RANGE, "Subtracted once for a token of the answer.", openai=True)
    frequency_penalty: float = real(0.0, PENALTY_RANGE, "Subtracted for each use in the answer.", openai=True)
    temperature: float | None = real(
        None,
        TEMPERATURE_RANGE,
        "0 is greedy. By default 0, or 1 if one of the next three is on.",
        allowed="a finite number of at least 0",
        openai=True,
    )
    top_k: Number = integer(0, NATURAL_OR_OFF, "Keeps the likeliest k. 0 and -1 are off, and 1 is greedy.", openai=True)
    top_p: float = real(1.0, UNIT, "Keeps the likeliest up to this mass. 1 is off, and 0 is greedy.", openai=True)
    min_p: float = real(0.0, UNIT, "Drops tokens below this share of the top probability. 0 is off.", openai=True)
    seed: Number | None = integer(
        None, SEED_RANGE, "Random by default. With the default `--acceptance`, no mode or draft changes its text."
    )


class ResponseInputs(Declared):
    stream: bool = flag(False, "Responds after each round. Joined, the responses equal the unstreamed one.")
    return_log_probs: bool | None = flag(None, "Fills `output_log_probs`, `cum_log_probs` and `logprobs`.")
    top_logprobs: Number = integer(0, LOGPROBS_RANGE, "Lists so many likeliest tokens. Implies `return_log_probs`.")
    return_prompt_log_probs: bool = flag(False, "Fills `prompt_logprobs`. No cached prefix is used.")
    split_prompt_log_probs: bool = flag(
        False,
        "Streams `prompt_logprobs` in parts, before the first token. That raises their limit, with the likeliest "
        f"tokens, from {MAX_UNSPLIT_SCORES} to {MAX_SCORES}.",
    )
    return_parts: bool = flag(False, "Fills `parts`. A thought is its own part only with `allow_reasoning`.")
    return_prompt_ids: bool = flag(False, "Fills `prompt_ids`.")
    return_admission: bool = flag(False, "Streams an empty response once the request is valid and queued.")
    skip_special_tokens: bool = flag(True, "If false, the text keeps all but the one that ends it.", openai=True)
    return_timeline: bool = flag(False, "Fills `timeline` in `stats`.")
    exclude_input_in_output: bool = flag(True, "If false, the text starts with the prompt. Ids and counts never do.")


class SpeculationInputs(Declared):
    priority: Number = integer(
        0, Range(-MAX_INT, MAX_INT), "Within an API key, a lower one runs first and preempts a higher.", openai=True
    )
    mode: Annotated[Mode, AnyCase] | None = one_of(Mode, None, "Overrides `--mode`.", openai=True)
    num_draft_tokens: Number | None = integer(None, LOOKAHEAD_RANGE, "Overrides `--lookahead`.", openai=True)
    speculation: Annotated[_Speculation, NullsLeftOut] = declare(
        JSON_OBJECT,
        _Speculation(),
        f"a JSON object with any of proposal ({', '.join(ProposalShape)}), confidence ({UNIT.span}), "
        f"branches ({BRANCHES_RANGE.span}), spread ({', '.join(Spread)}), fallback ({', '.join(Fallback)}), "
        f"long_match ({LONG_MATCH_RANGE.span}), fast_forward (true, false) and guesses (true, false)",
        "Overrides the settings of those names.",
        openai=True,
    )
    prediction: str = text(
        MAX_PREDICTION_CHARS, "Text that the answer is likely to repeat, such as a file to edit. It only adds speed."
    )
    lookup_answers: bool = flag(
        True, "If false, no earlier answer is looked up, and this one is not kept.", openai=True
    )


class Inputs(SpeculationInputs, ResponseInputs, SamplingInputs, StoppingInputs, StructureInputs, PromptInputs):
    """All of them, and the rules that hold between them."""

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        inputs = parse(cls, values)
        inputs._check_agreement()
        inputs._check_tools()
        inputs._check_guide()
        return inputs

    @property
    def prompt_name(self) -> str:
        if self.messages:
            return "messages"
        return "input_ids" if self.input_ids else "text_input"

    @property
    def chat(self) -> list[PlainMessage]:
        if not (self.messages and self.continue_final_message):
            return self.messages or []
        *earlier, last = self.messages
        return [*earlier, last | {"prefix": True}]

    @property
    def runs_no_model(self) -> bool:
        return self.max_tokens == 0 and not self.return_prompt_log_probs

    @property
    def offered_tools(self) -> list[PlainTool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or bool(self.forced_tool)

    @property
    def wants_json(self) -> bool:
        return bool(self.guided_decoding_guide_type) or self.guided_decoding_guide is not None

    @property
    def constraints(self) -> list[str]:
        """The inputs that give the answer's text a form. There may be one."""
        given = {
            "guided_decoding_guide": self.wants_json,
            "guided_regex": self.guided_regex,
            "guided_choice": self.guided_choice,
        }
        return [name for name, value in given.items() if value]

    @property
    def guided_by(self) -> str:
        """The input that gives the answer a grammar, if one does."""
        if constraints := self.constraints:
            return constraints[0]
        return "tools" if self.offered_tools else ""

    def _check_tools(self) -> None:
        names = [tool["function"]["name"] for tool in self.tools]
        for name in ("tools", "documents", "chat_template_kwargs"):
            if getattr(self, name) and not self.messages:
                raise RequestError(f"{name}: expected messages, not text_input")
        if twice := [name for name in names if names.count(name) > 1]:
            raise RequestError(f"tools: two are named {twice[0]}")
        if self.tool_choice == "required" and not names:
            raise RequestError("tool_choice: a call is required, but there are no tools")
        if self.forced_tool and self.forced_tool not in names:
            raise RequestError(f"forced_tool: none of the tools is named {self.forced_tool}")
        if self.forced_tool and self.tool_choice == "none":
            raise RequestError("forced_tool: not with the tool_choice none")

    def _check_guide(self) -> None:
        kind, schema = self.guided_decoding_guide_type, self.guided_decoding_guide
        if kind == "json" and schema is not None:
            raise RequestError("guided_decoding_guide: expected none for json")
        if kind == "json_schema" and schema is None:
            raise RequestError("guided_decoding_guide: expected one for json_schema")
        if len(self.constraints) > 1:
            raise RequestError(f"{self.constraints[1]}: not with a schema or another pattern")
        if self.guided_by and self.allowed_token_ids:
            raise RequestError("allowed_token_ids: not with a schema, a pattern or tools, which decide what is allowed")
        for name in ("ignore_eos", "min_tokens"):
            if self.guided_by and getattr(self, name):
                raise RequestError(
                    f"{name}: not with a schema or tools, whose grammar decides where the answer may end"
                )

    def _check_agreement(self) -> None:
        for name in ("return_admission", "split_prompt_log_probs"):
            if getattr(self, name) and not self.stream:
                raise RequestError(f"{name}: allowed only when stream is true")
        if [self.text_input is not None, self.messages is not None, bool(self.input_ids)].count(True) != 1:
            raise RequestError("text_input: give exactly one of text_input, messages and input_ids")
        if self.continue_final_message and (self.messages or [{}])[-1].get("role") != "assistant":
            raise RequestError("continue_final_message: expected messages whose last is the assistant's")
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message: not with add_generation_prompt")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens: expected -1 or at least 1, not 0")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens: expected at most max_tokens ({self.max_tokens}), not {self.min_tokens}")
        if self.top_logprobs and self.return_log_probs is False:
            raise RequestError("top_logprobs: expected 0, since return_log_probs is false")
        words, weights = self.embedding_bias_words, self.embedding_bias_weights
        if len(words) != len(weights) and (any(words) or weights):
            raise RequestError(
                f"embedding_bias_weights: expected one for each of embedding_bias_words ({len(words)}), "
                f"not {len(weights)}"
            )


GRAMMAR_INPUTS = [name for name, traits in traits_of(Inputs).items() if traits.guides]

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
    parse,
    real,
    some,
    traits_of,
    up_to,
)
from triton_ssd.api.messages import Document, PlainMessage, PlainTool, ToolName
from triton_ssd.api.values import AnyCase, NullsLeftOut, Number, Real
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import (
    DEFAULT_MAX_TOKENS,
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORD_TOKENS,
    MAX_BAD_WORDS,
    MAX_BIASED_TOKENS,
    MAX_INT,
    MAX_PROMPT_TOKENS,
    MAX_SCORES,
    MAX_STOP_TOKENS,
    MAX_STOP_WORD_CHARS,
    MAX_STOP_WORDS,
    MAX_UNSPLIT_SCORES,
)
from triton_ssd.sampling.settings import (
    MAX_BIAS,
    MAX_CACHE_SALT_CHARS,
    MAX_LOGPROBS,
    MAX_PENALTY,
    MAX_REPETITION_PENALTY,
)
from triton_ssd.speculation.config import Fallback, Mode, ProposalShape, Spread
from triton_ssd.speculation.lookup.ngrams import LONGEST_MATCH
from triton_ssd.speculation.paths import MAX_BRANCHES, MAX_LOOKAHEAD

MAX_MESSAGES = 4096
MAX_WORDS = MAX_BAD_WORDS // 2  # to ban, each in two forms, or to bias
MAX_WORD_CHARS = 128
MAX_TOOLS = 512
MAX_DOCUMENTS = 1024
MAX_REGEX_CHARS = 2**14
MAX_PREDICTION_CHARS = 2**19

_BIAS_RANGE = f"from {-MAX_BIAS:g} to {MAX_BIAS:g}"
_WORDS = f"strings of up to {MAX_WORD_CHARS} characters"


class _Speculation(TypedDict, total=False):
    proposal: Annotated[ProposalShape, AnyCase]
    confidence: Annotated[Real, Field(ge=0, le=1)]
    branches: Annotated[Number, Field(ge=1, le=MAX_BRANCHES)]
    spread: Annotated[Spread, AnyCase]
    fallback: Annotated[Fallback, AnyCase]
    long_match: Annotated[Number, Field(ge=0, le=LONGEST_MATCH)]
    fast_forward: StrictBool
    guesses: StrictBool


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)

JsonObject = dict[str, JsonValue]
_StopWord = Annotated[str, Field(max_length=MAX_STOP_WORD_CHARS)]
_Word = Annotated[str, Field(max_length=MAX_WORD_CHARS)]
_Choice = Annotated[str, Field(min_length=1, max_length=MAX_STOP_WORD_CHARS)]
_Bias = Annotated[StrictFloat, Field(ge=-MAX_BIAS, le=MAX_BIAS)]
_TokenName = Annotated[str, Field(pattern="^(0|-?[1-9][0-9]{0,9})$")]  # One id has one spelling.


class PromptInputs(Declared):
    text_input: str | None = declare(
        TEXT,
        None,
        "text",
        "The prompt, tokenized as it is, with no chat template. It must leave room for one token in the context.",
        is_prompt=True,
    )
    input_ids: list[int] = up_to(
        MAX_PROMPT_TOKENS, INTEGER, "token ids", "Instead of `text_input`: the prompt's tokens, with nothing added."
    )
    add_special_tokens: bool | None = flag(
        None,
        "Whether the prompt starts with the tokens that the tokenizer puts before a text, such as BOS. "
        "Without it, `text_input` does, and `messages` start as their template has them.",
        openai=True,
    )
    messages: list[PlainMessage] | None = declare(
        JSON_LIST,
        None,
        f"a JSON list of 1 to {MAX_MESSAGES} objects, each with a role (system, user, assistant or tool), "
        "a content of valid Unicode, and perhaps name, reasoning_content, tool_calls, tool_call_id or prefix",
        "Instead of `text_input`: a chat in OpenAI's format. Here, in `tools`, `documents` and "
        "`chat_template_kwargs`, the spelling of any token that the tokenizer marks as special stays text.",
        min_length=1,
        max_length=MAX_MESSAGES,
        fail_fast=True,
        is_prompt=True,
    )
    documents: list[Document] = up_to(
        MAX_DOCUMENTS,
        JSON_LIST,
        "objects whose values are strings or integers, such as a title and a text",
        "With `messages`: a JSON list of documents for the template.",
        is_prompt=True,
    )
    chat_template_kwargs: JsonObject = declare(
        JSON_OBJECT,
        {},
        "a JSON object",
        "Variables for the template, on top of the server's. Transformers' own arguments and the special tokens' "
        "names are refused.",
        holds_any_json=True,
    )
    add_generation_prompt: bool | None = flag(
        None, "If false, the template does not open the assistant's turn after `messages`.", openai=True
    )
    continue_final_message: bool = flag(
        False, "The answer continues the last of `messages`, which must be the assistant's.", openai=True
    )
    reasoning_effort: Effort | None = declare(
        TEXT,
        None,
        "'none', 'minimal', 'low', 'medium', 'high', 'xhigh' or 'max'",
        "[How hard the model thinks](openai.md#thinking). `none` turns thinking off.",
        openai=True,
    )
    thinking_token_budget: Number | None = integer(
        None, -1, "A thought is [closed](openai.md#thinking) after so many tokens. -1 means no limit.", openai=True
    )
    truncate_prompt_tokens: Number | None = integer(
        None,
        -1,
        "Cuts a longer prompt to so many tokens. -1 means as many as leave room for `max_tokens`. It cannot be 0.",
        openai=True,
    )
    truncation_side: Literal["left", "right"] = declare(
        TEXT, "left", "'left' or 'right'", "The side on which `truncate_prompt_tokens` drops tokens.", openai=True
    )
    cache_salt: str = declare(
        TEXT,
        "",
        f"up to {MAX_CACHE_SALT_CHARS} characters",
        "Requests share the KV of a common prefix, and look up [each other's answers](running.md#earlier-answers), "
        "only if their salts and their API keys are equal. Give each user of a shared key a "
        "salt, so that timing and `stats` tell nothing of another's prompts and answers.",
        max_length=MAX_CACHE_SALT_CHARS,
        openai=True,
    )


class StructureInputs(Declared):
    guided_decoding_guide: JsonObject | None = declare(
        JSON_OBJECT, None, "a JSON schema that is an object", "For the answer.", holds_any_json=True, guides=True
    )
    guided_decoding_guide_type: Literal["", "json", "json_schema"] = declare(
        TEXT,
        "",
        "'json' or 'json_schema'",
        "`json` is for any object. `json_schema` may come with a schema.",
        guides=True,
    )
    guided_decoding_strict: bool | None = flag(
        None,
        "For a constraint that cannot be enforced. If true, the schema is refused. If false, "
        "the constraint is left out. Without it, an answer that breaks the constraint ends in an error.",
    )
    guided_regex: str | None = declare(
        TEXT,
        None,
        f"a regular expression of 1 to {MAX_REGEX_CHARS} characters",
        "The whole answer matches it. It has the syntax of Rust's `regex`, with no lookaround and no backreferences.",
        min_length=1,
        max_length=MAX_REGEX_CHARS,
        openai=True,
        guides=True,
    )
    guided_choice: list[_Choice] | None = some(
        MAX_WORDS,
        TEXT,
        f"strings of 1 to {MAX_STOP_WORD_CHARS} characters",
        "The answer is one of them.",
        openai=True,
        guides=True,
    )
    tools: list[PlainTool] = up_to(
        MAX_TOOLS,
        JSON_LIST,
        "functions in OpenAI's format, each named with up to 128 of a-zA-Z0-9_.:-",
        "With `messages`: a JSON list of what the model may call.",
        holds_any_json=True,
        guides=True,
    )
    tool_choice: Literal["auto", "none", "required"] = declare(
        TEXT, "auto", "'auto', 'none' or 'required'", "Whether the model may, must not or must call a function."
    )
    forced_tool: ToolName | None = declare(
        TEXT, None, "the name of one of the tools", "The one function that must be called."
    )
    parallel_tool_calls: bool = flag(True, "Whether an answer may have several calls.")
    allow_reasoning: bool = flag(False, "The answer may start with a [thought](#parts), also before JSON or calls.")


class StoppingInputs(Declared):
    max_tokens: Number | None = integer(
        None,
        0,
        f"Without it {DEFAULT_MAX_TOKENS}, or `min_tokens` if that is more. An answer that "
        "[may think](#parts) has no such default. Any answer ends at the context. "
        f"{MAX_INT} means as many as the KV memory holds. With 0, the prompt is only scored or tokenized.",
    )
    min_tokens: Number = integer(
        0,
        0,
        "Until the answer is this long, end and stop tokens are banned and stop strings do not count. "
        "At most `max_tokens`.",
        openai=True,
    )
    ignore_eos: bool = flag(
        False,
        "Go on past the target's [own ends](#where-an-answer-ends).",
        openai=True,
    )
    stop_token_ids: list[int] = up_to(
        MAX_STOP_TOKENS,
        INTEGER,
        "token ids",
        "Further tokens that end the answer. They hold under `ignore_eos` too.",
        openai=True,
    )
    stop_words: list[_StopWord] = up_to(
        MAX_STOP_WORDS,
        TEXT,
        f"strings of up to {MAX_STOP_WORD_CHARS} characters",
        "The text ends just before the first match, and the ids with the token that completes it.",
    )
    include_stop_str_in_output: bool = flag(
        False, "If true, the text keeps the stop string or the stop token that ends it.", openai=True
    )


class SamplingInputs(Declared):
    """In the order in which they apply."""

    logit_bias: dict[_TokenName, _Bias] = declare(
        JSON_OBJECT,
        {},
        f"a JSON object of up to {MAX_BIASED_TOKENS} token ids, with biases {_BIAS_RANGE}",
        'Added to the logits, as in `{"42": -5}`.',
        max_length=MAX_BIASED_TOKENS,
        openai=True,
    )
    embedding_bias_words: list[_Word] = up_to(
        MAX_WORDS, TEXT, _WORDS, "The same by word: each token of a word gets the word's weight."
    )
    embedding_bias_weights: list[_Bias] = up_to(
        MAX_WORDS,
        REAL,
        f"numbers {_BIAS_RANGE}",
        f"One for each of those words. A token's biases add up, to at most {MAX_BIAS:g} either way.",
    )
    bad_words: list[_Word] = up_to(
        MAX_WORDS,
        TEXT,
        _WORDS,
        f"A word may have {MAX_BAD_WORD_TOKENS} tokens. Its last is banned right after the others, with and without "
        "a leading space. The model can still spell the word with other tokens.",
        openai=True,
    )
    allowed_token_ids: list[int] | None = some(
        MAX_ALLOWED_TOKENS,
        INTEGER,
        "token ids",
        "All other tokens are banned, also those that end an answer. Not with a schema, a pattern or tools.",
        openai=True,
    )
    repetition_penalty: float = declare(
        REAL,
        1.0,
        f"a number above 0 and up to {MAX_REPETITION_PENALTY:g}",
        "For the tokens of prompt and answer.",
        gt=0,
        le=MAX_REPETITION_PENALTY,
        openai=True,
    )
    presence_penalty: float = real(
        0.0, -MAX_PENALTY, MAX_PENALTY, "Taken off the logit of each token of the answer, once.", openai=True
    )
    frequency_penalty: float = real(0.0, -MAX_PENALTY, MAX_PENALTY, "The same, for each use.", openai=True)
    temperature: float | None = declare(
        REAL,
        None,
        "a finite number of at least 0",
        "0 is greedy. Without it, decoding is greedy if the next three are off, and otherwise it is 1.",
        ge=0,
        lt=1e39,
        openai=True,
    )
    top_k: Number = integer(
        0, -1, "Keeps this many of the likeliest tokens. 0 and -1 are off, and 1 is greedy.", openai=True
    )
    top_p: float = real(
        1.0, 0, 1, "Keeps the likeliest tokens up to this mass. 1 is off, and 0 is greedy.", openai=True
    )
    min_p: float = real(0.0, 0, 1, "Drops tokens below this share of the top probability. 0 is off.", openai=True)
    seed: Number | None = integer(
        None,
        0,
        "Random without it. A seed gives the same text in every mode and with every draft, under the default "
        "[acceptance rule](performance.md#controls).",
        high=2**64 - 1,
    )


class ResponseInputs(Declared):
    stream: bool = flag(False, "Send a response after each round. Joined, they equal the unstreamed one.")
    return_log_probs: bool | None = flag(None, "If true, fill `output_log_probs`, `cum_log_probs` and `logprobs`.")
    top_logprobs: Number = integer(
        0,
        0,
        "How many of the likeliest tokens `logprobs` lists at each position. Implies `return_log_probs`.",
        high=MAX_LOGPROBS,
    )
    return_prompt_log_probs: bool = flag(
        False, "Fill `prompt_logprobs`. The target then computes the whole prompt, also where its KV is cached."
    )
    split_prompt_log_probs: bool = flag(
        False,
        "With `stream`: long `prompt_logprobs` come in parts, ahead of the first token. A prompt may then have "
        f"{MAX_SCORES} logprobs, with those of the likeliest tokens, and otherwise {MAX_UNSPLIT_SCORES}.",
    )
    return_parts: bool = flag(
        False, "Fill [`parts`](#parts). A thought is a part of its own only with `allow_reasoning`."
    )
    return_prompt_ids: bool = flag(False, "Fill `prompt_ids`.")
    return_admission: bool = flag(
        False, "With `stream`: send a response with no tokens as soon as the request is valid and in the queue."
    )
    skip_special_tokens: bool = flag(
        True, "If false, the text has the special tokens too, but for the one that ends it.", openai=True
    )
    return_timeline: bool = flag(False, "Fill `timeline` in `stats`.")
    exclude_input_in_output: bool = flag(
        True, "If false, the first `text_output` starts with the prompt. Ids and counts never include it."
    )


class SpeculationInputs(Declared):
    priority: Number = integer(
        0,
        -MAX_INT,
        "Among the requests of one API key, one with a lower priority runs first, and takes the place of one with a "
        "higher.",
        openai=True,
    )
    mode: Annotated[Mode, AnyCase] | None = declare(
        TEXT, None, "'auto', 'ar', 'sd' or 'ssd'", "In place of the server's.", openai=True
    )
    num_draft_tokens: Number | None = integer(
        None, 1, "The lookahead, in place of the server's.", high=MAX_LOOKAHEAD, openai=True
    )
    speculation: Annotated[_Speculation, NullsLeftOut] = declare(
        JSON_OBJECT,
        _Speculation(),
        f"a JSON object with any of proposal ({', '.join(ProposalShape)}), confidence (0 to 1), "
        f"branches (1 to {MAX_BRANCHES}), spread ({', '.join(Spread)}), fallback ({', '.join(Fallback)}), "
        f"long_match (0 to {LONGEST_MATCH}), fast_forward (true, false) and guesses (true, false)",
        "[Controls](performance.md#controls), in place of the server's.",
        openai=True,
    )
    prediction: str = declare(
        TEXT,
        "",
        f"up to {MAX_PREDICTION_CHARS} characters",
        "[What much of the answer is expected to be](#predictions), such as the file that it edits. It changes only "
        "the speed.",
        max_length=MAX_PREDICTION_CHARS,
    )
    lookup_answers: bool = flag(
        True,
        "If false, the request looks up no [earlier answer](running.md#earlier-answers), and its own is not kept.",
        openai=True,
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
        return "messages" if self.messages else "input_ids" if self.input_ids else "text_input"

    @property
    def chat(self) -> list[PlainMessage]:
        *earlier, last = self.messages or [{}]
        return [*earlier, last | {"prefix": True}] if self.continue_final_message else self.messages or []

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
        return next(iter(self.constraints), "tools" if self.offered_tools else "")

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
        if kind and (kind == "json_schema") != (schema is not None):
            raise RequestError(f"guided_decoding_guide: expected {'none' if schema is not None else 'one'} for {kind}")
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
        if (self.text_input is not None) + (self.messages is not None) + bool(self.input_ids) != 1:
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

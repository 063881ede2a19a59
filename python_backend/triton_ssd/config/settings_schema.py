"""Every setting, declared once with the models that need it, in the sections that `--help` and the manual show."""

from enum import StrEnum
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from triton_ssd.api.values import AnyCase, Number, Real
from triton_ssd.config.value_types import (
    DeviceName,
    FormatName,
    Keys,
    Location,
    Name,
    Options,
    Origins,
    Port,
    Seconds,
    Size,
    SizeOrZero,
)
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.vllm.installation import PYTHON_VARIABLE
from triton_ssd.sampling.settings import MIN_SAGUARO_C, Acceptance
from triton_ssd.speculation.config import (
    DEFAULT_CAPACITY,
    DEFAULT_LOOKAHEAD,
    Eviction,
    Fallback,
    Mode,
    ProposalShape,
    Spread,
)
from triton_ssd.speculation.lookup.answers import DEFAULT_MEMORY
from triton_ssd.speculation.lookup.ngrams import LONGEST_MATCH, TOKEN_BYTES
from triton_ssd.speculation.lookup.source import SHORTEST_BESIDE_DRAFT, SHORTEST_MATCH
from triton_ssd.speculation.paths import MAX_BRANCHES, MAX_LOOKAHEAD
from triton_ssd.text.chat.formats.catalog import AUTO

KEY_VARIABLE = "TRITON_SSD_API_KEY"


# The Triton models whose config.pbtxt has a setting. Draft and target divide the cores and the KV memory between
# them, so each needs the other's settings too. What no model gets is for `serve` alone.
ORCHESTRATOR = frozenset({"orchestrator"})
TOKENIZING = ORCHESTRATOR | {"preprocessing"}  # The template also says which tokens end an answer, or stay in its text.
ENGINES = frozenset({"target", "draft"})
ALL_MODELS, NO_MODEL = TOKENIZING | ENGINES, frozenset[str]()


def setting(models: frozenset[str], default: object, meaning: str, **checks: Any) -> Any:
    return Field(default, description=meaning, json_schema_extra={"models": [*sorted(models)]}, **checks)


class OnDraftFailure(StrEnum):
    CONTINUE = "continue"
    RESTART = "restart"


class Section(BaseModel):
    # Deferred, because only their union validates anything, and `--help` needs not even that.
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, defer_build=True)

    heading: ClassVar[str]


class Everyday(Section):
    heading = "Everyday settings"

    target: Location = setting(
        ALL_MODELS,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "The model whose output you get: a hub name, a folder, a GGUF file, or REPOSITORY:Q4_K_M.",
    )
    draft: Location | None = setting(
        ORCHESTRATOR | ENGINES,
        None,
        "A small model with the target's tokenizer, or `ngram` for lookup in prompt and output. "
        "Left out: the smallest of a known family if it can be had, and otherwise `ngram`.",
    )
    dtype: Annotated[Dtype, AnyCase] = setting(
        ENGINES,
        Dtype.AUTO,
        "Of the target. On a GPU `auto` is bfloat16, but `trtllm` and `vllm` keep a checkpoint's float16. "
        "On a CPU it is int8 where that can run, else float32 if it fits, else the checkpoint's own 16 bits.",
    )
    target_device: DeviceName | None = setting(
        ENGINES,
        None,
        "Such as `cpu:0-3`, `cuda:0`, or on `vllm` and `trtllm` `cuda:0-3`. Left out: chosen from the machine.",
    )
    draft_device: DeviceName | None = setting(
        ENGINES, None, "Such as `cpu:4` or `cuda:1`. Left out: chosen from what the target leaves."
    )
    mode: Annotated[Mode, AnyCase] = setting(
        ORCHESTRATOR,
        Mode.AUTO,
        "`ar`: the target alone. `sd`: draft and target take turns. `ssd`: both work at once. "
        "`auto`: whichever it measures to be fastest.",
    )
    max_sequences: Number = setting(
        ORCHESTRATOR | ENGINES, 8, "The most requests that run at once. Others wait.", ge=1, le=256
    )
    max_context: Number | None = setting(
        ALL_MODELS,
        None,
        "The most tokens in a request, prompt included. The target's limit holds too. "
        "Left out: the target's own context, as far as the memory allows.",
        ge=2,
        le=2**21,
    )
    kv_memory: Size | None = setting(
        ENGINES,
        None,
        "For the KV and the recurrent states of both models, such as `4GB` or `512MiB`. Running requests share it, and "
        "what they leave keeps prefixes for later ones. Left out: on a GPU most of the free memory, and on a CPU "
        "`max-context` tokens, or without that up to two of the model's contexts.",
    )
    host: Name = setting(NO_MODEL, "127.0.0.1", "The address to listen on. Beyond loopback, set `api-key`.")
    openai_port: Port = setting(NO_MODEL, 9000, "The port of the OpenAI endpoint, and of `/health` for probes.")
    http_port: Port = setting(NO_MODEL, 8000, "Triton's HTTP port.")
    grpc_port: Port = setting(NO_MODEL, 8001, "Triton's gRPC port.")
    metrics_port: Port = setting(NO_MODEL, 8002, "Triton's Prometheus port.")
    api_key: Keys | None = setting(
        NO_MODEL,
        None,
        f"What clients must show on every port but the metrics'. Also `{KEY_VARIABLE}`. For several, each with its "
        "own cached prefixes and share of the batch, repeat the flag or write a TOML list.",
        repr=False,
    )
    api_key_file: Location | None = setting(
        NO_MODEL, None, "A file of further keys, one on a line. The running server follows its changes."
    )


class Models(Section):
    heading = "Models and engines"

    target_revision: Name | None = setting(ALL_MODELS, None, "The target's branch, tag or commit on the hub.")
    draft_revision: Name | None = setting(ENGINES, None, "The draft's branch, tag or commit on the hub.")
    trust_remote_code: bool = setting(
        ALL_MODELS, False, "Run the Python code that comes with a model or its tokenizer, with your rights."
    )
    target_engine: Annotated[EngineName, AnyCase] = setting(
        ORCHESTRATOR | ENGINES,
        EngineName.AUTO,
        "What runs the target. `auto` is `native` for every model that it supports, "
        "but [on a GPU it may be `vllm`](vllm.md#when-auto-takes-it).",
    )
    draft_engine: Annotated[EngineName, AnyCase] = setting(
        ENGINES, EngineName.AUTO, "What runs the draft: any but `vllm`."
    )
    draft_dtype: Annotated[Dtype, AnyCase] = setting(
        ENGINES, Dtype.AUTO, "The draft cannot change the text, so `auto` is the fastest, whatever `dtype` is."
    )
    target_tensor_parallel: Number | None = setting(
        ENGINES,
        None,
        "How many GPUs the target runs on. If `target-device` names GPUs, it must name that many.",
        ge=1,
        le=64,
    )
    draft_tensor_parallel: Number | None = setting(
        ENGINES, None, "For `trtllm`: how many GPUs `draft-device` must name.", ge=1, le=64
    )
    target_engine_options: Options | None = setting(
        ENGINES,
        None,
        "Further arguments of `trtllm`'s `LLM` or `vllm`'s `EngineArgs`, as a JSON object or a TOML table.",
    )
    draft_engine_options: Options | None = setting(ENGINES, None, "The same for the draft.")
    vllm_python: Location | None = setting(
        ENGINES,
        None,
        "The interpreter that has vLLM, or the folder of its environment. "
        f"Left out: `{PYTHON_VARIABLE}`, or else the one that `scripts/setup vllm` makes.",
    )
    prefill_chunk: Number | None = setting(
        ENGINES,
        None,
        "The most prompt tokens that the target prefills in one round, while running streams wait. "
        "Left out: 64 on a CPU and 512 on a GPU.",
        ge=1,
        le=2**21,
    )


class Chat(Section):
    heading = "Chat and the OpenAI endpoint"

    served_model_name: Name | None = setting(
        NO_MODEL, None, "The only `model` that the OpenAI endpoint answers to. Left out: it answers to any."
    )
    allowed_origins: Origins | None = setting(
        NO_MODEL,
        None,
        "The web pages that may call the server from a browser, such as `https://chat.example.com`, "
        "with commas between them. `*` is any. Left out: none.",
    )
    chat_template: Location | None = setting(
        TOKENIZING, None, "A file of Jinja, in place of the target's chat template."
    )
    chat_template_kwargs: Options | None = setting(
        TOKENIZING, None, "Variables for the chat template, as a JSON object or a TOML table. A request's own win."
    )
    tool_format: FormatName = setting(
        TOKENIZING,
        AUTO,
        "How the target calls tools. `auto` goes by the chat template, and is `prompted` if that has "
        "none of the others: the server then describes the tools itself.",
    )
    separate_reasoning: bool = setting(
        NO_MODEL, True, "A chat completion gives a thought as `reasoning_content`, and not in `content`."
    )
    generation_config: bool = setting(
        NO_MODEL, False, "The OpenAI endpoint takes its sampling defaults from the target's generation_config.json."
    )


class Operation(Section):
    heading = "Load, faults and stopping"

    max_queue: Number = setting(ORCHESTRATOR, 1024, "The most requests that wait. Others are refused.", ge=1, le=65536)
    lookup_memory: SizeOrZero = setting(
        ORCHESTRATOR,
        f"{DEFAULT_MEMORY // 2**20}MiB",
        "For [earlier answers](running.md#earlier-answers), in which later requests look up. "
        f"A token takes {TOKEN_BYTES} bytes. With 0, none are kept.",
        validate_default=True,
    )
    request_timeout: Seconds = setting(
        ORCHESTRATOR, 3600, "Seconds after which a request ends with an error, its time in the queue included."
    )
    draft_timeout: Seconds = setting(
        ORCHESTRATOR, 30, "Seconds that one call to the draft may take, before requests go on without it."
    )
    target_timeout: Seconds = setting(
        ORCHESTRATOR, 120, "Seconds after which a silent target, or any other model but the draft, counts as hung."
    )
    on_draft_failure: Annotated[OnDraftFailure, AnyCase] = setting(
        NO_MODEL,
        OnDraftFailure.CONTINUE,
        "When the draft dies or hangs: `continue` without it, or drain and `restart` the server.",
    )
    drain_delay: Number = setting(
        NO_MODEL,
        0,
        "Behind a load balancer: seconds for which a server that stops or restarts still takes requests, "
        "while `/health` turns the balancer away.",
        ge=0,
        le=3600,
    )
    drain_timeout: Number = setting(
        NO_MODEL, 25, "Seconds that requests get to finish when the server stops or restarts.", ge=0, le=86400
    )


class Research(Section):
    heading = "Speculation, for research and tuning by hand"

    proposal: Annotated[ProposalShape, AnyCase] = setting(
        ORCHESTRATOR,
        ProposalShape.TREE,
        "`tree`: the target verifies the likeliest nodes on any path, where its engine can. "
        "`chain`: only the likeliest path, as in the paper.",
    )
    lookahead: Number | None = setting(
        ORCHESTRATOR | ENGINES,
        None,
        "The greatest depth of a proposal. On `trtllm` and `vllm`, no request can raise it. "
        f"Left out: {MAX_LOOKAHEAD}, but {DEFAULT_LOOKAHEAD} with sliding or recurrent layers or the paper's spreads, "
        "and 7 on those two engines.",
        ge=1,
        le=MAX_LOOKAHEAD,
    )
    confidence: Real | None = setting(
        ORCHESTRATOR,
        None,
        "The least score of a proposed node: the probability that it is accepted. Left out: whatever pays. "
        "With `--proposal chain` it alone decides, so 0 gives a fixed lookahead.",
        ge=0,
        le=1,
    )
    branches: Number | None = setting(
        ORCHESTRATOR,
        None,
        "The most nodes of one request that a draft step expands. Left out: whatever pays.",
        ge=1,
        le=MAX_BRANCHES,
    )
    spread: Annotated[Spread, AnyCase] = setting(
        ORCHESTRATOR, Spread.BEST_FIRST, "What scores a node: the draft's probabilities, or one of the paper's rules."
    )
    cache_capacity: Number = setting(
        ORCHESTRATOR | ENGINES,
        DEFAULT_CAPACITY,
        "The most nodes in a draft step, of all requests together.",
        ge=1,
        le=MAX_BRANCHES,
    )
    cache_eviction: Annotated[Eviction, AnyCase] = setting(
        ORCHESTRATOR,
        Eviction.PROBABILITY,
        "What gives way beyond that: the least likely nodes, or those of the request that has gone "
        "longest without a hit.",
    )
    fallback: Annotated[Fallback, AnyCase] | None = setting(
        ORCHESTRATOR, None, "In `ssd`, how long the target waits for the draft after a miss. Left out: `auto`."
    )
    long_match: Number | None = setting(
        ORCHESTRATOR,
        None,
        "When this many of the last tokens came before, what followed them joins the tree. "
        f"0 is never. Left out: {SHORTEST_BESIDE_DRAFT}, and {SHORTEST_MATCH} while no draft runs.",
        ge=0,
        le=LONGEST_MATCH,
    )
    fast_forward: bool = setting(
        ORCHESTRATOR, True, "Tokens that a schema or a format leaves no choice about are proposed as certain."
    )
    guesses: bool = setting(
        ORCHESTRATOR, True, "A draft step also runs on the children that its own rows will probably have."
    )
    acceptance: Annotated[Acceptance, AnyCase] = setting(
        ORCHESTRATOR | ENGINES,
        Acceptance.SHARED_NOISE,
        "For requests that sample. `shared-noise`: a seed gives one text, whatever is drafted. "
        "`rejection`: the classical rule, which promises only the target's distribution.",
    )
    saguaro_c: Real = setting(
        ORCHESTRATOR | ENGINES,
        1.0,
        "With `rejection`: the factor on the draft's likeliest tokens. Below 1, it trades accepted tokens "
        "for cache hits.",
        ge=MIN_SAGUARO_C,
        le=1,
    )


SECTIONS: tuple[type[Section], ...] = (Everyday, Models, Chat, Operation, Research)

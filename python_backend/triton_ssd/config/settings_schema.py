"""Every setting, declared once with the models that need it, in the sections of `--help`, their reference."""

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
from triton_ssd.ranges import UNIT
from triton_ssd.sampling.settings import SAGUARO_C_RANGE, Acceptance
from triton_ssd.speculation.config import (
    BRANCHES_RANGE,
    DEFAULT_CAPACITY,
    DEFAULT_LOOKAHEAD,
    LONG_MATCH_RANGE,
    LOOKAHEAD_RANGE,
    Eviction,
    Fallback,
    Mode,
    ProposalShape,
    Spread,
)
from triton_ssd.speculation.lookup.answers import DEFAULT_MEMORY
from triton_ssd.speculation.lookup.ngrams import TOKEN_BYTES
from triton_ssd.speculation.lookup.source import SHORTEST_BESIDE_DRAFT, SHORTEST_MATCH
from triton_ssd.speculation.paths import MAX_LOOKAHEAD
from triton_ssd.text.chat.formats.catalog import AUTO

KEY_VARIABLE = "TRITON_SSD_API_KEY"
MAX_CONTEXT = 2**21


# The Triton models whose config.pbtxt has a setting. Draft and target divide the cores and the KV memory between
# them, so each needs the other's settings too. A setting that no model gets is for `serve` alone.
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
    # The validators are built late, since only `Settings` needs one, and `--help` needs none.
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, defer_build=True)

    heading: ClassVar[str]


class Everyday(Section):
    heading = "Everyday settings"

    target: Location = setting(
        ALL_MODELS,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "The model to serve: a name on the Hugging Face Hub, a folder, a GGUF file, or REPOSITORY:Q4_K_M for a GGUF "
        "file on the Hub.",
    )
    draft: Location | None = setting(
        ORCHESTRATOR | ENGINES,
        None,
        "The small model that proposes tokens, named like the target and with the same tokenizer. `ngram` needs no "
        "model, and proposes only by lookup in the prompt, the output and earlier answers. By default, a target of a "
        "known family gets that family's smallest model, and any other gets `ngram`.",
    )
    dtype: Annotated[Dtype, AnyCase] = setting(
        ENGINES,
        Dtype.AUTO,
        "The number format of the target's weights. On a GPU, `auto` is bfloat16, but `vllm` and `trtllm` keep a "
        "checkpoint's float16. On a CPU, it is int8 on the `native` engine, and on `transformers` float32 if that "
        "fits, or else the checkpoint's own 16 bits. int8 and int4 need `native` on a CPU.",
    )
    target_device: DeviceName | None = setting(
        ENGINES,
        None,
        "The cores or GPUs of the target, such as `cpu:0-3` or `cuda:0`. Several GPUs, such as `cuda:0-3`, need "
        "`vllm` or `trtllm`. By default it gets the first free GPU, or three quarters of the cores.",
    )
    draft_device: DeviceName | None = setting(
        ENGINES,
        None,
        "The cores or GPUs of the draft, such as `cpu:4` or `cuda:1`. By default it gets a GPU or the cores that the "
        "target leaves, and shares the target's if there are none.",
    )
    mode: Annotated[Mode, AnyCase] = setting(
        ORCHESTRATOR,
        Mode.AUTO,
        "`ar` runs the target alone. In `sd`, the draft and the target take turns. In `ssd`, the draft also works "
        "while the target verifies. `auto` measures them while it serves, and runs the fastest.",
    )
    max_sequences: Number = setting(
        ORCHESTRATOR | ENGINES, 8, "The most requests that run at once. Others wait in the queue.", ge=1, le=256
    )
    max_context: Number | None = setting(
        ALL_MODELS,
        None,
        "The most tokens in a request, prompt included. It cannot raise the target's own limit. By default it is the "
        "target's own context, as far as the free memory allows.",
        ge=2,
        le=MAX_CONTEXT,
    )
    kv_memory: Size | None = setting(
        ENGINES,
        None,
        "The memory for the KV cache and recurrent states of both models, such as `4GB` or `512MiB`. Running "
        "requests share it, and the rest caches prefixes. By default it is most of a GPU's free memory. On a CPU it "
        "holds --max-context tokens, or without that flag up to twice the model's context.",
    )
    host: Name = setting(
        NO_MODEL, "127.0.0.1", "The address to listen on. If other hosts can reach it, also set --api-key."
    )
    openai_port: Port = setting(NO_MODEL, 9000, "The port of the OpenAI and Anthropic APIs, and of `/health`.")
    http_port: Port = setting(NO_MODEL, 8000, "The port of Triton's HTTP protocol.")
    grpc_port: Port = setting(NO_MODEL, 8001, "The port of Triton's gRPC protocol.")
    metrics_port: Port = setting(NO_MODEL, 8002, "The port of the Prometheus metrics.")
    api_key: Keys | None = setting(
        NO_MODEL,
        None,
        f"The key that clients must send on every port but the metrics port. The variable {KEY_VARIABLE} also sets "
        "it. For several keys, repeat the flag or write a TOML list. Each key has its own cached prefixes and an "
        "equal share of the batch.",
        repr=False,
    )
    api_key_file: Location | None = setting(
        NO_MODEL, None, "A file of further API keys, one on each line. The running server follows changes to it."
    )


class Models(Section):
    heading = "Models and engines"

    target_revision: Name | None = setting(
        ALL_MODELS, None, "The target's branch, tag or commit on the Hub. A cached model never updates by itself."
    )
    draft_revision: Name | None = setting(ENGINES, None, "The draft's branch, tag or commit on the Hub.")
    trust_remote_code: bool = setting(
        ALL_MODELS,
        False,
        "Download and run the Python code that comes with a model or its tokenizer. It runs with your rights.",
    )
    target_engine: Annotated[EngineName, AnyCase] = setting(
        ORCHESTRATOR | ENGINES,
        EngineName.AUTO,
        "The engine that runs the target. `auto` is `native` for the models that it supports, and `transformers` for "
        "others. On a GPU, `auto` takes `vllm`, if that is installed, for a target that has several GPUs, is "
        "quantized, or cannot run on `native`.",
    )
    draft_engine: Annotated[EngineName, AnyCase] = setting(
        ENGINES,
        EngineName.AUTO,
        "The engine that runs the draft, which cannot be `vllm`. `auto` is `native` for the models that it supports, "
        "and `transformers` for others.",
    )
    draft_dtype: Annotated[Dtype, AnyCase] = setting(
        ENGINES,
        Dtype.AUTO,
        "The number format of the draft's weights, which cannot change the text. `auto` is chosen as for --dtype, "
        "whatever that flag says, except that on a GPU it follows --dtype float16.",
    )
    target_tensor_parallel: Number | None = setting(
        ENGINES,
        None,
        "The number of GPUs that the target runs on. It takes the first ones that --draft-device leaves. If "
        "--target-device names GPUs, it must name this many.",
        ge=1,
        le=64,
    )
    draft_tensor_parallel: Number | None = setting(
        ENGINES,
        None,
        "The number of GPUs that a draft on `trtllm` runs on. --draft-device must name this many.",
        ge=1,
        le=64,
    )
    target_engine_options: Options | None = setting(
        ENGINES,
        None,
        "Further arguments for the target's engine, as a JSON object or a TOML table: those of `EngineArgs` for "
        "`vllm`, or of `LLM` for `trtllm`.",
    )
    draft_engine_options: Options | None = setting(
        ENGINES, None, "Further arguments of `LLM` for a draft on `trtllm`, as a JSON object or a TOML table."
    )
    vllm_python: Location | None = setting(
        ENGINES,
        None,
        "The interpreter that has vLLM: its path, a name on the PATH, or the folder of its environment. By default "
        f"it is {PYTHON_VARIABLE}, or else the one that `scripts/setup vllm` makes.",
    )
    prefill_chunk: Number | None = setting(
        ENGINES,
        None,
        "The most prompt tokens that the target prefills in one round. A smaller chunk holds up running streams "
        "less. By default it is 64 on a CPU and 512 on a GPU.",
        ge=1,
        le=MAX_CONTEXT,
    )


class Chat(Section):
    heading = "Chat and the OpenAI endpoint"

    served_model_name: Name | None = setting(
        NO_MODEL, None, "The only `model` name that the OpenAI and Anthropic APIs accept. By default they accept any."
    )
    allowed_origins: Origins | None = setting(
        NO_MODEL,
        None,
        "The origins of the web pages that may call the server from a browser, such as `https://chat.example.com`. "
        "Separate them with commas or repeat the flag. `*` allows any. By default none may.",
    )
    chat_template: Location | None = setting(TOKENIZING, None, "A Jinja file that replaces the target's chat template.")
    chat_template_kwargs: Options | None = setting(
        TOKENIZING,
        None,
        "Variables for the chat template, as a JSON object or a TOML table. A request's own values win.",
    )
    tool_format: FormatName = setting(
        TOKENIZING,
        AUTO,
        "The format in which the target writes tool calls. `auto` detects it from the chat template. If it finds "
        "none, it takes `prompted`, for which the server describes the tools in the prompt itself.",
    )
    separate_reasoning: bool = setting(
        NO_MODEL, True, "A chat completion returns the model's reasoning in `reasoning_content`, apart from `content`."
    )
    generation_config: bool = setting(
        NO_MODEL,
        False,
        "The OpenAI and Anthropic APIs take their sampling defaults from the target's generation_config.json.",
    )


class Operation(Section):
    heading = "Load, faults and stopping"

    max_queue: Number = setting(
        ORCHESTRATOR, 1024, "The most requests that may wait. Further ones are refused.", ge=1, le=65536
    )
    lookup_memory: SizeOrZero = setting(
        ORCHESTRATOR,
        f"{DEFAULT_MEMORY // 2**20}MiB",
        f"The memory that keeps earlier answers, at {TOKEN_BYTES} bytes a token, so that later requests with the same "
        "API key and `cache_salt` can get proposals from them. With 0, none are kept.",
        validate_default=True,
    )
    request_timeout: Seconds = setting(
        ORCHESTRATOR, 3600, "The seconds after which a request ends with an error, its time in the queue included."
    )
    draft_timeout: Seconds = setting(
        ORCHESTRATOR,
        30,
        "The seconds that one call to the draft may take. After that, requests go on without the draft.",
    )
    target_timeout: Seconds = setting(
        ORCHESTRATOR,
        120,
        "The seconds after which a silent target, or any other Triton model but the draft, counts as hung.",
    )
    on_draft_failure: Annotated[OnDraftFailure, AnyCase] = setting(
        NO_MODEL,
        OnDraftFailure.CONTINUE,
        "What happens when the draft dies or hangs. `continue` serves without it, and `restart` drains and restarts "
        "the server.",
    )
    drain_delay: Number = setting(
        NO_MODEL,
        0,
        "The seconds for which a server that stops or restarts still takes requests while `/health` fails, so that a "
        "load balancer has time to notice.",
        ge=0,
        le=3600,
    )
    drain_timeout: Number = setting(
        NO_MODEL, 25, "The seconds that requests get to finish when the server stops or restarts.", ge=0, le=86400
    )


class Research(Section):
    heading = "Speculation, for research and tuning by hand"

    proposal: Annotated[ProposalShape, AnyCase] = setting(
        ORCHESTRATOR,
        ProposalShape.TREE,
        "With `tree`, the target verifies the likeliest nodes of the draft's token tree, on any path. With `chain`, "
        "it verifies only the likeliest path, as in the SSD paper. Only `native` verifies trees.",
    )
    lookahead: Number | None = setting(
        ORCHESTRATOR | ENGINES,
        None,
        f"The greatest depth of a proposal, in tokens. By default it is {MAX_LOOKAHEAD}, or {DEFAULT_LOOKAHEAD} with "
        "sliding or recurrent layers or another --spread. On `vllm` and `trtllm` the default is 7, every round pays "
        "for all of it, and no request can raise it.",
        **LOOKAHEAD_RANGE.bounds,
    )
    confidence: Real | None = setting(
        ORCHESTRATOR,
        None,
        "The lowest probability of acceptance that a proposed node may have. By default a cost model decides. With "
        "--proposal chain it replaces the cost model, so 0 gives classical speculative decoding with a fixed "
        "--lookahead. Under --acceptance rejection it applies to the draft's likeliest token, not the sampled one.",
        **UNIT.bounds,
    )
    branches: Number | None = setting(
        ORCHESTRATOR,
        None,
        "The most nodes of one request that a draft step expands, so that it cannot crowd out other requests. By "
        "default a cost model decides.",
        **BRANCHES_RANGE.bounds,
    )
    spread: Annotated[Spread, AnyCase] = setting(
        ORCHESTRATOR,
        Spread.BEST_FIRST,
        "How a node is scored. `best-first` uses the draft's probabilities. The SSD paper's rules use only its depth "
        "and its rank among its siblings: `geometric` follows Theorem 12, and `uniform` gives every position equally "
        "many alternatives, which makes the target wait long after a miss.",
    )
    cache_capacity: Number = setting(
        ORCHESTRATOR | ENGINES,
        DEFAULT_CAPACITY,
        "The most nodes that a draft step expands, of all requests together. Raise it if the hit rate is low and "
        "`ssd_cache_crowded_out_total` grows.",
        **BRANCHES_RANGE.bounds,
    )
    cache_eviction: Annotated[Eviction, AnyCase] = setting(
        ORCHESTRATOR,
        Eviction.PROBABILITY,
        "Which nodes give way beyond --cache-capacity: the least likely ones (`probability`), or those of the "
        "request that has gone longest without a hit (`lru`).",
    )
    fallback: Annotated[Fallback, AnyCase] | None = setting(
        ORCHESTRATOR,
        None,
        "How long the target waits for the draft after a miss in `ssd`. `redraft` waits for --lookahead draft steps, "
        "or 5 without that flag, and `short` for half as many. `ngram` uses lookup and does not wait, and `ar` does "
        "neither. The default, `auto`, leaves it to a cost model.",
    )
    long_match: Number | None = setting(
        ORCHESTRATOR,
        None,
        "The shortest n-gram match from which lookup proposes what followed it before. 0 turns lookup off. By "
        f"default it is {SHORTEST_BESIDE_DRAFT}, or {SHORTEST_MATCH} while no draft runs.",
        **LONG_MATCH_RANGE.bounds,
    )
    fast_forward: bool = setting(
        ORCHESTRATOR,
        True,
        "Tokens that a grammar forces, such as a schema's keys, are proposed as certain and need no draft.",
    )
    guesses: bool = setting(
        ORCHESTRATOR,
        True,
        "A draft step also runs on the likely children of its nodes, so that it can add several levels to the tree. "
        "This is always off with a classical chain, another --spread, the fallbacks `ngram` and `ar`, and "
        "--acceptance rejection.",
    )
    acceptance: Annotated[Acceptance, AnyCase] = setting(
        ORCHESTRATOR | ENGINES,
        Acceptance.SHARED_NOISE,
        "How the target accepts drafted tokens when a request samples. Both rules keep its distribution. With "
        "`shared-noise`, a seed gives one text, whatever is drafted. `rejection` is classical rejection sampling. It "
        "accepts a few more tokens but lowers the hit rate of `ssd`, a seed repeats its text only in `sd` with a "
        "classical chain, and `vllm` and `trtllm` lack it.",
    )
    saguaro_c: Real = setting(
        ORCHESTRATOR | ENGINES,
        1.0,
        "For --acceptance rejection in `ssd`: the factor on the probabilities of the draft's 3 likeliest tokens. "
        "Below 1, it trades accepted tokens for cache hits.",
        **SAGUARO_C_RANGE.bounds,
    )


SECTIONS: tuple[type[Section], ...] = (Everyday, Models, Chat, Operation, Research)

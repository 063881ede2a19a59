"""Every setting, declared once, in the sections that `--help` and the manual show."""

from enum import StrEnum
from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from triton_ssd.deploy.value_types import AnyCase, DeviceName, Key, Name, Number, Options, Port, Real, Seconds, Size
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.sampling.settings import MIN_SAGUARO_C, Acceptance
from triton_ssd.speculation.config import DEFAULT_CAPACITY, DEFAULT_LOOKAHEAD, Eviction, Fallback, Mode, Shape
from triton_ssd.speculation.lookup import LONGEST_MATCH, SHORTEST_MATCH
from triton_ssd.speculation.messages import MAX_BRANCHES, MAX_LOOKAHEAD
from triton_ssd.speculation.scoring import Spread
from triton_ssd.text.chat_format import ToolFormat

KEY_VARIABLE = "TRITON_SSD_API_KEY"


class OnDraftFailure(StrEnum):
    CONTINUE = "continue"
    RESTART = "restart"


class Section(BaseModel):
    # Deferred, because only their union validates anything, and `--help` needs not even that.
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, defer_build=True)

    heading: ClassVar[str]


class Everyday(Section):
    heading = "Everyday settings"

    target: Name = Field(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        description="The model whose output you get: a hub name, a folder, a GGUF file, or REPOSITORY:Q4_K_M.",
    )
    draft: Name | None = Field(
        None,
        description="A small model with the target's tokenizer, or `ngram` for lookup in prompt and output. "
        "Left out: the smallest of a known family if it can be had, and otherwise `ngram`.",
    )
    dtype: Annotated[Dtype, AnyCase] = Field(
        Dtype.AUTO, description="Of the target. `auto` is int8 where it can run, else float32, and bfloat16 on a GPU."
    )
    target_device: DeviceName | None = Field(
        None, description="Such as `cpu:0-3`, `cuda:0`, or for `trtllm` `cuda:0-3`. Left out: chosen from the machine."
    )
    draft_device: DeviceName | None = Field(
        None, description="Such as `cpu:4` or `cuda:1`. Left out: chosen from what the target leaves."
    )
    mode: Annotated[Mode, AnyCase] = Field(
        Mode.AUTO,
        description="`ar`: the target alone. `sd`: draft and target take turns. `ssd`: both work at once. "
        "`auto`: whichever it measures to be fastest.",
    )
    max_sequences: Number = Field(8, ge=1, le=256, description="The most requests that run at once. Others wait.")
    max_context: Number = Field(
        8192, ge=2, le=2**21, description="The most tokens in a request, prompt included. The target's limit holds too."
    )
    kv_memory: Size | None = Field(
        None,
        description="For the KV of both models together, such as `4GB` or `512MiB`. Running requests share it, and "
        "what they leave keeps prefixes for later ones. Left out: on a GPU most of the free memory, and on a CPU as "
        "much as `max-context` tokens take.",
    )
    host: Name = Field("127.0.0.1", description="The address to listen on. Beyond loopback, set `api-key`.")
    openai_port: Port = Field(9000, description="The port of the OpenAI endpoint, and of `/health` for probes.")
    http_port: Port = Field(8000, description="Triton's HTTP port.")
    grpc_port: Port = Field(8001, description="Triton's gRPC port.")
    metrics_port: Port = Field(8002, description="Triton's Prometheus port.")
    api_key: Key | None = Field(
        None, repr=False, description=f"What clients must show on every port but the metrics'. Also `{KEY_VARIABLE}`."
    )


class Models(Section):
    heading = "Models and engines"

    target_revision: Name | None = Field(None, description="The target's branch, tag or commit on the hub.")
    draft_revision: Name | None = Field(None, description="The draft's branch, tag or commit on the hub.")
    trust_remote_code: bool = Field(
        False, description="Run the Python code that comes with a model or its tokenizer, with your rights."
    )
    target_engine: Annotated[EngineName, AnyCase] = Field(
        EngineName.AUTO, description="What runs the target. `auto` is `native` for every model that it supports."
    )
    draft_engine: Annotated[EngineName, AnyCase] = Field(EngineName.AUTO, description="What runs the draft.")
    draft_dtype: Annotated[Dtype, AnyCase] = Field(
        Dtype.AUTO,
        description="The draft cannot change the text, so `auto` is the fastest, whatever `dtype` is.",
    )
    target_tensor_parallel: Number | None = Field(
        None, ge=1, le=64, description="For `trtllm`: how many GPUs `target-device` must name. Left out: any number."
    )
    draft_tensor_parallel: Number | None = Field(None, ge=1, le=64, description="The same for the draft.")
    target_engine_options: Options | None = Field(
        None, description="For `trtllm`: further arguments of its `LLM`, as a JSON object or a TOML table."
    )
    draft_engine_options: Options | None = Field(None, description="The same for the draft.")
    prefill_chunk: Number | None = Field(
        None,
        ge=1,
        le=2**21,
        description="The most prompt tokens that the target reads in one round, while running streams wait. "
        "Left out: 64 on a CPU and 512 on a GPU.",
    )


class Chat(Section):
    heading = "Chat and the OpenAI endpoint"

    served_model_name: Name | None = Field(
        None, description="The only `model` that the OpenAI endpoint answers to. Left out: it answers to any."
    )
    chat_template: Name | None = Field(None, description="A file of Jinja, in place of the target's chat template.")
    chat_template_kwargs: Options | None = Field(
        None, description="Variables for the chat template, as a JSON object or a TOML table. A request's own win."
    )
    tool_format: Annotated[ToolFormat, AnyCase] = Field(
        ToolFormat.AUTO,
        description="How the target calls tools. `auto` goes by the chat template, and is `prompted` if that has "
        "neither of the others: the server then describes the tools itself.",
    )
    separate_reasoning: bool = Field(
        True, description="The OpenAI endpoint gives a leading `<think>` block as `reasoning_content`."
    )
    generation_config: bool = Field(
        False, description="The OpenAI endpoint takes its sampling defaults from the target's generation_config.json."
    )


class Operation(Section):
    heading = "Load, faults and stopping"

    max_queue: Number = Field(1024, ge=1, le=65536, description="The most requests that wait. Others are refused.")
    request_timeout: Seconds = Field(
        3600, description="Seconds after which a request ends with an error, its time in the queue included."
    )
    draft_timeout: Seconds = Field(
        30, description="Seconds that one call to the draft may take, before requests go on without it."
    )
    target_timeout: Seconds = Field(
        120, description="Seconds after which a silent target, or any other model but the draft, counts as hung."
    )
    on_draft_failure: Annotated[OnDraftFailure, AnyCase] = Field(
        OnDraftFailure.CONTINUE,
        description="When the draft dies or hangs: `continue` without it, or drain and `restart` the server.",
    )
    drain_delay: Number = Field(
        0,
        ge=0,
        le=3600,
        description="Behind a load balancer: seconds for which a server that stops or restarts still takes requests, "
        "while `/health` turns the balancer away.",
    )
    drain_timeout: Number = Field(
        25, ge=0, le=86400, description="Seconds that requests get to finish when the server stops or restarts."
    )


class Research(Section):
    heading = "Speculation, for research and tuning by hand"

    proposal: Annotated[Shape, AnyCase] = Field(
        Shape.TREE,
        description="`tree`: the target verifies the likeliest nodes on any path, where its engine can. "
        "`chain`: only the likeliest path, as in the paper.",
    )
    lookahead: Number | None = Field(
        None,
        ge=1,
        le=MAX_LOOKAHEAD,
        description="The greatest depth of a proposal. On `trtllm`, no request can raise it. "
        f"Left out: {DEFAULT_LOOKAHEAD}, and 7 on `trtllm`.",
    )
    confidence: Real | None = Field(
        None,
        ge=0,
        le=1,
        description="The least score of a proposed node: the chance that it is accepted. Left out: whatever pays. "
        "With `--proposal chain` it alone decides, so 0 gives a fixed lookahead.",
    )
    branches: Number | None = Field(
        None,
        ge=1,
        le=MAX_BRANCHES,
        description="The most nodes of one request that a draft step expands. Left out: whatever pays.",
    )
    spread: Annotated[Spread, AnyCase] = Field(
        Spread.BEST_FIRST, description="What scores a node: the draft's probabilities, or one of the paper's rules."
    )
    cache_capacity: Number = Field(
        DEFAULT_CAPACITY, ge=1, le=MAX_BRANCHES, description="The most nodes in a draft step, of all requests together."
    )
    cache_eviction: Annotated[Eviction, AnyCase] = Field(
        Eviction.PROBABILITY,
        description="What gives way beyond that: the least likely nodes, or those of the request that has gone "
        "longest without a hit.",
    )
    fallback: Annotated[Fallback, AnyCase] | None = Field(
        None, description="In `ssd`, how long the target waits for the draft after a miss. Left out: `auto`."
    )
    long_match: Number | None = Field(
        None,
        ge=0,
        le=LONGEST_MATCH,
        description="When this many of the last tokens came before, what followed them joins the tree. "
        f"0 is never. Left out: {SHORTEST_MATCH}.",
    )
    acceptance: Annotated[Acceptance, AnyCase] = Field(
        Acceptance.SHARED_NOISE,
        description="For requests that sample. `shared-noise`: a seed gives one text, whatever is drafted. "
        "`rejection`: the classical rule, which promises only the target's distribution.",
    )
    saguaro_c: Real = Field(
        1.0,
        ge=MIN_SAGUARO_C,
        le=1,
        description="With `rejection`: the factor on the draft's likeliest tokens. Below 1, it trades accepted tokens "
        "for cache hits.",
    )


SECTIONS: tuple[type[Section], ...] = (Everyday, Models, Chat, Operation, Research)

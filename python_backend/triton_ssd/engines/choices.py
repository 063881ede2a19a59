"""The engines and number formats that a user can name, and what each engine can do.

Code outside this package goes by these capabilities, and never by an engine's name.
"""

from dataclasses import dataclass, replace
from enum import StrEnum


class EngineName(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    TRANSFORMERS = "transformers"
    TRTLLM = "trtllm"
    VLLM = "vllm"


class Dtype(StrEnum):
    AUTO = "auto"
    INT4 = "int4"
    INT8 = "int8"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


@dataclass(frozen=True)
class Capabilities:
    """What is known of an engine before it loads. Whether it verifies trees, a target tells once it has loaded."""

    alternative: EngineName  # the engine to suggest if this one fails
    drafts: bool = True
    rejection_rule: bool = True
    prompt_logprobs: bool = True
    adapters: bool = True
    gguf: bool = True
    several_gpus: bool = False
    options: bool = False  # whether it takes engine options
    memory_options: tuple[str, ...] = ()  # those among them that size its KV store
    gpu_overhead: int = 0  # bytes on each of its GPUs beyond what ours take for a pass, such as for workspaces and NCCL
    own_models: bool = False  # It has architectures that our Transformers may not know.
    # The default lookahead of an engine that fixes it at load, and pays for all of it in every round.
    fixed_lookahead: int | None = None
    own_loop: bool = False  # It schedules its passes itself, in worker processes that it starts.


# What the two engines of `external/` have in common.
_EXTERNAL = Capabilities(
    EngineName.NATIVE,
    rejection_rule=False,
    adapters=False,
    gguf=False,
    several_gpus=True,
    options=True,
    own_models=True,
    fixed_lookahead=7,
    own_loop=True,
)
CAPABILITIES = {
    # By the time a plan is made, `config/engine.py` has left `auto` only the next two engines to choose from.
    EngineName.AUTO: Capabilities(EngineName.TRANSFORMERS),
    EngineName.NATIVE: Capabilities(EngineName.TRANSFORMERS),
    EngineName.TRANSFORMERS: Capabilities(EngineName.NATIVE),
    EngineName.TRTLLM: replace(_EXTERNAL, prompt_logprobs=False),
    EngineName.VLLM: replace(
        _EXTERNAL,
        alternative=EngineName.TRANSFORMERS,
        drafts=False,
        memory_options=("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
        gpu_overhead=2**31,  # a guess on the safe side, for which no GPU has been measured
    ),
}

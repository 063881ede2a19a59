"""From settings to engine plans. `serve` and each model's process come to the same plans on their own."""

import json
from dataclasses import replace

from triton_ssd.checkpoints.folder import USUAL_CONTEXT, Checkpoint
from triton_ssd.checkpoints.hub import find_model
from triton_ssd.config.division import resized
from triton_ssd.config.memory import FreeMemory, fill_gpus
from triton_ssd.config.settings import Settings
from triton_ssd.engines.choices import CAPABILITIES, Dtype
from triton_ssd.engines.planning.capacity import Capacity
from triton_ssd.engines.planning.devices import Device, Machine, Placement
from triton_ssd.engines.planning.plan import EnginePlan, plan_engine
from triton_ssd.errors import StartupError
from triton_ssd.sampling.settings import Acceptance

_CPU_CHUNK, _GPU_CHUNK = 64, 512  # about where a larger pass stops being cheaper for each token
_DRAFT_CHUNKS = 4  # The draft prefills faster than the target, so that it can also catch up.


def find_target(settings: Settings) -> Checkpoint:
    return find_model(
        settings.target, settings.target_revision, with_tokenizer=True, remote_code=settings.trust_remote_code
    )


def find_draft(settings: Settings) -> Checkpoint | None:
    if (name := settings.draft_model) is None:
        return None
    return find_model(name, settings.draft_revision, with_tokenizer=False, remote_code=settings.trust_remote_code)


def plan_target(settings: Settings, measure: FreeMemory | None = None) -> EnginePlan:
    return plan_models(settings, measure)[0]


def plan_draft(settings: Settings, measure: FreeMemory | None = None) -> EnginePlan | None:
    plans = plan_models(settings, measure)
    return plans[1] if len(plans) > 1 else None


def plan_models(settings: Settings, measure: FreeMemory | None = None) -> list[EnginePlan]:
    """The target's plan, and the draft's if it is a model.

    Only a server's models `measure` their GPUs. Any other plan holds one context, unless `kv_memory` is set.
    Until `choose_context` has set the context, a plan is for `USUAL_CONTEXT`.
    """
    context = settings.max_context or USUAL_CONTEXT
    plans = resized(settings, _plan_engines(settings, context), context)
    if measure and settings.kv_memory is None and plans[0].placement.gpus:
        if not any(_share_a_gpu(plans[0], draft) for draft in plans[1:]):
            return fill_gpus([plans[0].with_capacity(takes_the_rest=True), *plans[1:]], measure)
        if not plans[0].is_sized_by_options:  # Otherwise the draft would grow into memory that the target takes.
            return fill_gpus(plans, measure)
    if len(plans) == 1:
        return plans
    target, draft = plans
    return [_with_memory_share(target, draft), _with_memory_share(draft, target)]


def _plan_engines(settings: Settings, context: int) -> list[EnginePlan]:
    _check_engines(settings)
    for_target, for_draft = placements(settings)
    chunk = settings.prefill_chunk or (_CPU_CHUNK if for_target.gpu is None else _GPU_CHUNK)
    capacity = Capacity(
        context=context,
        sequences=settings.max_sequences,
        kv_tokens=context,  # until `resized` has divided the KV memory
        prefill_chunk=chunk,
        lookahead=settings.lookahead_ceiling,
        branches=settings.cache_capacity,
    )
    options = json.loads(settings.target_engine_options or "{}")
    target = plan_engine(
        find_target(settings),
        settings.target_engine,
        settings.dtype,
        for_target,
        capacity,
        options,
        settings.vllm_python,
    )
    if (checkpoint := find_draft(settings)) is None:
        return [target]
    options = json.loads(settings.draft_engine_options or "{}")
    capacity = replace(capacity, prefill_chunk=_DRAFT_CHUNKS * chunk)
    draft = plan_engine(
        checkpoint, settings.draft_engine, _draft_dtype(settings, for_draft), for_draft, capacity, options
    )
    return [target, replace(draft, drafts_for=target.checkpoint)]


def _draft_dtype(settings: Settings, placement: Placement) -> Dtype:
    """On a GPU, float16 is as fast as bfloat16, and older cards have only that."""
    follows = settings.draft_dtype == Dtype.AUTO and placement.gpus and settings.dtype == Dtype.FLOAT16
    return Dtype.FLOAT16 if follows else settings.draft_dtype


def placements(settings: Settings) -> tuple[Placement, Placement]:
    machine = Machine.detect()
    for_target = Device.parse(settings.target_device) if settings.target_device else None
    for_draft = Device.parse(settings.draft_device) if settings.draft_device else None
    size = settings.target_tensor_parallel or 1
    if 1 < size <= machine.gpus and for_target in (None, Device("cuda")):
        taken = for_draft.indices if for_draft and for_draft.kind == "cuda" else ()
        free_first = sorted(range(machine.gpus), key=lambda gpu: gpu in taken)
        for_target = Device("cuda", tuple(sorted(free_first[:size])))
    target, draft = machine.place(for_target, for_draft, has_draft=settings.draft_model is not None)
    _check_parallelism("target", settings.target_tensor_parallel, target)
    if settings.draft_model:
        _check_parallelism("draft", settings.draft_tensor_parallel, draft)
    return target, draft


def _check_engines(settings: Settings) -> None:
    if not CAPABILITIES[settings.draft_engine].drafts:
        raise StartupError(
            f"The {settings.draft_engine} engine runs only a target, and --draft-engine names it.",
            "Leave --draft-engine out. The draft then runs on native, beside a target on any engine.",
        )
    engines = [settings.target_engine]
    if settings.draft_model:
        engines.append(settings.draft_engine)
    lacking = [engine for engine in engines if not CAPABILITIES[engine].rejection_rule]
    if settings.acceptance == Acceptance.REJECTION and lacking:
        raise StartupError(
            f"The {lacking[0]} engine lacks the rule that --acceptance rejection asks for.",
            "Leave --acceptance out, or use another engine.",
        )
    if settings.acceptance != Acceptance.REJECTION and settings.saguaro_c < 1:
        raise StartupError(
            f"--saguaro-c is {settings.saguaro_c:g}, but Saguaro sampling works only with the rejection rule.",
            "Add --acceptance rejection, or leave --saguaro-c out.",
        )


def _check_parallelism(role: str, size: int | None, placement: Placement) -> None:
    if size is not None and size != (len(placement.gpus) or 1):
        raise StartupError(
            f"--{role}-tensor-parallel is {size}, but the {role} is on {placement}.",
            f"Name that many GPUs in --{role}-device, such as cuda:0-{size - 1}, or leave the setting out.",
        )


def _share_a_gpu(plan: EnginePlan, other: EnginePlan) -> bool:
    return not set(plan.placement.gpus).isdisjoint(other.placement.gpus)


def _with_memory_share(plan: EnginePlan, other: EnginePlan) -> EnginePlan:
    """On a GPU that both use, each may take only its KV's share of the free memory, whichever loads first."""
    if not _share_a_gpu(plan, other):
        return plan
    own, others = (each.kv_bytes / len(each.placement.gpus) for each in (plan, other))
    return plan.with_capacity(memory_share=own / (own + others))

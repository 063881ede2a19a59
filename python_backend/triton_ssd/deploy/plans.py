"""From settings to engine plans. `serve` and each model's process come to the same plans on their own."""

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import find_model
from triton_ssd.deploy.settings import Settings
from triton_ssd.engines.devices import Device, Machine, Placement
from triton_ssd.engines.plan import Capacity, EnginePlan, plan_engine
from triton_ssd.speculation.messages import MAX_LOOKAHEAD


def find_target(settings: Settings) -> Checkpoint:
    return find_model(settings.target, settings.target_revision, with_tokenizer=True)


def plan_target(settings: Settings) -> EnginePlan:
    placement, _ = _place(settings)
    capacity = Capacity(settings.max_context, settings.max_sequences, kv_tokens=settings.max_context)
    return plan_engine(find_target(settings), settings.target_engine, settings.dtype, placement, capacity)


def plan_draft(settings: Settings) -> EnginePlan | None:
    if settings.draft_model is None:
        return None
    _, placement = _place(settings)
    checkpoint = find_model(settings.draft_model, settings.draft_revision, with_tokenizer=False)
    # A sequence keeps its pages until it ends, and any one may at some time hold every branch.
    tree_tokens = (settings.branches + 1) * (MAX_LOOKAHEAD + 1)
    kv_tokens = settings.max_context + settings.max_sequences * tree_tokens
    capacity = Capacity(settings.max_context, settings.max_sequences, kv_tokens)
    return plan_engine(checkpoint, settings.draft_engine, settings.dtype, placement, capacity)


def _place(settings: Settings) -> tuple[Placement, Placement]:
    target, draft = (Device.parse(name) if name else None for name in (settings.target_device, settings.draft_device))
    return Machine.detect().place(target, draft, has_draft=settings.draft_model is not None)

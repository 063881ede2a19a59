"""Loads the engine that a plan names, and warms it up."""

import logging
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, cast

from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.interface import DraftEngine, TargetEngine
from triton_ssd.engines.local.decoder import Decoder, Query
from triton_ssd.engines.local.draft import LocalDraft
from triton_ssd.engines.local.longrope import LongRopeDecoder
from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.trtllm.environment import import_loader
from triton_ssd.sampling.grammar import grammars_for

logger = logging.getLogger(__name__)


def _native(plan: EnginePlan) -> Decoder[Any]:
    from triton_ssd.engines.native.loading import load_native

    return load_native(plan)


def _transformers(plan: EnginePlan) -> Decoder[Any]:
    from triton_ssd.engines.transformers.decoder import TransformersDecoder

    decoder = TransformersDecoder(plan)
    if switch := plan.switch_length:
        return LongRopeDecoder(decoder, decoder.for_lengths_from(switch + 1), switch)
    return decoder


# Every engine is in one of these. Each is imported late, since it brings libraries that the others do without.
DECODERS: dict[EngineName, Callable[[EnginePlan], Decoder[Any]]] = {
    EngineName.NATIVE: _native,
    EngineName.TRANSFORMERS: _transformers,
}
# These have a loop of their own. The module has a `load_target`, and a `load_draft` if the engine drafts.
LOADERS: dict[EngineName, Callable[[EnginePlan], ModuleType]] = {
    EngineName.TRTLLM: import_loader,
    EngineName.VLLM: lambda plan: import_module("triton_ssd.engines.vllm.session"),
}


def load_target(plan: EnginePlan) -> TargetEngine:
    if plan.engine in LOADERS:
        return cast(TargetEngine, _loader(plan).load_target(plan))
    return LocalTarget(load_decoder(plan), plan.capacity.prefill_chunk, grammars_for(plan.tokenizer_file))


def load_draft(plan: EnginePlan) -> DraftEngine:
    if plan.engine in LOADERS:
        return cast(DraftEngine, _loader(plan).load_draft(plan))
    grammars = grammars_for(plan.tokenizer_file)
    shortlists = plan.shortlists and plan.is_exact  # Only our CPU kernels read them.
    return LocalDraft(load_decoder(plan), plan.capacity.prefill_chunk, grammars, shortlists)


def load_decoder(plan: EnginePlan) -> Decoder[Any]:
    _announce(plan)
    decoder = DECODERS[plan.engine](plan)
    context = decoder.open((0,))  # One pass warms it up.
    decoder.logits([Query(context, (0,), count=2)])
    context.close()
    return decoder


def drawbacks(plan: EnginePlan) -> str:
    if plan.drafts_for:
        sentences = ["As a draft it does not batch requests, and computes a tree's paths again at every step."]
    else:
        sentences = [
            "It does not batch, so several requests share the speed of one, and it verifies chains, not trees.",
            "It reuses earlier turns, but each request holds its own copy of a shared prefix.",
        ]
    if plan.is_unpacked or not plan.checkpoint.quantization:  # Other schemes decide for themselves what they keep.
        beside = ", where native's int8 takes 1" if plan.placement.gpu is None else ""
        size = f"{plan.weight_bytes / 1e9:.1f} GB, at {plan.bytes_per_weight:g} bytes each"
        sentences.append(f"Its weights take {size}{beside}.")
    if not plan.drafts_for:
        sentences.append("Where two tokens nearly tie, the text may differ from run to run.")
    return " ".join(sentences)


def _loader(plan: EnginePlan) -> ModuleType:
    _announce(plan)
    return LOADERS[plan.engine](plan)


def _announce(plan: EnginePlan) -> None:
    for doubt in plan.checkpoint.cache_warnings:
        logger.warning("%s", doubt)
    if plan.engine == EngineName.TRANSFORMERS:
        cause = plan.obstacle or "the settings name it"
        logger.warning("using the %s engine in %s, because %s. %s", plan.engine, plan.dtype, cause, drawbacks(plan))
    logger.info("loading %s%s", plan, ", and merging its LoRA adapter" if plan.checkpoint.adapter else "")

"""Loads the engine that a plan names, and warms it up."""

import logging
from typing import Any

from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.decoder import Decoder, Query
from triton_ssd.engines.interface import DraftEngine, TargetEngine
from triton_ssd.engines.local import LocalDraft, LocalTarget
from triton_ssd.engines.plan import EnginePlan
from triton_ssd.engines.trtllm.environment import import_trtllm
from triton_ssd.sampling.grammar import grammars_for

logger = logging.getLogger(__name__)


def load_target(plan: EnginePlan) -> TargetEngine:
    if plan.engine == EngineName.TRTLLM:
        _prepare_trtllm(plan)
        from triton_ssd.engines.trtllm import loading

        return loading.load_target(plan)
    return LocalTarget(load_decoder(plan), plan.capacity.prefill_chunk, grammars_for(plan.tokenizer_file))


def load_draft(plan: EnginePlan) -> DraftEngine:
    if plan.engine == EngineName.TRTLLM:
        _prepare_trtllm(plan)
        from triton_ssd.engines.trtllm import loading

        return loading.load_draft(plan)
    return LocalDraft(load_decoder(plan), plan.capacity.prefill_chunk, grammars_for(plan.tokenizer_file))


def load_decoder(plan: EnginePlan) -> Decoder[Any]:
    if plan.fallback:
        logger.warning("using the %s engine in %s, because %s", plan.engine, plan.dtype, plan.fallback)
    logger.info("loading %s", plan)
    decoder: Decoder[Any]
    # Engines are imported late: each brings libraries that the other does without.
    if plan.engine == EngineName.NATIVE:
        from triton_ssd.engines.native.loading import load_native

        decoder = load_native(plan)
    else:
        from triton_ssd.engines.transformers_decoder import TransformersDecoder

        decoder = TransformersDecoder(plan)
    _warm_up(decoder)
    return decoder


def _prepare_trtllm(plan: EnginePlan) -> None:
    logger.info("loading %s", plan)
    import_trtllm(plan.placement.gpus)


def _warm_up(decoder: Decoder[Any]) -> None:
    context = decoder.open((0,))
    decoder.logits([Query(context, (0,), count=2)], borrow=True)
    context.close()

"""Puts the pipeline's parts together."""

from typing import NoReturn

from triton_ssd.pipeline.branches import Branches
from triton_ssd.pipeline.callee import Callee
from triton_ssd.pipeline.caller import Caller
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.draft_link import DraftLink
from triton_ssd.pipeline.observer import Observer
from triton_ssd.pipeline.scheduler import Scheduler
from triton_ssd.pipeline.speculator import Speculator
from triton_ssd.pipeline.verifier import Verifier
from triton_ssd.speculation.cache import SpeculationCache
from triton_ssd.speculation.mailbox import Mailbox
from triton_ssd.speculation.messages import DraftCall, DraftReply, VerifyCall, VerifyReply
from triton_ssd.speculation.policy import Policy
from triton_ssd.text.detokenizer import Decode


def build_scheduler(
    config: SchedulerConfig,
    decode: Decode,
    target: Callee[VerifyCall, VerifyReply],
    draft: Callee[DraftCall, DraftReply] | None,
    mailbox: Mailbox,
    observer: Observer | None = None,
) -> Scheduler:
    """Without a draft, proposals come from n-grams."""
    observer = observer or Observer()
    policy = Policy(config.lookahead_ceiling, config.cache_capacity, has_draft=draft is not None)
    link = DraftLink(Caller("draft", draft or _no_draft, config.draft_timeout), mailbox, policy.evidence)
    cache = SpeculationCache(config.cache_capacity, config.cache_eviction)
    speculator = Speculator(link, Branches(link, cache, policy.evidence, observer), policy, observer)
    verifier = Verifier(Caller("target", target, config.target_timeout), policy.evidence)
    return Scheduler(config, speculator, verifier, decode, observer)


def _no_draft(call: DraftCall) -> NoReturn:
    raise AssertionError("the policy gives no work to a draft that is not there")

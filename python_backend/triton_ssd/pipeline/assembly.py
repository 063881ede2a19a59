"""Puts the pipeline's parts together."""

from triton_ssd.pipeline.callee import Callee
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.draft_link import DraftLink
from triton_ssd.pipeline.line import Line
from triton_ssd.pipeline.observer import Observer
from triton_ssd.pipeline.scheduler import Scheduler
from triton_ssd.pipeline.speculator import DraftSpeculator, NgramSpeculator, Speculator
from triton_ssd.pipeline.verifier import Verifier
from triton_ssd.speculation.mailbox import Mailbox
from triton_ssd.speculation.messages import DraftCall, DraftReply, VerifyCall, VerifyReply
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
    speculator: Speculator = NgramSpeculator()
    if draft:
        link = DraftLink(Line("draft", draft, config.draft_timeout), mailbox)
        speculator = DraftSpeculator(link, config.branches, observer)
    verifier = Verifier(Line("target", target, config.target_timeout))
    return Scheduler(config, speculator, verifier, decode, observer)

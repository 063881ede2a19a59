"""Starts the real server on private ports, and asks it for the same text in every mode."""

import logging
from collections.abc import Iterator

from triton_ssd.config.settings import Settings
from triton_ssd.doctor.conformity import rounding
from triton_ssd.doctor.findings import REPORT_IT, Finding, Status
from triton_ssd.processes.log_lines import LogLine
from triton_ssd.sampling.settings import MAX_LOGPROBS
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd.speculation.config import Mode
from triton_ssd_client import Client, ClientError, Completion

_PROMPT = "The first ten prime numbers are 2, 3,"
_TOKENS = 24
_FIXED_CHAIN = {"proposal": "chain", "confidence": 0, "long_match": 0}  # which is drafted whether or not it pays


def examine_server(settings: Settings) -> Iterator[Finding]:
    log: list[LogLine] = []
    with running_server(on_private_ports(settings), log.append) as server:
        yield Finding(Status.OK, "starts", f"Triton {server.version}, with its log in {server.log.path}")
        try:
            with Client(server.url(), timeout=settings.target_timeout + settings.draft_timeout) as client:
                yield from _modes(client, rounding(server.plans[0]), has_draft=len(server.plans) > 1)
        except ClientError as error:
            yield Finding(Status.FAILED, "answers", str(error), f"{REPORT_IT} {server.log_hint}")
        server.pass_on_log()
    for line in dict.fromkeys(line for line in log if line.level >= logging.WARNING):
        yield Finding(Status.WARNING, f"{line.model} says", line.text)


def compare(subject: str, answer: Completion, plain: Completion, rounding: float, must_draft: bool) -> Finding:
    """`plain` is the answer in `ar`, with its logprobs."""
    stats = answer.stats
    assert stats is not None
    verdict = "the same text"
    for index, (token, own) in enumerate(zip(answer.token_ids, plain.logprobs, strict=True)):
        if token != own.id:
            gaps = [(own.logprob or 0) - (each.logprob or 0) for each in own.top_logprobs if each.id == token]
            is_near_tie = rounding > 0 and any(gap <= rounding for gap in gaps)
            if not is_near_tie:
                remedy = f"{REPORT_IT} Meanwhile, serve with --mode ar."
                return Finding(Status.FAILED, subject, f"{answer.text!r}, which is not the text of ar", remedy)
            verdict = f"the same text up to a near-tie at token {index}"
            break
    detail = f"{verdict}, with {stats.accepted} of {stats.drafted} drafted tokens accepted"
    if must_draft and not stats.drafted:
        remedy = "The server's log says why the draft is down. Meanwhile, serve with --draft ngram."
        return Finding(Status.FAILED, subject, "the draft proposed nothing", remedy)
    if must_draft and not stats.accepted:
        return Finding(Status.WARNING, subject, detail, "Choose a draft from the target's family, or --draft ngram.")
    return Finding(Status.OK, subject, detail)


def _modes(client: Client, rounding: float, has_draft: bool) -> Iterator[Finding]:
    plain = client.generate(
        _PROMPT, mode=Mode.AR, max_tokens=_TOKENS, ignore_eos=True, return_log_probs=True, top_logprobs=MAX_LOGPROBS
    )
    yield Finding(Status.OK, "answers in ar", f"{_PROMPT!r} goes on {plain.text!r}")
    for mode, speculation in ((Mode.SD, _FIXED_CHAIN), (Mode.SSD, None)):
        answer = client.generate(
            _PROMPT, mode=mode, speculation=speculation, max_tokens=_TOKENS, ignore_eos=True, lookup_answers=False
        )
        yield compare(f"answers in {mode}", answer, plain, rounding, must_draft=has_draft and mode == Mode.SD)

"""The `orchestrator` model: runs the pipeline, with BLS calls to the draft and the target."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.backend.base import TritonModel, error_response, send
from triton_ssd.backend.callee import bls_callee
from triton_ssd.backend.files import fetch, load_tokenizer
from triton_ssd.backend.private_folder import PrivateFolder
from triton_ssd.backend.wire import json_tensor, read_json
from triton_ssd.deploy.plans import find_target
from triton_ssd.deploy.settings import Settings
from triton_ssd.deploy.tensors import CHUNK, REQUEST
from triton_ssd.pipeline.draft_link import DraftLink
from triton_ssd.pipeline.request import Chunk, Request
from triton_ssd.pipeline.scheduler import Scheduler, SchedulerConfig
from triton_ssd.pipeline.speculator import DraftSpeculator, NgramSpeculator, Speculator
from triton_ssd.pipeline.verifier import Verifier
from triton_ssd.speculation.messages import DraftReply, VerifyReply
from triton_ssd.text.detokenizer import IncrementalDetokenizer


class OrchestratorModel(TritonModel):
    holds_state = True

    def load(self, settings: Settings) -> None:
        target = fetch(find_target(settings))
        tokenizer = load_tokenizer(target)
        self._folder = PrivateFolder()
        config = SchedulerConfig(
            mode=settings.mode,
            lookahead=settings.lookahead,
            max_sequences=settings.max_sequences,
            max_context=target.context_within(settings.max_context),
            kv_tokens=settings.max_context,
            end_tokens=target.end_tokens | tokenizer.end_tokens,
        )
        verifier = Verifier(bls_callee("target", VerifyReply, self._folder.secret))
        detokenizer = partial(IncrementalDetokenizer, tokenizer.decode)
        self._scheduler = Scheduler(config, self._speculator(settings), verifier, detokenizer)

    async def execute(self, requests: list[Any]) -> None:
        await asyncio.gather(*map(self._serve, requests))

    def finalize(self) -> None:
        self._folder.leave()

    def _speculator(self, settings: Settings) -> Speculator:
        if settings.draft_model is None:
            return NgramSpeculator()
        draft = bls_callee("draft", DraftReply, self._folder.secret)
        return DraftSpeculator(DraftLink(draft, self._folder.mailbox), settings.branches)

    async def _serve(self, triton_request: Any) -> None:
        sender = triton_request.get_response_sender()
        try:
            request = read_json(triton_request, REQUEST, Request)
            async with aclosing(self._scheduler.generate(request)) as chunks:
                async for chunk in chunks if request.stream else _joined(chunks):
                    response = pb_utils.InferenceResponse([json_tensor(CHUNK, chunk)])
                    send(sender, response, last=chunk.finish_reason is not None)
        except Exception as error:  # Triton would only log it, and the client would wait for ever.
            send(sender, error_response(error), last=True)


async def _joined(chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
    parts = [chunk async for chunk in chunks]
    tokens = tuple(token for part in parts for token in part.tokens)
    yield replace(parts[-1], text="".join(part.text for part in parts), tokens=tokens)

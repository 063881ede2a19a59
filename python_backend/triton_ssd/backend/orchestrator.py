"""The `orchestrator` model: runs the pipeline, with BLS calls to the draft and the target."""

import asyncio
from contextlib import aclosing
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
from triton_ssd.pipeline.assembly import build_scheduler
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.request import Request
from triton_ssd.speculation.messages import DraftReply, VerifyReply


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
            branches=settings.branches,
            end_tokens=target.end_tokens | tokenizer.end_tokens,
        )
        verify = bls_callee("target", VerifyReply, self._folder.secret)
        draft = bls_callee("draft", DraftReply, self._folder.secret) if settings.draft_model else None
        self._scheduler = build_scheduler(config, tokenizer.decode, verify, draft, self._folder.mailbox)

    async def execute(self, requests: list[Any]) -> None:
        await asyncio.gather(*map(self._serve, requests))

    def finalize(self) -> None:
        self._folder.leave()

    async def _serve(self, triton_request: Any) -> None:
        sender = triton_request.get_response_sender()
        try:
            request = read_json(triton_request, REQUEST, Request)
            async with aclosing(self._scheduler.generate(request)) as chunks:
                async for chunk in chunks:
                    response = pb_utils.InferenceResponse([json_tensor(CHUNK, chunk)])
                    send(sender, response, last=chunk.finish_reason is not None)
        except Exception as error:  # Triton would only log it, and the client would wait for ever.
            send(sender, error_response(error), last=True)

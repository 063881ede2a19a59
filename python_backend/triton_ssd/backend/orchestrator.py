"""The `orchestrator` model: runs the pipeline on an event loop of its own, with BLS calls to draft and target."""

import asyncio
import hashlib
import json
import secrets
import threading
import time
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import uvloop

from triton_ssd.api.outputs import spelled
from triton_ssd.api.tensors import REQUEST_ID, TICKET
from triton_ssd.backend.base import TritonModel
from triton_ssd.backend.callee import bls_callee
from triton_ssd.backend.files import fetch, load_tokenizer
from triton_ssd.backend.messages import Responder, error_response, send
from triton_ssd.backend.metrics import triton_instrument
from triton_ssd.backend.relay import ChunkMessage, RequestMessage, chunk_tensor, read_request, sealed_tensor
from triton_ssd.config.plans import find_target
from triton_ssd.config.settings import Settings
from triton_ssd.errors import UnavailableError
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.request import MAX_LABEL_CHARS, Request
from triton_ssd.pipeline.scheduler import Scheduler
from triton_ssd.pipeline.telemetry.observer import Status
from triton_ssd.pipeline.telemetry.publisher import Publisher
from triton_ssd.pipeline.telemetry.recorder import Recorder
from triton_ssd.speculation.messages import DraftReply, VerifyReply

_KEEP_ALIVE_SECONDS = 0.2


class _PreciseLoop(uvloop.Loop):
    """A reply takes several turns of the loop to reach its round, and uvloop's are the quickest."""

    time = staticmethod(time.monotonic)  # uvloop's own counts whole milliseconds, which cannot price a row or a step.


class OrchestratorModel(TritonModel):
    holds_state = True

    def load(self, settings: Settings) -> None:
        target = fetch(find_target(settings))
        self._tokenizer = tokenizer = load_tokenizer(target, settings)
        folder = self.folder
        config = SchedulerConfig.of(settings, target.context_within(settings.max_context), tokenizer.end_tokens)
        verify = bls_callee("target", VerifyReply, folder.secret)
        draft = bls_callee("draft", DraftReply, folder.secret) if settings.draft_model else None
        recorder = Recorder()
        self._scheduler = Scheduler(config, tokenizer.decode, verify, draft, folder.stop_flag, recorder)
        self._publisher = Publisher(recorder, self._status, triton_instrument)
        self._publisher.start()
        self._own_requests = 0  # During a reload, the shared_status also count those of the other orchestrator.
        self._responder, self._loop = Responder(), self.new_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pipeline", daemon=True)
        self._thread.start()

    def new_loop(self) -> asyncio.AbstractEventLoop:
        """Its clock is the pipeline's."""
        return _PreciseLoop()

    def execute(self, requests: list[Any]) -> None:
        with self.heartbeat.working():
            for request in requests:
                try:
                    self._take(request)
                except Exception as error:
                    send(request.get_response_sender(), error_response(error), last=True)

    def before_beat(self) -> None:
        asyncio.run_coroutine_threadsafe(self._tend(), self._loop).result()

    def unload(self) -> None:
        asyncio.run_coroutine_threadsafe(self._end_requests(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._responder.close()
        self._publisher.stop()

    def _take(self, triton_request: Any) -> None:
        received, sender = read_request(triton_request, self.folder.secret), triton_request.get_response_sender()
        if received.request:
            label, ticket = _names(triton_request)
            request = _of_ticket(replace(received.request, label=label), ticket)
            asyncio.run_coroutine_threadsafe(self._serve(request, ticket, received, sender), self._loop)
        else:  # Nothing queues a cancel, and nothing refuses one.
            self._loop.call_soon_threadsafe(self._scheduler.cancel, received.cancel)
            send(sender, None, last=True)

    async def _serve(self, request: Request, ticket: str, received: RequestMessage, sender: Any) -> None:
        self.shared_status.requests += 1  # before the next line, or `serve` could find none while this one is admitted
        self._own_requests += 1
        self._obey()
        try:
            await self._send_chunks(request, ticket, received, sender)
        except Exception as error:  # Whatever it is, the client must hear of it.
            aborted = self.shared_status.abort.get()
            await self._responder.fail(sender, UnavailableError(aborted) if aborted else error)
        finally:
            self.shared_status.requests -= 1
            self._own_requests -= 1

    async def _send_chunks(self, request: Request, ticket: str, received: RequestMessage, sender: Any) -> None:
        """The front door cancels by the `ticket` that it gave. For any other request, Triton must be asked."""
        watched, logprob = "" if ticket else secrets.token_hex(16), 0.0
        keep_alive = _KEEP_ALIVE_SECONDS if watched else None
        async with aclosing(self._scheduler.generate(request, ticket or watched, keep_alive)) as chunks:
            async for chunk in chunks:
                chunk, last = await spelled(chunk, self._tokenizer.spell), chunk.finish_reason is not None
                if received.relayed:
                    logprob += sum(entry.picked for entry in chunk.logprobs)
                    message = ChunkMessage(
                        ticket or watched,
                        chunk,
                        logprob,
                        received.stock,
                        relays=bool(watched),
                        splits_scores=request.splits_scores,
                    )
                    await self._responder.send(sender, sealed_tensor(message, self.folder.secret), last)
                    continue
                if watched and await self._responder.is_cancelled(sender):  # It tells a model that is called directly.
                    self._scheduler.cancel(watched)
                if not chunk.empty:
                    await self._responder.send(sender, chunk_tensor(chunk), last)

    async def _tend(self) -> None:
        """Trade news with `serve`. That this returns shows that neither the loop nor the responder is stuck."""
        self._obey()
        status = self._scheduler.status()
        self.shared_status.draft_down.set(status.draft_down)
        self.shared_status.target_down.set(status.target_down)
        await self._responder.flush()

    def _status(self) -> Status:
        """The scheduler learns that the draft has gone only by calling it, which an idle server does not do."""
        status = self._scheduler.status()
        return replace(status, draft_down=status.draft_down or self.shared_status.draft_gone.get())

    def _obey(self) -> None:
        if self.shared_status.draining or self.shared_status.abort.get():
            self._scheduler.stop_admission()
        if reason := self.shared_status.abort.get():
            self._scheduler.abort(reason)

    async def _end_requests(self) -> None:
        self._scheduler.abort("the orchestrator is being unloaded")
        while self._own_requests:
            await self._responder.flush()


def _of_ticket(request: Request, ticket: str) -> Request:
    """The request with the tenant and the caller that the ticket names, whatever it said of them itself."""
    tenant, _, caller = ticket.rpartition("/")[0].rpartition("/")
    sampling = request.sampling
    if tenant:  # No salt that another tenant chooses can give the same hash.
        salted = f"{tenant}/{sampling.cache_salt}".encode()
        sampling = replace(sampling, cache_salt=hashlib.sha256(salted).hexdigest())
    return replace(request, sampling=sampling, tenant=tenant, fairness_key=caller)


def _names(request: Any) -> tuple[str, str]:
    """The client's id for the request, and the front door's ticket. Either may be empty."""
    try:
        parameters = json.loads(request.parameters())
        label, ticket = request.request_id() or parameters.get(REQUEST_ID, ""), parameters.get(TICKET, "")
    except ValueError:  # not UTF-8
        label, ticket = "", ""
    return str(label)[:MAX_LABEL_CHARS], str(ticket)

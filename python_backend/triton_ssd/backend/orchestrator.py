"""The `orchestrator` model: runs the pipeline on an event loop of its own, with BLS calls to draft and target."""

import asyncio
import json
import threading
import time
from contextlib import aclosing
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec
import triton_python_backend_utils as pb_utils
import uvloop

from triton_ssd.api.cancellation import KEEP_ALIVE_SECONDS, new_ticket, with_owner
from triton_ssd.api.envelopes import ChunkEnvelope, RequestEnvelope, decode_request, encode_chunk
from triton_ssd.api.outputs import spelled
from triton_ssd.api.tensors import CHUNK, REQUEST, REQUEST_ID, TICKET
from triton_ssd.backend.callee import bls_callee
from triton_ssd.backend.files import fetch, load_tokenizer
from triton_ssd.backend.messages import DecoupledModel, error_response, read_text, send, text_tensor
from triton_ssd.config.plans import find_target
from triton_ssd.config.settings import Settings
from triton_ssd.errors import UnavailableError
from triton_ssd.pipeline.config import SchedulerConfig
from triton_ssd.pipeline.request import MAX_LABEL_CHARS, Request
from triton_ssd.pipeline.rpc import CallThread
from triton_ssd.pipeline.scheduler import Scheduler
from triton_ssd.pipeline.telemetry.catalog import Metric, Series
from triton_ssd.pipeline.telemetry.publisher import Publisher
from triton_ssd.pipeline.telemetry.recorder import Recorder, Status
from triton_ssd.speculation.messages import DraftReply, VerifyReply


class _PreciseLoop(uvloop.Loop):
    """A reply takes several turns of the loop to reach its round, and uvloop's are the quickest."""

    time = staticmethod(time.monotonic)  # uvloop's own counts whole milliseconds, which cannot price a row or a step.


class OrchestratorModel(DecoupledModel):
    holds_state = True

    def load(self, settings: Settings) -> None:
        target = fetch(find_target(settings))
        self._tokenizer = tokenizer = load_tokenizer(target, settings)
        config = SchedulerConfig.of(settings, target.context_within(settings.max_context), tokenizer.end_tokens)
        verify = bls_callee("target", VerifyReply, self.folder.secret)
        draft = bls_callee("draft", DraftReply, self.folder.secret) if settings.draft_model else None
        recorder = Recorder()
        self._scheduler = Scheduler(config, tokenizer.decode, verify, draft, self.folder.stop_flag, recorder)
        self._publisher = Publisher(recorder, self._status, _triton_metric)
        self._publisher.start()
        self._own_requests = 0  # During a reload, the shared count includes those of the other orchestrator.
        self._responder = CallThread("responder")  # Triton keeps unread responses, so this never waits for a client.
        self._loop = self.new_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pipeline", daemon=True)
        self._thread.start()

    def new_loop(self) -> asyncio.AbstractEventLoop:
        """The pipeline takes all its times from this loop's clock."""
        return _PreciseLoop()

    def start(self, request: Any, sender: Any) -> None:
        envelope = decode_request(read_text(request, REQUEST), self.folder.secret)
        if envelope.request:
            label, ticket = _label_and_ticket(request)
            serving = self._serve(replace(envelope.request, label=label), ticket, envelope, sender)
            asyncio.run_coroutine_threadsafe(serving, self._loop)
        else:  # A cancel gets in also when the queue is full or the server drains.
            self._loop.call_soon_threadsafe(self._scheduler.cancel, envelope.cancel)
            send(sender, None, last=True)

    def before_beat(self) -> None:
        asyncio.run_coroutine_threadsafe(self._sync_status(), self._loop).result()

    def unload(self) -> None:
        asyncio.run_coroutine_threadsafe(self._end_requests(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._responder.close()
        self._publisher.stop()

    async def _serve(self, request: Request, ticket: str, envelope: RequestEnvelope, sender: Any) -> None:
        # It counts before it is admitted, or a drain could find no request and stop the server under it.
        self.shared_status.requests += 1
        self._own_requests += 1
        self._apply_stop_orders()
        try:
            await self._send_chunks(request, ticket, envelope, sender)
        except Exception as error:
            aborted = self.shared_status.abort.get()
            failure = UnavailableError(aborted) if aborted else error
            await self._responder.run(lambda: send(sender, error_response(failure), last=True))
        finally:
            self.shared_status.requests -= 1
            self._own_requests -= 1

    async def _send_chunks(self, request: Request, ticket: str, envelope: RequestEnvelope, sender: Any) -> None:
        polls_cancel = not ticket  # There is no front door to send the cancel.
        ticket = ticket or new_ticket()
        keep_alive = KEEP_ALIVE_SECONDS if polls_cancel else None
        logprob = 0.0
        async with aclosing(self._scheduler.generate(with_owner(request, ticket), ticket, keep_alive)) as chunks:
            async for chunk in chunks:
                chunk = await spelled(chunk, self._tokenizer.spell)
                last = chunk.finish_reason is not None
                if envelope.bare:
                    # No postprocessing follows, but outside an ensemble Triton flags the running request itself.
                    if polls_cancel and await self._responder.run(sender.is_cancelled):
                        self._scheduler.cancel(ticket)
                    if not chunk.empty:
                        await self._send(sender, msgspec.json.encode(chunk), last)
                else:
                    logprob += sum(entry.picked for entry in chunk.logprobs)
                    wrapped = ChunkEnvelope(ticket, chunk, logprob, envelope.stock, polls_cancel, request.splits_scores)
                    await self._send(sender, encode_chunk(wrapped, self.folder.secret), last)

    async def _send(self, sender: Any, chunk: bytes, last: bool) -> None:
        """With the last response, Triton frees what `sender.is_cancelled` reads."""
        tensor = text_tensor(CHUNK, chunk)
        await self._responder.run(lambda: send(sender, pb_utils.InferenceResponse([tensor]), last))

    async def _flush_responses(self) -> None:
        await self._responder.run(lambda: None)

    async def _sync_status(self) -> None:
        """That this returns shows that neither the loop nor the responder is stuck."""
        self._apply_stop_orders()
        status = self._scheduler.status()
        self.shared_status.draft_down.set(status.draft_down)
        self.shared_status.target_down.set(status.target_down)
        await self._flush_responses()

    def _status(self) -> Status:
        """The scheduler learns that the draft has gone only by calling it, which an idle server does not do."""
        status = self._scheduler.status()
        return replace(status, draft_down=status.draft_down or self.shared_status.draft_gone.get())

    def _apply_stop_orders(self) -> None:
        if self.shared_status.draining or self.shared_status.abort.get():
            self._scheduler.stop_admission()
        if reason := self.shared_status.abort.get():
            self._scheduler.abort(reason)

    async def _end_requests(self) -> None:
        self._scheduler.abort("the orchestrator is being unloaded")
        while self._own_requests:
            await self._flush_responses()


def _label_and_ticket(request: Any) -> tuple[str, str]:
    """The client's id for the request, and the front door's ticket. Either may be empty."""
    try:
        parameters = json.loads(request.parameters())
        label = request.request_id() or parameters.get(REQUEST_ID, "")
    except ValueError:  # They are not UTF-8.
        return "", ""
    return str(label)[:MAX_LABEL_CHARS], str(parameters.get(TICKET, ""))


@cache  # Triton takes a series off its metrics port when it, or its family, is collected.
def _triton_metric(series: Series) -> Any:
    buckets = {"buckets": list(series.metric.buckets)} if series.metric.buckets else {}
    return _triton_family(series.metric).Metric(labels=series.labels, **buckets)


@cache
def _triton_family(metric: Metric) -> Any:
    kind = getattr(pb_utils.MetricFamily, metric.kind.name)
    return pb_utils.MetricFamily(name=metric.name, description=metric.help, kind=kind)

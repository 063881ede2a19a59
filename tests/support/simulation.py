"""The pipeline in simulated time, with no threads: an hour's timeout costs nothing, and every run is the same."""

import asyncio
import selectors
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from tests.support.pipeline import Pipeline
from triton_ssd.engines.native.cpu.decoder import CpuDecoder
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.pipeline.telemetry.recorder import Recorder
from triton_ssd.speculation.config import Spread
from triton_ssd.speculation.messages import DraftReply

CALL_SECONDS = {"target": 1.0, "draft": 0.25}
VOCAB = 12
_STATES = 1009
_TABLE = np.random.default_rng(0).normal(0, 2, (_STATES, VOCAB)).astype(np.float32)


class _Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout  # rather than wait
        return []


class _SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


class Events(Recorder):
    """`events["verified"]` lists the arguments of every call of `verified`, and so on."""

    def __init__(self):
        self.events = defaultdict(list)
        for name in vars(Recorder):
            if not name.startswith(("_", "take_", "totals")):
                setattr(self, name, self._note(self.events[name]))

    @staticmethod
    def _note(calls):
        return lambda *arguments, **named: calls.append((*arguments, *named.values()))

    @property
    def summaries(self):
        return [summary for (summary,) in self.events["ended"]]


class Simulation(Pipeline):
    """A call takes `seconds(role, call)`, and the callee does its work at the end of them."""

    patience = 1e6
    new_loop = _SimulatedLoop
    step_seconds = 0.1  # what the draft says that a step took, or None for its own word

    def __init__(self, *decoders, **options):
        self.calls = {"target": [], "draft": []}
        self.overlaps = 0  # calls sent while the same callee had another
        self.seconds = lambda role, call: CALL_SECONDS[role]
        self._target_decoder = decoders[0]
        super().__init__(*decoders, **{"observer": Events(), "draft_timeout": 10, "target_timeout": 120} | options)

    def callee(self, role):
        unanswered = set()

        def answer(call, reply):
            unanswered.remove(reply)
            try:
                reply.set_result(self._timed(getattr(self, role)(call)))
            except Exception as error:
                reply.set_exception(error)

        def send(call):
            self.calls[role].append(call)
            self.overlaps += len(unanswered)
            unanswered.add(reply := self.loop.create_future())
            self.loop.call_later(self.seconds(role, call), answer, call, reply)
            return reply

        return send

    def _timed(self, reply):
        if isinstance(reply, DraftReply) and self.step_seconds:
            return replace(reply, pass_seconds=self.step_seconds * reply.result.steps)
        return reply

    @property
    def overflows(self):
        """How often a `checksum_decoder` as the target was asked for more KV than it had."""
        return self._target_decoder.pool.overflows

    @property
    def now(self):
        return self.loop.time()

    @property
    def rounds(self):
        return [call for call in self.calls["target"] if call.updates]

    @property
    def proposals(self):
        """The first sequence's, after its prefill."""
        return [call.proposals[0] for call in self.rounds[1:]]

    def draft_requests(self, target_idle):
        calls = (call for call in self.calls["draft"] if call.target_idle == target_idle)
        return [call.request for call in calls if any(each.nodes for each in call.request.frontiers.values())]

    def warmed_up(self, length=90, **options):
        """With its costs measured, and no record of that."""
        self.generate((0,), length, **options)
        for calls in (*self.calls.values(), *self.observer.events.values()):
            calls.clear()
        return self

    async def at(self, seconds, action):
        """Await a coroutine, or call a function, when the clock shows so many seconds."""
        await asyncio.sleep(seconds - self.now)
        return await action if asyncio.iscoroutine(action) else action()

    async def timed(self, request, **options):
        """The answer or the error, and when it came."""
        (result,) = await asyncio.gather(self.answer(request, **options), return_exceptions=True)
        return result, self.now


def forking(*decoders, **options):
    """Its proposals are trees even with random weights, whose probabilities would make hardly a node worth a row."""
    return Simulation(*decoders, **{"spread": Spread.GEOMETRIC, "cache_capacity": 4} | options)


def checksum_key(token, position):
    return (token + 1) * (position * position + 31 * position + 7) % _STATES


def checksum_table(wrong_every):
    """The logits for each checksum."""
    table = _TABLE.copy()
    if wrong_every:
        table[::wrong_every] = np.roll(_TABLE[::wrong_every], 1, axis=1)
    return table


def plain_logits(tokens):
    """What a `checksum_decoder` should give after these tokens."""
    return _TABLE[sum(checksum_key(token, position) for position, token in enumerate(tokens)) % _STATES]


class ChecksumModel:
    """Its logits depend on what every slot of a row's path holds, so any mistake in the KV changes the text."""

    max_rows = 64

    def __init__(self, slots, wrong_every):
        self.kv = np.zeros(slots, np.int64)
        self.after_storing = lambda rows: None  # A test may raise here.
        self._table = checksum_table(wrong_every)

    def run(self, rows, spans):
        self.kv[rows.slots[rows.paths, rows.positions]] = checksum_key(rows.tokens.astype(np.int64), rows.positions)
        self.after_storing(rows)
        sums = self.kv[rows.slots].cumsum(axis=1)[rows.paths[rows.wanted], rows.positions[rows.wanted]]
        return self._table[sums % _STATES]


class _WatchedPool(SlotPool):
    overflows = 0

    def take(self, count):
        self.overflows += count > self.free
        return super().take(count)


class _Timeless(CpuDecoder):
    pass_seconds = property(lambda self: 0.0, lambda self, seconds: None)


def checksum_decoder(kv_tokens=4096, wrong_every=0, max_context=256):
    """The native decoder and its KV store, round a model that costs nothing. A draft may be wrong now and then."""
    model = ChecksumModel(kv_tokens, wrong_every)
    shape = SimpleNamespace(vocab_size=VOCAB, max_context=max_context)
    decoder = _Timeless(shape, model, _WatchedPool(kv_tokens))
    decoder.model = model
    return decoder

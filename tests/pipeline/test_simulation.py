"""Whatever arrives, is cancelled, is late or breaks, three laws hold, on the native KV store with a tiny pool:

1. The output is that of plain decoding.
2. Each request ends exactly once.
3. All KV and all trees return.

They also hold where layers forget, and draw on tiny stores of places and of recurrent states.
"""

import asyncio
import logging
import os
import random
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from tests.support.forgetting import ForgettingDecoder
from tests.support.pipeline import CLASSICAL, joined, spell
from tests.support.simulation import CALL_SECONDS, VOCAB, Simulation, checksum_decoder, plain_logits
from triton_ssd.engines.native.kv import PagedContext
from triton_ssd.engines.native.pool import SlotPool
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.errors import GenerationError, TooLongError, UnavailableError
from triton_ssd.pipeline.batch import Batch
from triton_ssd.pipeline.output import Output
from triton_ssd.pipeline.request import Request
from triton_ssd.pipeline.sequence import Sequence
from triton_ssd.pipeline.speculator import Speculator
from triton_ssd.pipeline.telemetry.recorder import Ending
from triton_ssd.sampling.acceptance import Expansion
from triton_ssd.sampling.sampler import pick_token
from triton_ssd.sampling.settings import ProcessorSettings, Sampling
from triton_ssd.speculation.config import WAITS, Eviction, Fallback, Mode, ProposalShape, SpeculationConfig, Spread
from triton_ssd.speculation.messages import DraftReply, DraftResult, VerifyReply, sequence_places
from triton_ssd.speculation.paths import shared_length

EXAMPLES = int(os.environ.get("SIMULATION_EXAMPLES", "120"))
END, CONTEXT, LOOKAHEAD = 0, 160, 6
PREFIX = tuple(range(1, VOCAB)) * 4  # Prompts start with a part of it, so they share pages.


@dataclass
class Client:
    arrives: float
    request: Request
    leaves: float | None  # so long after it arrived
    politely: bool  # by `cancel`, or else by dropping its task
    pause: float  # after each chunk


@dataclass
class Forgetting:
    """A model's sliding layers, or its recurrent ones if it has `sequences`."""

    lookback: int
    more_places: int  # than one sequence needs
    sequences: int
    saved_states: int


@dataclass
class World:
    clients: list[Client]
    faults: dict[str, dict[int, str]]  # for each callee, by the number of the call
    target_kv: int
    draft: dict | None
    config: dict
    scrambled: (
        bool  # The draft's trees are random: its candidates are, and some nodes go missing or lose their parents.
    )
    forgetting: dict[str, Forgetting] = field(default_factory=dict)  # by role


def rarely(strategy, otherwise=None):
    return st.integers(0, 3).flatmap(lambda draw: strategy if draw == 3 else st.just(otherwise))


def seconds(most):
    return st.integers(0, 4 * most).map(lambda quarters: quarters / 4)


tokens = st.integers(0, VOCAB - 1)
requests = st.builds(
    Request,
    prompt=st.builds(lambda shared, own: (*PREFIX[:shared], *own), st.integers(0, 44), st.lists(tokens, min_size=1)),
    max_tokens=st.sampled_from([60, 90, 30, 10, 5, 2, 1, None]),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0.0, 1.0]),
        seed=st.integers(0, 3),
        processors=rarely(st.just(ProcessorSettings(frequency_penalty=0.5)), ProcessorSettings()),
        logprobs=rarely(st.just(0)),
    ),
    mode=st.sampled_from([Mode.SSD, Mode.SSD, Mode.AUTO, Mode.SD, Mode.AR]),
    lookahead=st.integers(1, LOOKAHEAD),
    speculation=st.builds(
        SpeculationConfig,
        confidence=rarely(st.just(0.2)),
        spread=st.sampled_from(Spread),
        fallback=st.sampled_from(Fallback),
        long_match=rarely(st.sampled_from([0, 4])),
        proposal=rarely(st.just(ProposalShape.CHAIN)),
    ),
    prediction=rarely(st.lists(tokens, max_size=30).map(tuple), ()),
    ignore_eos=rarely(st.just(False), True),
    stream=st.booleans(),
    stop_words=rarely(
        st.lists(st.tuples(tokens, tokens).map(lambda pair: spell(pair)[:-2]), max_size=6).map(tuple), ()
    ),
    stop_tokens=rarely(st.tuples(tokens), ()),
    min_tokens=rarely(st.integers(1, 20), 0),
    fairness_key=st.sampled_from(["", "one", "another"]),
)
clients = st.builds(Client, seconds(20), requests, rarely(seconds(30)), st.booleans(), rarely(seconds(50), 0))
FAULTS = ["slow", "hangs", "raises", "breaks off", "forgets", "nonsense"]
faults = st.dictionaries(st.integers(0, 40), st.sampled_from(FAULTS), max_size=4)
every_fault = st.permutations(range(0, 30, 5)).map(lambda calls: dict(zip(calls, FAULTS, strict=True)))
drafts = st.fixed_dictionaries(
    {
        "kv_tokens": st.sampled_from([400, 100, 30]),
        "wrong_every": st.sampled_from([4, 0, 1]),
        "max_context": st.sampled_from([CONTEXT, 50]),
    }
)
configs = st.fixed_dictionaries(
    {
        "max_sequences": st.sampled_from([4, 8, 2, 1]),
        "max_queue": rarely(st.just(1), 100),
        "branches": st.sampled_from([8, 1, 30]),
        "cache_capacity": st.sampled_from([64, 6]),
        "cache_eviction": st.sampled_from(Eviction),
        "prefill_chunk": st.sampled_from([16, 5, None]),
        "lookup_memory": st.sampled_from([2**25, 2**16, 0]),
        "request_timeout": rarely(st.just(40), 1e5),
    }
)
worlds = st.builds(
    World,
    st.lists(clients, min_size=3, max_size=10),
    st.fixed_dictionaries({"target": faults, "draft": faults | every_fault}),
    st.sampled_from([128, 96, 200]),
    st.one_of(drafts, drafts.map(dict), st.none()),
    configs,
    rarely(st.just(True), False),
)


def with_priorities(clients):
    """The later that one arrives, the more urgent it is, so that many are preempted."""
    return [
        replace(each, arrives=each.arrives + 3 * index, request=replace(each.request, priority=len(clients) - index))
        for index, each in enumerate(clients)
    ]


forgetting = st.one_of(
    st.builds(Forgetting, st.sampled_from([20, 5, 40]), st.sampled_from([30, 0, 70, 200]), st.just(0), st.just(0)),
    st.builds(
        Forgetting, st.just(3), st.sampled_from([60, 0, 20]), st.sampled_from([4, 2, 8]), st.sampled_from([6, 0, 1])
    ),
)
forgetful_worlds = st.builds(
    replace,
    worlds,
    clients=st.lists(clients, min_size=3, max_size=6).map(with_priorities),
    faults=st.fixed_dictionaries({"target": rarely(faults, {}), "draft": faults}),
    forgetting=st.fixed_dictionaries({"target": forgetting}, optional={"draft": forgetting}),
)


def decoder_in(world, role, kv_tokens, **options):
    if not (layers := world.forgetting.get(role)):
        return checksum_decoder(kv_tokens, **options)
    reserve, sequences = world.config["prefill_chunk"] or CONTEXT, layers.sequences
    if role == "draft" and sequences:  # A draft has a state for every sequence that the target admits.
        sequences = min(world.config["max_sequences"], world.forgetting["target"].sequences or 8)
    places = sequence_places(layers.lookback, LOOKAHEAD) + layers.more_places
    sizes = StoreSizes(kv_tokens + reserve, places + reserve, sequences + layers.saved_states, reserve, sequences)
    return ForgettingDecoder(sizes, layers.lookback, **options)


def plain_decoding(request, room):
    """The tokens, the text and the finish reason, one token at a time, with none of the pipeline."""
    ends = {*request.stop_tokens, *(() if request.ignore_eos else (END,))}
    output = []
    while len(output) < min(request.max_tokens or room, CONTEXT - len(request.prompt)):
        logits = plain_logits([*request.prompt, *output]).copy()
        for token, uses in Counter(output).items():
            logits[token] -= request.sampling.processors.frequency_penalty * uses
        if len(output) < request.min_tokens:
            logits[list(ends)] = float("-inf")
        before = spell(output)
        output.append(pick_token(logits, request.sampling, len(request.prompt) + len(output)))
        if output[-1] in ends:
            return tuple(output), before, "stop"
        text = spell(output)
        starts = [
            at for word in request.stop_words if (at := text.find(word, max(0, len(before) - len(word) + 1))) >= 0
        ]
        if starts and len(output) > request.min_tokens:
            return tuple(output), text[: min(starts)], "stop"
    return tuple(output), spell(output), "length"


def scramble(reply, seed):
    draw = random.Random(seed)

    def scrambled(expansions):
        paths = [*(path for path in expansions if draw.random() < 0.9), tuple(draw.choices(range(VOCAB), k=2))]
        return {
            path: Expansion({token: draw.uniform(0.01, 0.25) for token in draw.sample(range(VOCAB + 1), 4)})
            for path in paths
        }

    return replace(
        reply, result=DraftResult({name: scrambled(own) for name, own in reply.result.expansions.items()}, 1)
    )


def disturb(simulation, role, decoder, world, struck):
    worker = getattr(simulation, role)

    def fault():
        return world.faults[role].get(len(simulation.calls[role]) - 1)

    def break_off(rows):
        if fault() == "breaks off":
            raise MemoryError("the pass broke off")

    def disturbed(call):
        struck[role, fault()] += 1
        if fault() == "raises":
            raise OSError("the call failed")
        if fault() == "forgets":
            worker(type(call)() if role == "target" else type(call)(call.number, live=()))
        reply = worker(call)
        if fault() == "nonsense":
            return VerifyReply((), reply.kv) if role == "target" else DraftReply(DraftResult({"": {(): Expansion({})}}))
        if role == "target":
            for proposal, verdict in zip(call.proposals, reply.verdicts, strict=True):
                accepted = verdict.outcome.tokens[:-1] if verdict.outcome else ()
                struck["a fork", "accepted"] += bool(accepted) and shared_length(proposal[0], accepted) < len(accepted)
        return scramble(reply, len(simulation.calls[role])) if role == "draft" and world.scrambled else reply

    decoder.model.after_storing = break_off
    setattr(simulation, role, disturbed)
    return lambda: {"slow": 5, "hangs": 200}.get(fault(), CALL_SECONDS[role])


async def visit(simulation, client, label):
    """The chunks that the client got, and its error."""
    chunks = []

    async def read():
        request = replace(client.request, label=label)
        async with aclosing(simulation.scheduler.generate(request, label, keep_alive=7)) as stream:
            async for chunk in stream:
                chunks.append(chunk)
                await asyncio.sleep(client.pause)

    await asyncio.sleep(client.arrives)
    reader = asyncio.create_task(read())
    await asyncio.wait([reader], timeout=client.leaves)
    simulation.scheduler.cancel(label) if client.politely else reader.cancel()
    (error,) = await asyncio.gather(reader, return_exceptions=True)
    return chunks, error


def check_output(world, client, chunks, summary, target_faults):
    tokens, text, reason = plain_decoding(client.request, world.target_kv - len(client.request.prompt))
    got = joined(chunks) if chunks else None
    if got and got.finish_reason in ("stop", "length"):
        assert (got.tokens, got.text, got.finish_reason) == (tokens, text, reason), "law 1: another output"
    elif got:
        assert got.tokens == tokens[: len(got.tokens)], "law 1: another output"
        assert (spell(tokens) if got.finish_reason else text).startswith(got.text), "law 1: another output"
    if got and client.request.sampling.logprobs is not None:
        rows = (plain_logits([*client.request.prompt, *tokens[:at]]) for at in range(len(got.tokens)))
        exact = [log_softmax(row)[token] for row, token in zip(rows, got.tokens, strict=True)]
        assert [entry.picked for entry in got.logprobs] == pytest.approx(exact, abs=1e-5), "law 1: other logprobs"
    request, broken = client.request, target_faults["hangs"] or target_faults.total() > 1
    excuses = {
        Ending.CANCELLED: client.leaves is not None,
        Ending.DEADLINE: world.config["request_timeout"] < 1e5,
        Ending.ERROR: broken,  # One fault of the target's fails nobody, and no number of the draft's does.
        Ending.INVALID: len(request.prompt) + (request.max_tokens or request.min_tokens or 1) > world.target_kv,
        Ending.UNAVAILABLE: broken or world.config["max_queue"] < 100,
    }
    assert excuses.get(summary.ending, True), f"law 1: no output, and no excuse: {summary.error}"


def check_ending(client, chunks, error, summaries):
    assert len(summaries) == 1, "law 2: the observer heard of no end, or of several"
    assert not any(chunk.finish_reason for chunk in chunks[:-1]), "law 2: a chunk after the last"
    if not isinstance(error, asyncio.CancelledError):
        kinds = {"invalid": TooLongError, "unavailable": UnavailableError}
        kinds |= {"error": GenerationError, "deadline": GenerationError}
        told = type(error) if error else chunks[-1].finish_reason
        assert told == kinds.get(summaries[0].ending, summaries[0].ending), "law 2: the client heard of another end"
        assert not (error and chunks and chunks[-1].finish_reason), "law 2: an error after the last chunk"


def check_calls(simulation, world):
    """What the engines rely on."""
    assert not simulation.overlaps, "calls: a callee had two at once"
    assert not simulation.overflows, "calls: more than fits"
    for call in simulation.rounds:
        assert len(call.updates) <= world.config["max_sequences"], "calls: too many sequences"


def check_returned(pool):
    assert pool.free == pool.total, "law 3: KV is still in use"
    assert not pool.usage().recent_in_use, "law 3: places are still in use"
    states = [pool.take_state() for _ in range(pool.sizes.states)]
    assert sorted(states) == list(range(pool.sizes.states)), "law 3: a state returned twice"
    slots = pool.take(count := min(pool.total, pool.sizes.recent or pool.total))
    assert len({*slots} & {*range(pool.total)}) == count, "law 3: a slot returned twice"
    assert not pool.sizes.recent or len({*pool.places[slots]}) == count, "law 3: a place returned twice"


def simulate(world):
    """Returns what happened, so that a test can see that enough did."""
    decoders = {"target": decoder_in(world, "target", world.target_kv, max_context=CONTEXT)}
    decoders |= {"draft": decoder_in(world, "draft", **world.draft)} if world.draft else {}
    simulation, struck = Simulation(*decoders.values(), end_tokens=frozenset({END}), **world.config), Counter()
    delays = {role: disturb(simulation, role, decoders[role], world, struck) for role in decoders}
    simulation.seconds = lambda role, call: delays[role]()

    visits = simulation.run(*(visit(simulation, client, str(index)) for index, client in enumerate(world.clients)))
    simulation.run(asyncio.sleep(2000))  # Every hung call returns.

    target_faults = Counter({kind: n for (role, kind), n in struck.items() if role == "target" and kind in FAULTS[1:]})
    for index, (client, (chunks, error)) in enumerate(zip(world.clients, visits, strict=True)):
        summaries = [summary for summary in simulation.observer.summaries if summary.label == str(index)]
        check_ending(client, chunks, error, summaries)
        check_output(world, client, chunks, summaries[0], target_faults)
    check_calls(simulation, world)
    assert not any(decoder.pool.overflows for decoder in decoders.values()), "calls: more than the draft holds"
    status = simulation.scheduler.status()
    assert (status.running, status.waiting, status.expanded) == (0, 0, 0), "law 3: the orchestrator holds something"
    assert not (status.target_down or status.draft_down or asyncio.all_tasks(simulation.loop)), "law 3: not at rest"
    for decoder in decoders.values():
        check_returned(decoder.pool)
    return happenings(simulation, struck, target_faults)


def happenings(simulation, struck, target_faults):
    events, summaries = simulation.observer.events, simulation.observer.summaries
    return Counter(
        [
            *(f"{role} {kind}" for role, kind in +struck if kind),
            *(str(summary.ending) for summary in summaries),
            *("reused a prefix" for summary in summaries if summary.stats.cached_tokens),
            *("preempted" for summary in summaries if summary.stats.preemptions and not target_faults),
            *("hit" if hit else "miss" for (hit,) in events["cache_queried"]),
            *(kind for (kind,) in events["fell_back"]),
        ]
    )


def explore(examples, phases, number=1, worlds=worlds):
    seen = Counter()

    @seed(number)
    @settings(
        max_examples=examples, phases=phases, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(worlds)
    def run(world):
        seen.update(simulate(world))

    run()
    return seen


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "triton_ssd")


def test_the_three_laws_hold(caplog):
    kinds = [f"{role} {kind}" for role in CALL_SECONDS for kind in FAULTS]
    unseen = {*kinds, *Ending, *WAITS, "a fork accepted", "reused a prefix", "preempted", "hit", "miss"}
    for number in range(1, 6):  # One seed may leave out a rare kind.
        if unseen:
            unseen -= explore(EXAMPLES, [Phase.generate, Phase.shrink], number).keys()
    assert not caplog.records  # of an exception that nobody expected
    assert not unseen


def test_the_three_laws_hold_where_layers_forget(caplog):
    unseen = {"a fork accepted", "reused a prefix", "preempted", "hit", "miss"}
    for number in range(1, 6):
        if unseen:
            unseen -= explore(EXAMPLES // 3, [Phase.generate, Phase.shrink], number, forgetful_worlds).keys()
    assert not caplog.records
    assert not unseen


def _ignores_the_page_before(pool, before, tokens):
    page = next((page for (_, held), page in pool._pages.items() if held[:4] == tokens[:4]), None)
    return page and _acquire(pool, *page.key)


def _ends_again(sequence, ending, error):
    sequence.tracker.ended(ending, error)
    _fail(sequence, ending, error)


def _stops_after_the_round(output, outcome):
    stopped = False
    for token in outcome.tokens:
        output._add(token)
        stopped |= output.stopped
    output.stopped = stopped
    output._tokens += outcome.tokens
    output._logprobs += outcome.logprobs
    return len(outcome.tokens)


def _confuses_siblings(context, suffix):
    return _place(context, tuple(token // 2 * 2 for token in suffix))


_place = PagedContext.place
_acquire, _fail = SlotPool.acquire, Sequence.fail
PLANTED = {
    "a page is mistaken for a similar one": (SlotPool, "acquire", _ignores_the_page_before, "law 1"),
    "the youngest is never preempted": (
        Batch,
        "_fitting",
        lambda batch, queue: queue[: batch._max_sequences],
        "law 1|calls",
    ),
    "a failure is reported twice": (Sequence, "fail", _ends_again, "law 2"),
    "branches' KV is never freed": (PagedContext, "prune", lambda context: context._tree.clear(), "law 3"),
    "the draft is never told of an end": (Speculator, "release", lambda speculator: asyncio.sleep(0), "law 3"),
    "trees take KV that requests need": (Batch, "room_for_nodes", lambda batch: 1000, "law 1|calls"),
    "siblings share a slot": (PagedContext, "place", _confuses_siblings, "law 1"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_breaks_a_law(monkeypatch, fault):
    *patch, law = PLANTED[fault]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError, match=law):
        explore(EXAMPLES, [Phase.generate])


def test_a_stop_that_is_noticed_only_after_its_round_breaks_the_first_law(monkeypatch):
    """Random worlds seldom have a stop string in the middle of a round, so this one has a stop at each position."""
    plain = Request(PREFIX[:5], 12, mode=Mode.SD, lookahead=LOOKAHEAD, ignore_eos=True)
    text, *_ = plain_decoding(plain, CONTEXT)
    requests = [replace(plain, stop_words=(spell(text[start : start + 2])[:-2],)) for start in range(10)]
    config = {"max_sequences": 1, "max_queue": 100, "request_timeout": 1e5, **CLASSICAL}
    clients = [Client(0, request, leaves=None, politely=True, pause=0) for request in requests]
    world = World(clients, {"target": {}, "draft": {}}, 200, {"kv_tokens": 400}, config, scrambled=False)
    assert simulate(world)["stop"] == len(requests)
    monkeypatch.setattr(Output, "add", _stops_after_the_round)
    with pytest.raises(AssertionError, match="law 1: another output"):
        simulate(world)

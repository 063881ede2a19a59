"""Two replicas behind the shipped haproxy.cfg, under load, while one of them stops and comes back."""

import itertools
import re
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import openai
import pytest

from tests.support.commands import TIMEOUT, free_ports, wait_until
from tests.support.docker import DOCKER, needs
from tests.support.serving import ENDLESS, LONG_CONTEXT, PROMPT, ROOM, Endpoints, greedy
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.config.settings import Settings
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import ClientError

pytestmark = [
    needs("haproxy"),
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:deprecated"),  # what the `openai` package says of /v1/completions
]

CONFIG = (DOCKER / "haproxy.cfg").read_text()
DELAY = int(re.search(r"--drain-delay (\d+)", CONFIG)[1])
# As a Kubernetes Service does, this chooses a replica once for each connection, and leaves open ones alone.
BY_CONNECTION = re.sub(r" proto h2|option (http-|abortonclose).*|timeout http.*", "", CONFIG).replace(
    "mode http", "mode tcp"
)
PROTOCOLS = ("openai", "http", "grpc")
KINDS = list(itertools.product(PROTOCOLS, (True, False)))  # the protocol, and whether it streams
PROMPTS = [f"{PROMPT} {number}" for number in range(5)]
TOKENS = 24
ONE_LETTER = {"64": 100}  # Every token is "a".


@pytest.fixture(scope="module")
def target(tiny):
    return tiny(**LONG_CONTEXT)


@pytest.fixture(scope="module")
def texts(target):
    decode = Tokenizer(Checkpoint("tiny", target)).decode
    return {prompt: decode(greedy(target, TOKENS, prompt)) for prompt in PROMPTS}


@pytest.fixture
def start(serve, target, sibling):
    settings = {"target": target, "draft": sibling(target), "drain_delay": DELAY, "drain_timeout": TIMEOUT, **ROOM}
    return lambda **changes: serve(**settings | changes)


@contextmanager
def balancer(folder, config, replicas):
    """Only the addresses are changed. Both replicas are ready when this returns."""
    front = Endpoints(free_ports())
    for host, endpoints in enumerate((front, *(each.wait_for("Ready") for each in replicas)), start=1):
        for protocol in PROTOCOLS:
            shipped = f"127.0.0.{host}:{getattr(Settings(), f'{protocol}_port')}"
            config, count = re.subn(rf"{shipped}\b", f"127.0.0.1:{endpoints.ports[protocol]}", config)
            assert count == 1
    (folder / "haproxy.cfg").write_text(config)
    with subprocess.Popen(["haproxy", "-db", "-f", folder / "haproxy.cfg"]) as process:
        try:
            wait_until(front.health)
            yield front
        finally:
            process.kill()


@contextmanager
def asker(front, protocol):
    """Gives a request's pieces of text. It keeps one client, with its connections, and never retries."""

    def over_triton(prompt, stream, **options):
        pieces = client.stream(prompt, **options) if stream else [client.generate(prompt, **options)]
        yield from (piece.text for piece in pieces)

    def over_openai(prompt, stream, **options):
        answer = client.completions.create(model="", prompt=prompt, stream=stream, temperature=0, extra_body=options)
        if not stream:
            yield answer.choices[0].text
            return
        with answer:
            yield from (chunk.choices[0].text for chunk in answer)

    with front.openai(strict=False) if protocol == "openai" else front.client(protocol) as client:
        yield over_openai if protocol == "openai" else over_triton


class Load:
    """One client of each kind, asking again as soon as it has an answer. At `burst`, two more of each ask once."""

    def __init__(self, front, texts):
        self._front, self._texts, self._stopped = front, texts, threading.Event()
        self.right, self.wrong, self.lost = (Counter(dict.fromkeys(KINDS, 0)) for _ in range(3))
        self.errors, self.burst = set(), threading.Event()

    @contextmanager
    def running(self):
        with ThreadPoolExecutor(3 * len(KINDS)) as threads:
            clients = [threads.submit(self._keep_asking, kind) for kind in KINDS]
            clients += [threads.submit(self._ask_in_burst, kind) for kind in 2 * KINDS]
            try:
                yield self
            finally:
                self._stopped.set()
                self.burst.set()
        for client in clients:
            client.result()

    def wait_for_answers(self, count=10):
        """That many more, of every kind."""
        before = self.right.copy()
        wait_until(lambda: all(self.right[kind] >= before[kind] + count for kind in KINDS))

    def _keep_asking(self, kind):
        with asker(self._front, kind[0]) as ask:
            for prompt in itertools.takewhile(lambda _: not self._stopped.is_set(), itertools.cycle(PROMPTS)):
                self._count(ask, kind, prompt)

    def _ask_in_burst(self, kind):
        with asker(self._front, kind[0]) as ask:
            self.burst.wait()
            self._count(ask, kind, PROMPTS[0])

    def _count(self, ask, kind, prompt):
        try:
            text = "".join(ask(prompt, kind[1], max_tokens=TOKENS, ignore_eos=True))
            (self.right if text == self._texts[prompt] else self.wrong)[kind] += 1
        except (ClientError, openai.APIError, httpx.TransportError) as error:
            self.lost[kind] += 1
            self.errors.add(f"{kind[0]}: {error}")


def total(replicas, metric):
    return sum(replica.metric(metric) for replica in replicas)


def answered(replica):
    return replica.metric("ssd_requests_total", finish_reason="length")


def stop_under_load(load, replica):
    load.wait_for_answers()
    wait_until(lambda: answered(replica) > 10)
    replica.process.terminate()
    wait_until(lambda: replica.health()[0] == 503)
    load.burst.set()  # The balancer has yet to notice. On a slow machine, all the others may be busy until it has.
    replica.assert_stopped_cleanly()
    load.wait_for_answers()


def report(load):
    print(f"\nright: {load.right.total()} {dict(load.right)}\nlost: {load.lost.total()} {dict(load.lost)}", load.errors)
    assert load.wrong.total() == 0
    return {protocol for (protocol, _), count in load.lost.items() if count}


def assert_nothing_is_held_back_and_leaving_cancels(front, replicas, protocol):
    """With both targets paused, a buffer on the way would never fill, and so keep the last tokens."""
    before = total(replicas, "ssd_output_tokens_total")
    with asker(front, protocol) as ask, closing(ask(PROMPT, True, logit_bias=ONE_LETTER, **ENDLESS)) as pieces:
        text = next(pieces)
        for _ in range(3):
            with replicas[0].paused("target"), replicas[1].paused("target"):
                time.sleep(1)  # for the metrics to catch up
                while len(text) < total(replicas, "ssd_output_tokens_total") - before:
                    text += next(pieces)
            text += next(pieces)
    assert set(text) == {"a"}
    wait_until(lambda: total(replicas, "ssd_requests_running") == 0, timeout=30)


def test_streams_flow_and_replacing_each_replica_in_turn_loses_no_request(start, texts, tmp_path):
    first, second = replicas = [start(), start()]
    with balancer(tmp_path, CONFIG, replicas) as front:
        for protocol in PROTOCOLS:
            assert_nothing_is_held_back_and_leaving_cancels(front, replicas, protocol)
        with Load(front, texts).running() as load:
            stop_under_load(load, first)
            returned = start(**{f"{name}_port": port for name, port in first.ports.items()}).wait_for("Ready")
            wait_until(lambda: answered(returned) > 10)
            with second.paused("target"):  # This time a request of each protocol outlasts the delay.
                second.wait_for_requests(len(PROTOCOLS))
                second.process.terminate()
                second.wait_for("Waiting up to")
            second.assert_stopped_cleanly()
            load.wait_for_answers()
    assert report(load) == set()


def test_without_the_delay_requests_are_lost(start, texts, tmp_path):
    replicas = [start(drain_delay=0), start(drain_delay=0)]
    with balancer(tmp_path, CONFIG, replicas) as front, Load(front, texts).running() as load:
        stop_under_load(load, replicas[0])
    assert report(load) != set()


def test_behind_a_balancer_of_connections_all_clients_move_in_time(start, texts, tmp_path):
    replicas = [start(), start()]
    with balancer(tmp_path, BY_CONNECTION, replicas) as front, Load(front, texts).running() as load:
        stop_under_load(load, replicas[0])
    assert report(load) == set()

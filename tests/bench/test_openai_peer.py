from contextlib import contextmanager

import pytest

from tests.support.openai_server import answer, openai_server
from triton_ssd.bench.input_files import from_user
from triton_ssd.bench.measure import Job
from triton_ssd.bench.peers.openai import Endpoint, OpenAiContender, share_out
from triton_ssd.checkpoints.hub import find_model
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import ClientError

CHAT = Job(from_user("Hi"), 8, temperature=0.5, seed=3)


@pytest.fixture(scope="module")
def peer(tiny):
    tokenizer = Tokenizer(find_model(str(tiny()), None, with_tokenizer=True))  # a token for each byte

    @contextmanager
    def start(stream, url="", key=None, **behaviour):
        with openai_server(stream, **behaviour) as server, Endpoint.open(f"peer={server.url}{url}", key) as endpoint:
            yield OpenAiContender(endpoint, tokenizer), server.requests

    return start


def test_every_request_is_cold_and_samples_as_the_server_does(peer):
    with peer(answer("a"), "/v1/#b", "secret", models="ab") as (contender, requests):
        contender.run(CHAT)
        contender.run(Job("plain", 8))
    chat, plain = requests
    assert (chat["path"], chat["messages"], chat["model"]) == ("/v1/chat/completions", CHAT.prompt, "b")
    assert (plain["path"], plain["prompt"], plain["key"]) == ("/v1/completions", "plain", "Bearer secret")
    assert [chat[name] for name in ("temperature", "seed", "top_p", "top_k", "min_p")] == [0.5, 3, 1, 0, 0]
    assert chat["cache_prompt"] is False and chat["cache_salt"] != plain["cache_salt"]


def test_a_strict_server_still_gets_the_fields_that_it_knows(peer):
    with peer(answer("a"), refuses=["cache_prompt", "min_p"]) as (contender, requests):
        contender.negotiate(CHAT)
        assert contender.run(CHAT).text == "a"
    assert {"cache_salt", "top_k", "stream_options"} < requests[-1].keys()


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({}, 6), ({"chat": False}, 6), ({"finish": "stop"}, 7), ({"usage": {"completion_tokens": 4}}, 4)],
)
def test_tokens_are_counted_and_not_pieces(peer, options, tokens):
    with peer(answer("a", "b\u2028c", **options)) as (contender, _):
        run = contender.run(CHAT)
    assert (run.text, len(run.arrivals)) == ("ab\u2028c", tokens)
    assert run.started < run.arrivals[0] <= run.arrivals[-1]


def test_a_piece_brings_its_share_of_the_tokens():
    assert share_out(6, [1, 3, 2], [10, 20, 30]) == [10, 20, 20, 20, 30, 30]
    assert share_out(3, [1, 7, 4], [10, 20, 30]) == [10, 20, 30]


@pytest.mark.parametrize(
    ("stream", "behaviour", "message"),
    [
        (answer("a", finish=None), {}, "peer: the answer ended without a finish reason"),
        ('data: {"error": {"message": "full"}}\n\n', {}, "peer: .*full"),
        ("data: [1]\n\n", {}, "peer: no OpenAI stream came"),
        (answer("a"), {"lifetime": 0}, "peer: HTTP 500: 'out of order'"),
        (answer("a"), {"refuses": ["messages"]}, "peer: HTTP 400: 'unknown field messages'"),
    ],
)
def test_a_failure_names_the_peer_and_the_cause(peer, stream, behaviour, message):
    with peer(stream, **behaviour) as (contender, _), pytest.raises(ClientError, match=message):
        contender.negotiate(CHAT)


@pytest.mark.parametrize(("url", "message"), [("/v2", "does not list its models: HTTP 404"), ("", "has 2 models")])
def test_a_wrong_endpoint_is_refused(peer, url, message):
    with pytest.raises(StartupError, match=message), peer("", url, models="ab"):
        pass

"""A model with recurrent layers, as target and as draft: requests go on from saved states, with the same text."""

from contextlib import closing

import pytest

from tests.support.models import TOKENS, needs_transformers_5, oracle_greedy
from tests.support.serving import Serve, wait_until
from triton_ssd_client import Client, Completion

pytestmark = needs_transformers_5

KEYS = "first-key-0123456789", "second-key-0123456789"
SYSTEM, QUESTIONS = TOKENS[:64], (TOKENS[64:74], TOKENS[74:84])
CHUNK, LONG_ANSWER = 16, {"max_tokens": 150, "ignore_eos": True}
MODES = ["ar", "sd", "ssd", "auto"]


@pytest.fixture(scope="module")
def target(tiny):
    return tiny("qwen3.5")


@pytest.fixture(scope="module")
def served(tmp_path_factory, target, sibling):
    """Its KV memory has the states of only one running request, so a more urgent one preempts it."""
    settings = {
        "target": target,
        "draft": sibling(target),
        "kv_memory": "2MB",
        "prefill_chunk": CHUNK,
        "api_key": KEYS[0],
    }
    with closing(Serve(tmp_path_factory.mktemp("resuming"), f"--api-key={KEYS[1]}", **settings)) as started:
        yield started.wait_for("Ready")
    started.assert_stopped_cleanly()


@pytest.fixture
def ask(served, target):
    """How many tokens of the prompt were cached, and the answer, which must be that of Transformers."""

    def answer(prompt, salt, mode="ssd", key=KEYS[0]):
        with Client(served.url("grpc"), timeout=60, api_key=key) as client:
            said = client.generate(prompt, max_tokens=12, ignore_eos=True, mode=mode, cache_salt=salt)
        assert said.token_ids == oracle_greedy(target, prompt, 12)
        return said.stats.cached_tokens, said.token_ids

    return answer


def test_the_start_and_the_metrics_say_how_many_requests_have_a_state(served):
    assert "recurrent states of 1 of the 8 --max-sequences" in served.stderr
    served.generate()
    wait_until(lambda: [served.metric("ssd_kv_sequences", model=model) for model in ("target", "draft")] == [1, 1])
    assert served.metric("ssd_kv_recent_tokens", model="target", state="free") > 0


@pytest.mark.parametrize("mode", MODES)
def test_a_next_turn_and_a_shared_system_prompt_resume(ask, mode):
    cached, answer = ask(first := SYSTEM + QUESTIONS[0], mode, mode)
    assert cached == 0
    assert ask(first + answer + QUESTIONS[1], mode, mode)[0] == 80
    assert ask(SYSTEM + QUESTIONS[1], mode, mode)[0] == len(SYSTEM)


def test_tenants_and_salts_keep_their_saved_states_apart(ask):
    prompt = SYSTEM + QUESTIONS[0]
    askers = [("a", KEYS[0]), ("b", KEYS[0]), ("a", KEYS[1]), ("a", KEYS[1])]
    assert [ask(prompt, salt, key=key)[0] for salt, key in askers] == [0, 0, 0, len(SYSTEM)]


def interrupted(served, mode, attempt):
    """A long answer, during which a more urgent request arrives, unless this process is too slow for that."""
    options = {"mode": mode, "cache_salt": f"{mode} {attempt}", "priority": 2, "return_timeline": True}
    with served.client() as client:
        stream = client.stream(SYSTEM, **LONG_ANSWER, **options)
        first = next(stream)
        client.generate(QUESTIONS[0], max_tokens=1, priority=1)
        return Completion.join([first, *stream])


@pytest.mark.parametrize("mode", MODES)
def test_a_preempted_request_resumes(served, target, mode):
    attempts = (interrupted(served, mode, attempt) for attempt in range(10))
    preempted = next(answer for answer in attempts if answer.stats.preemptions)
    assert preempted.token_ids == oracle_greedy(target, SYSTEM, LONG_ANSWER["max_tokens"])
    chunks = [event for event in preempted.stats.timeline if (event.lane, event.name) == ("target", "prefill")]
    assert len(chunks) == len(SYSTEM) // CHUNK + 1  # After the preemption, it reads at most a page.

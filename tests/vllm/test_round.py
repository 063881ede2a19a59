"""The benchmark of a round, and what the session relies on to need no answer from the child."""

import pytest

from benchmarks.rounds import stamps, vllm_round
from tests.support.pipeline import plan
from tests.support.vllm.engine import on_vllm
from triton_ssd.engines.loading import load_target
from triton_ssd.engines.vllm import session
from triton_ssd.errors import StartupError

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive]


@pytest.mark.parametrize("gpus", [(0,), (0, 1)])
def test_a_step_without_our_sampler_fails_at_once(tiny, monkeypatch, gpus):
    arguments = session.engine_arguments
    monkeypatch.setattr(session, "engine_arguments", lambda plan: arguments(plan) | {"logits_processors": []})
    with pytest.raises(StartupError, match="without calling our sampler"):
        load_target(on_vllm(plan(tiny(head_dim=32)), gpus))


def test_the_benchmark_finds_every_stage_of_a_round(tmp_path, monkeypatch):
    monkeypatch.setenv(stamps.VARIABLE, "")  # so that it is unset afterwards
    (rounds,) = vllm_round.measure(tmp_path, ranks=1, sequences=[2], rounds=2, prompt_tokens=40).values()
    assert len(rounds) == 2 and all(seconds > 0 for stages in rounds for seconds in stages.values())

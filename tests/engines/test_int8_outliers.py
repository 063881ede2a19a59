"""int8 where a few huge activations cancel, as they do after a sequence's first token."""

from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import pytest

from benchmarks.quality import measure_short_prompts
from tests.support.models import edited, oracle_logits, relative_error
from tests.support.pipeline import decoder, plan
from triton_ssd.config.settings import Settings
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Query
from triton_ssd.engines.native.cpu import outliers
from triton_ssd.engines.planning.devices import Cores, Machine, Placement

TOKENS = tuple(np.random.default_rng(0).integers(0, 256, 100).tolist())


def add_loud_neurons(tensors):
    """In each layer, one neuron takes out nearly all that another writes. Their gate shuts for some rows."""
    for layer, (first, second) in enumerate([(7, 290), (150, 3)]):
        mlp = {name.split(".mlp.")[1]: tensor for name, tensor in tensors.items() if f".{layer}.mlp." in name}
        for name in ("gate_proj.weight", "gate_proj.bias", "up_proj.weight", "up_proj.bias"):
            mlp[name][first] = mlp[name][second] = 30 * mlp[name][first]
        mlp["down_proj.weight"][:, second] = -0.99 * mlp["down_proj.weight"][:, first]


@pytest.fixture(scope="module")
def quiet(tiny):
    return tiny("llama-biases", intermediate_size=300)


@pytest.fixture(scope="module")
def loud(quiet, tmp_path_factory):
    return edited(quiet, tmp_path_factory.mktemp("loud"), add_loud_neurons)


def last_logits(model, tokens, count):
    context = model.open(tokens)
    (logits,) = model.logits([Query(context, (), count)])
    context.close()
    return logits


def worst_error(folder):
    """Of any row. It depends on the CPU: an activation has 143 levels on AVX2, and 255 with VNNI."""
    logits = last_logits(load_decoder(plan(folder, dtype="int8")), TOKENS, len(TOKENS))
    return max(map(relative_error, logits, oracle_logits(folder, TOKENS)))


@pytest.mark.usefixtures("on_each_instruction_set")
def test_loud_neurons_that_cancel_spoil_no_row(quiet, loud):
    assert worst_error(loud) < min(0.1, 1.5 * worst_error(quiet))


@pytest.mark.usefixtures("on_each_instruction_set")
def test_in_8_bits_they_would(quiet, loud, monkeypatch):
    """The same model without them shows what this CPU's rounding costs anyway."""
    monkeypatch.setattr(outliers, "_NEURONS", 0)
    assert worst_error(loud) > max(0.3, 5 * worst_error(quiet))


def test_each_branch_finds_its_own_loud_neurons(tiny, tmp_path):
    def make_loud(tensors):
        tensors["model.layers.1.mlp.shared_expert.up_proj.weight"][130] *= 100
        tensors["model.layers.1.mlp.experts.2.up_proj.weight"][7] *= 100

    folder = edited(tiny("qwen3-next", shared_expert_intermediate_size=200), tmp_path, make_loud)
    branches = load_decoder(plan(folder, dtype="int8"))._model._model.layers[1].branches
    assert {(each.outliers.experts[0], each.outliers.neurons[0]) for each in branches} == {(0, 130), (2, 7)}


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_row_is_the_same_bit_for_bit_in_any_pass_and_after_any_start(loud, threads):
    cores = tuple(islice(cycle(Machine.detect().cores), threads))
    model = load_decoder(replace(plan(loud, dtype="int8"), placement=Placement(Cores(cores))))
    one_by_one = [last_logits(model, TOKENS[:length], 1)[0] for length in range(1, len(TOKENS) + 1)]
    assert np.array_equal(one_by_one, last_logits(decoder(loud, dtype="int8"), TOKENS, len(TOKENS)))


@pytest.mark.parametrize(
    ("model", "count", "odds"),
    [
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", 64, 2, marks=pytest.mark.real_models),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", 32, 2, marks=pytest.mark.real_models),
        pytest.param(Settings().target, 300, 2.5, marks=[pytest.mark.default_pair, pytest.mark.timeout(1800)]),
    ],
)
def test_after_one_token_int8_is_as_close_to_float32_as_bfloat16_is(model, count, odds):
    measured = measure_short_prompts(model, count, ["bfloat16"])
    ours, theirs = measured["int8"][0], measured["bfloat16"][0]
    assert ours.mean_kl <= theirs.mean_kl
    assert ours.max_kl <= theirs.max_kl
    assert ours.worst_odds <= odds

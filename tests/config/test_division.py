"""How the memory is divided where layers take it by the sequence: sliding ones, and recurrent ones."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.models import needs_transformers_5
from tests.support.shapes import GEMMA_31B, MISTRAL_7B, QWEN_0_8B, QWEN_27B, write_shape
from triton_ssd.config import memory
from triton_ssd.config.context import choose_context
from triton_ssd.config.memory import check_memory, memory_needed
from triton_ssd.config.plans import plan_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.planning import devices
from triton_ssd.errors import StartupError
from triton_ssd.speculation.messages import sequence_places
from triton_ssd.speculation.paths import MAX_LOOKAHEAD

pytestmark = needs_transformers_5

GB = 10**9
SHAPES = {
    "qwen": QWEN_27B,
    "small qwen": QWEN_0_8B,
    "gemma": GEMMA_31B,
    "small gemma": {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 512},
    "mistral": MISTRAL_7B,
    "full": MISTRAL_7B | {"sliding_window": None},
    "layer embeddings": {"model_type": "gemma4_text"},
    "mxfp4": {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    "small full": MISTRAL_7B | {"sliding_window": None, "num_hidden_layers": 3},
}
targets = st.sampled_from(["qwen", "gemma", "mistral", "full"])
drafts = st.sampled_from(["ngram", "small qwen", "small gemma", "small full"])


@pytest.fixture(scope="module")
def start(tiny, tmp_path_factory):
    """The plans and the line of a start with so many GB free. It raises what `serve` would."""
    models = {name: write_shape(shape, tmp_path_factory.mktemp("shape"), tiny()) for name, shape in SHAPES.items()}

    def run(target, draft="ngram", host=1000, gpu=0, **values):
        values |= {"target": models[target], "draft": models.get(draft, draft)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(memory, "available_memory", lambda: int(host * GB))
            patch.setattr(devices, "_count_gpus", lambda: int(gpu > 0))
            chosen, line = choose_context(Settings.parse(values), lambda asked: [gpu * GB])
            check_memory(chosen, plans := plan_models(chosen, lambda asked: [gpu * GB]))
        return plans, line

    return run


def places(plan):
    return plan.store_sizes.recent - plan.store_sizes.reserve


@pytest.mark.parametrize(
    ("target", "costs"),
    [
        ("qwen", (64 * 1024, 48 * (10240 + 96) * 4, 3, 144 * 2**20)),
        ("gemma", (80 * 1024, 800 * 1024, 1023, 0)),
        ("mistral", (0, 128 * 1024, 4095, 0)),
    ],
)
def test_what_a_token_a_place_and_a_state_cost(start, target, costs):
    assert start(target)[0][0].store_costs[:4] == costs


@pytest.mark.parametrize(
    ("target", "dtype", "size"),
    [
        ("qwen", "int8", 28.2),  # The text's 26.9 billion weights, with embeddings of 16 bits, and no tower.
        ("layer embeddings", "int8", 6.3),
        ("layer embeddings", "int4", 4.9),  # Its 2 billion embeddings for the layers keep 8 bits.
        ("mxfp4", "int8", 117.4),  # Its files have 4 bits for most weights.
    ],
)
def test_what_the_weights_take_once_they_are_loaded(start, target, dtype, size):
    assert start(target, dtype=dtype)[0][0].weight_bytes / GB == pytest.approx(size, abs=0.05)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(targets, drafts, st.integers(3 * GB, 60 * GB), st.sampled_from([8, 1, 64]), st.sampled_from([None, 4096]))
@example(target="gemma", draft="small qwen", size=4_844_384_175, sequences=64, context=4096)
def test_any_division_keeps_to_the_size_and_the_draft_holds_what_the_target_admits(
    start, target, draft, size, sequences, context
):
    try:
        plans, _ = start(target, draft, kv_memory=size, max_sequences=sequences, max_context=context)
    except StartupError as refusal:
        assert int(re.search(r"takes ([\d,]+)", refusal.cause)[1].replace(",", "")) > size
        return
    assert sum(plan.kv_bytes for plan in plans) <= size
    admitted = plans[0].store_sizes.sequences or sequences
    for plan in plans:
        sizes, costs = plan.store_sizes, plan.store_costs
        assert not costs.state or sizes.states > 2 * admitted <= 2 * sizes.sequences
        assert not costs.recent or places(plan) >= min(
            plan.capacity.kv_tokens, sequence_places(costs.lookback, MAX_LOOKAHEAD)
        )
        assert costs.is_by_token or sizes.reserve >= min(plan.capacity.prefill_chunk, plan.capacity.kv_tokens)
    for plan in plans[1:]:
        windows = admitted * sequence_places(plan.store_costs.lookback, plan.capacity.lookahead)
        held = min(windows, places(plans[0]) or windows, plans[0].capacity.kv_tokens)
        assert not plan.store_costs.recent or places(plan) >= held + plan.capacity.branch_tokens


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(10**6, 60 * GB))
def test_with_only_full_attention_all_memory_goes_to_tokens(start, size):
    target, draft = start("full", "small full", kv_memory=size)[0]
    branches = min((64 + 2 * 8) * 18, size // 4 // draft.store_costs.token)
    tokens = (size - branches * draft.store_costs.token) // (target.store_costs.token + draft.store_costs.token)
    assert [plan.store_sizes for plan in (target, draft)] == [
        (each, 0, 0, 0, 0) for each in (tokens, tokens + branches)
    ]


@pytest.mark.parametrize(("target", "longer"), [("gemma", 3), ("mistral", 4)])
@pytest.mark.parametrize("size", [2 * GB, 8 * GB])
def test_short_sequences_keep_most_of_their_room_and_long_ones_get_far_more(start, target, longer, size):
    (plan,), _ = start(target, kv_memory=size)
    if_all_were_kept = size // (plan.store_costs.token + plan.store_costs.recent)
    assert places(plan) > 0.7 * if_all_were_kept
    assert plan.capacity.kv_tokens > longer * if_all_were_kept


@pytest.mark.parametrize(
    ("target", "values", "context", "says"),
    [
        ("qwen", {"host": 128}, 262144, "the model's own.$"),
        ("qwen", {"host": 38}, 16384, "38.0 GB .* recurrent states of 5 of the 8 --max-sequences"),
        ("qwen", {"host": 34, "max_context": 20000}, 20000, "--max-context. .* recurrent states of 3 of the 8"),
        ("qwen", {"kv_memory": "2GB"}, 9579, "--kv-memory. .* recurrent states of 1 of the 8"),
        ("gemma", {"host": 48}, 24576, "48.0 GB .* full sliding windows of 4 of the 8"),
        ("gemma", {"host": 36.5}, 2048, "36.5 GB .* full sliding windows of 1 of the 8"),
        ("mistral", {"host": 11}, 32768, "the model's own. .* full sliding windows of 1 of the 8"),
        ("mistral", {"gpu": 80}, 32768, "the model's own.$"),
    ],
)
def test_the_start_says_how_many_sequences_fit(start, target, values, context, says):
    (plan,), line = start(target, **values)
    assert (plan.max_context, bool(re.search(says, line))) == (context, True), line


@pytest.mark.parametrize("values", [{}, {"gpu": 80}], ids=["cpu", "gpu"])
def test_memory_beyond_one_context_keeps_the_windows_of_many_conversations(start, values):
    (plan,), _ = start("small gemma", **values)
    assert places(plan) > (plan.capacity.kv_tokens - plan.max_context) / 2 > 30 * 1024


def test_a_gpu_is_mostly_filled(start):
    plans, _ = start("qwen", "small qwen", gpu=80, max_context=8192)
    assert 64 * GB < sum(plan.weight_bytes + plan.kv_bytes for plan in plans) < 68 * GB
    assert plans[0].store_sizes.sequences == 8


@pytest.mark.parametrize(("target", "draft"), [("qwen", "small qwen"), ("qwen", "ngram"), ("gemma", "ngram")])
def test_too_little_memory_names_the_size_that_is_enough(start, target, draft):
    with pytest.raises(StartupError, match="--kv-memory of 4 bytes is too little") as refusal:
        start(target, draft, kv_memory=4)
    needed = int(re.search(r"2,048 tokens takes ([\d,]+)", refusal.value.cause)[1].replace(",", ""))
    contexts = [start(target, draft, kv_memory=size)[0][0].max_context for size in (needed - 1, needed)]
    assert contexts[0] < 2048 <= contexts[1]


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sampled_from(["qwen", "gemma", "mistral"]), st.floats(1, 20), st.floats(0, 10))
def test_a_chosen_context_fits_and_never_shrinks_with_more_memory(start, target, spare, more):
    host = {"qwen": 31, "gemma": 37, "mistral": 9}[target] + spare
    plans, larger = (start(target, host=free)[0] for free in (host, host + more))
    assert memory_needed(plans) < host * GB
    assert plans[0].max_context <= min(plans[0].capacity.kv_tokens, larger[0].max_context)

"""The context where the user names none, and the remedies where the memory is too small for any."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.shapes import write_shape
from triton_ssd.config import memory
from triton_ssd.config.context import choose_context
from triton_ssd.config.memory import check_memory, memory_needed
from triton_ssd.config.plans import plan_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.planning import devices
from triton_ssd.errors import StartupError

GB = 10**9
LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [4.0] * 64}
CHANGES = {
    "llama": {},
    "float32": {"dtype": "float32"},
    "short": {"max_position_embeddings": 2048},
    "draft": {"num_hidden_layers": 4, "max_position_embeddings": 32768},
    "longrope": {"model_type": "phi3", "original_max_position_embeddings": 4096, "rope_scaling": LONG_ROPE},
    "endless": {"model_type": "bloom", "max_position_embeddings": None},
}


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """Large models as far as their configs tell."""
    return {name: write_shape(LLAMA_8B | CHANGES[name], tmp_path_factory.mktemp(name), tiny()) for name in CHANGES}


@pytest.fixture(scope="module")
def start(models):
    """The plans and the line of a start with so many GB free. It raises what `serve` would."""

    def run(host, gpus=(), target="llama", draft="ngram", **values):
        values |= {"target": models[target], "draft": models.get(draft, draft)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(memory, "available_memory", lambda: int(host * GB))
            patch.setattr(devices, "_count_gpus", lambda: len(gpus))
            chosen, line = choose_context(Settings.parse(values), lambda asked: [gpus[each] * GB for each in asked])
            check_memory(chosen, plans := plan_models(chosen))
        return plans, line

    return run


@pytest.mark.parametrize(
    ("host", "values", "context", "says"),
    [
        (64, {}, 131072, "131,072 tokens, the model's own."),
        (20, {}, 37888, "37,888 of the model's 131,072 tokens, limited by the 20.0 GB of memory that are available"),
        (11.5, {}, 8192, "limited by the 11.5 GB"),
        (10.7, {}, 4096, "limited by the 10.7 GB"),
        (64, {"max_context": 5000}, 5000, "limited by --max-context."),
        (64, {"max_context": 200000}, 131072, "the model's own."),
        (64, {"kv_memory": "1GiB"}, 8192, "limited by --kv-memory."),
        (64, {"kv_memory": "1GiB", "max_context": 9000}, 9000, "But --kv-memory holds only 8,192."),
        (64, {"kv_memory": "30GB"}, 131072, "the model's own."),
        (64, {"draft": "draft"}, 131072, "The draft's own is 32,768"),
        (64, {"target": "endless"}, 8192, "config names none"),
        (20, {"target": "longrope"}, 18432, "limited by the 20.0 GB"),
        (64, {"target": "longrope", "kv_memory": "768MiB"}, 4096, "limited by --kv-memory."),
        (8, {"gpus": [80]}, 131072, "the model's own."),
        (8, {"gpus": [24]}, 25600, "limited by the 24.0 GB that are free on cuda:0"),
        (8, {"gpus": [19]}, 8192, "cuda:0"),
        (8, {"gpus": [80, 8], "draft": "draft"}, 71680, "cuda:1"),
        (8, {"gpus": [80], "target": "longrope", "target_engine": "native"}, 4096, "--target-engine native"),
    ],
)
def test_the_context_is_the_models_own_as_far_as_the_memory_allows(start, host, values, context, says):
    plans, line = start(host, **values)
    assert (plans[0].max_context, says in line) == (context, True), line


def test_a_short_context_leaves_a_cpu_room_for_several_requests(start):
    (plan,), line = start(64, target="short")
    assert (plan.max_context, plan.capacity.kv_tokens, line) == (2048, 8192, "Context: 2,048 tokens, the model's own.")


@pytest.mark.parametrize(("host", "stored"), [(128, 2 * 131072), (50, 151552)])
def test_a_cpu_with_memory_to_spare_has_room_beside_the_longest_request(start, host, stored):
    (plan,), line = start(host)
    assert (plan.max_context, plan.capacity.kv_tokens) == (131072, stored)
    assert line == "Context: 131,072 tokens, the model's own."


def test_longrope_on_a_gpu_takes_the_engine_that_has_its_whole_context(start):
    (plan,), _ = start(8, gpus=[80], target="longrope")
    assert (plan.engine, plan.max_context) == ("transformers", 131072)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(13, 80), st.floats(0, 20), st.sampled_from(["llama", "longrope"]), st.sampled_from(["ngram", "draft"]))
def test_a_chosen_context_fits_and_never_shrinks_with_more_memory(start, host, more, target, draft):
    host += 2 * (draft != "ngram")
    plans, larger = (start(free, target=target, draft=draft)[0] for free in (host, host + more))
    assert memory_needed(plans) < host * GB
    assert plans[0].max_context <= plans[0].capacity.kv_tokens
    assert plans[0].max_context <= larger[0].max_context


def remedy(start, host, **values):
    with pytest.raises(StartupError, match="GB of memory") as refusal:
        start(host, **values)
    return refusal.value.remedy


def test_a_model_too_large_in_float32_names_bfloat16(start):
    assert remedy(start, 20, target="float32", dtype="float32").startswith("Use --dtype bfloat16, or use --dtype int8")


def test_where_nothing_is_enough_the_remedy_says_so(start):
    said = remedy(start, 4, dtype="float32")
    assert said.startswith("With --dtype int4, it needs 7.0 GB. That is still too much")


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.floats(5, 40),
    st.fixed_dictionaries(
        {"target": st.sampled_from(["llama", "float32", "longrope"]), "draft": st.sampled_from(["ngram", "draft"])},
        optional={
            "dtype": st.sampled_from(["float32", "bfloat16", "int4"]),
            "kv_memory": st.sampled_from(["2GB", "20GB"]),
            "max_context": st.sampled_from([4096, 100000]),
        },
    ),
)
def test_following_a_remedy_leads_to_a_start(start, host, values):
    try:
        start(host, **values)
    except StartupError as refusal:
        for changes in remedies(refusal.remedy):
            start(host, **values | changes)


def remedies(text):
    """The settings that each of its choices asks for."""
    lowered = {"kv-memory": "250MB", "max-context": 2048}
    for choice in [] if "still too much" in text else text.split(", or ")[:-1]:
        changes = dict(re.findall(r"--(dtype|draft|max-context) (\w+)", choice))
        changes |= {name: lowered[name] for name in re.findall(r"[Ll]ower --([\w-]+)", choice)}
        changes |= {"kv-memory": None, "max-context": 2048} if "no --kv-memory" in choice else {}
        yield {name.replace("-", "_"): value for name, value in changes.items()}

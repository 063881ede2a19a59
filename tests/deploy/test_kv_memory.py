import pytest

from triton_ssd.deploy.plans import plan_draft, plan_target
from triton_ssd.deploy.settings import Settings
from triton_ssd.engines.loading import load_decoder
from triton_ssd.errors import StartupError


def plans(tiny, **values):
    settings = Settings.parse({"target": str(tiny("qwen3")), "draft": str(tiny()), "dtype": "float32"} | values)
    return plan_target(settings), plan_draft(settings)


def store_bytes(plan):
    model = load_decoder(plan)._model
    return (model._heads.kv if plan.dtype == "int8" else model._kv).nbytes


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize(("size", "size_bytes"), [("100kB", 10**5), ("3 MiB", 3 * 2**20)])
def test_both_stores_together_take_the_size_that_was_given(tiny, dtype, size, size_bytes):
    target, draft = plans(tiny, kv_memory=size, dtype=dtype)
    assert size_bytes - 2 * target.token_bytes < store_bytes(target) + store_bytes(draft) <= size_bytes
    assert draft.capacity.kv_tokens > target.capacity.kv_tokens


def test_without_a_size_one_request_can_fill_its_context(tiny):
    assert plans(tiny, max_context=300)[0].capacity.kv_tokens == 300


def test_a_family_with_other_names_for_its_sizes(tiny):
    assert plans(tiny, target=str(tiny("gpt2")))[0].token_bytes == 2 * 2 * 48 * 4


@pytest.mark.parametrize("size", ["4", "-1GB", "lots", "1e30", True])
def test_a_size_that_cannot_work_is_refused_by_name(tiny, size):
    with pytest.raises(StartupError, match="--kv-memory"):
        plans(tiny, kv_memory=size)

import os
import tempfile

import psutil
import pytest
import torch

from tests.support.gpu import HAS_GPU, on_gpu
from tests.support.models import needs_transformers_5
from triton_ssd.backend import private_folder
from triton_ssd.backend.private_folder import PrivateFolder
from triton_ssd.config.memory import free_gpu_memory
from triton_ssd.config.plans import plan_draft, plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.native.loading import load_native
from triton_ssd.engines.planning import devices
from triton_ssd.engines.planning.capacity import StoreCosts
from triton_ssd.engines.planning.devices import Machine
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import StartupError


def plans(tiny, **values):
    settings = Settings.parse({"target": str(tiny("qwen3")), "draft": str(tiny()), "dtype": "float32"} | values)
    return plan_target(settings), plan_draft(settings)


def store_bytes(plan):
    caches = load_decoder(plan)._model._model.caches
    stores = (store for kv, delta in caches for store in (kv.keys, kv.values, delta.inputs, delta.states))
    return sum({id(store): store.nbytes for store in stores}.values())  # Layers may share their KV.


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize(("size", "size_bytes"), [("100kB", 10**5), ("3 MiB", 3 * 2**20)])
def test_both_stores_together_take_the_size_that_was_given(tiny, dtype, size, size_bytes):
    target, draft = plans(tiny, kv_memory=size, dtype=dtype)
    assert size_bytes - 2 * target.store_costs.token < store_bytes(target) + store_bytes(draft) <= size_bytes
    assert draft.capacity.kv_tokens > target.capacity.kv_tokens


@needs_transformers_5
@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-e", "mistral"])
def test_places_and_states_count_with_the_bytes_that_they_take(tiny, family, dtype):
    target, draft = plans(tiny, target=str(tiny(family)), draft=str(tiny("qwen3.5")), kv_memory="4MB", dtype=dtype)
    assert [store_bytes(target), store_bytes(draft)] == [target.kv_bytes, draft.kv_bytes]
    assert target.kv_bytes + draft.kv_bytes <= 4 * 10**6


@needs_transformers_5
@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
def test_so_they_do_on_a_gpu(tiny, monkeypatch, family):
    """Two sizes differ only in their stores, and not in the workspaces of a pass."""
    from triton_ssd.engines.native.cuda import mixer

    def allocated(plan):
        stores, store = [], mixer.Resources.store
        with monkeypatch.context() as patch:
            patch.setattr(mixer.Resources, "store", lambda *a, **k: stores.append(store(*a, **k)) or stores[-1])
            load_native(plan)
        return sum(each.nbytes for each in stores)

    small, large = (
        on_gpu(plans(tiny, target=str(tiny(family)), dtype="float16", max_sequences=count, max_context=100 * count)[0])
        for count in (1, 2)
    )
    assert allocated(large) - allocated(small) == large.kv_bytes - small.kv_bytes > 0


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"dtype": "float32"}, "int8"),
        ({"dtype": "int4"}, "int8"),
        ({"draft_dtype": "int4"}, "int4"),
        ({"dtype": "float32", "target_device": "cuda"}, "bfloat16"),
        ({"dtype": "float16", "target_device": "cuda"}, "float16"),
    ],
)
def test_the_draft_takes_the_fastest_dtype_whatever_the_targets(tiny, monkeypatch, values, expected):
    monkeypatch.setattr(Machine, "detect", lambda: Machine((0,), gpus=int("target_device" in values)))
    assert plans(tiny, **values)[1].dtype == expected


def test_without_a_size_one_request_can_fill_its_context(tiny):
    assert plans(tiny, max_context=300)[0].capacity.kv_tokens == 300


GB = 10**9


@pytest.fixture
def on_gpus(tiny, monkeypatch):
    """The plans of a server whose two GPUs have that much memory free."""
    monkeypatch.setattr(devices, "_count_gpus", lambda: 2)

    def plan(free, **values):
        settings = Settings.parse({"target": str(tiny("qwen3")), "draft": str(tiny())} | values)
        return [each(settings, lambda gpus: [free[gpu] for gpu in gpus]) for each in (plan_target, plan_draft)]

    monkeypatch.setattr(EnginePlan, "store_costs", StoreCosts(2**17))
    monkeypatch.setattr(EnginePlan, "weight_bytes", 8 * GB)
    return plan


@pytest.mark.parametrize("draft_device", ["cuda:0", "cuda:1"])
def test_without_a_size_the_fullest_gpu_is_mostly_filled(on_gpus, draft_device):
    target, draft = on_gpus([80 * GB, 90 * GB], target_device="cuda:0", draft_device=draft_device)
    taken = sum(plan.weight_bytes + plan.kv_bytes for plan in (target, draft) if plan.placement.gpu == 0)
    assert 66 * GB < taken < 70 * GB
    assert draft.capacity.kv_tokens > target.capacity.kv_tokens


@pytest.mark.parametrize(
    ("free", "values", "filled"),
    [
        (80, {"draft_device": "cpu"}, [True, False]),
        (80, {"target_device": "cpu", "draft_device": "cuda:0"}, [False, False]),
        (80, {"kv_memory": "2GB"}, [False, False]),
        (9, {}, [False, False]),
    ],
)
def test_a_cpu_a_given_size_and_a_full_gpu_are_not_filled(on_gpus, free, values, filled):
    sizes = [plan.capacity.kv_tokens for plan in on_gpus([free * GB] * 2, **values)]
    assert [size > 2 * 8192 for size in sizes] == filled
    assert min(sizes) >= (1 if "kv_memory" in values else 8192)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_gpu_that_cannot_be_asked_names_the_way_out():
    with pytest.raises(StartupError, match=r"Cannot tell how much GPU memory is free: .+\nGive --kv-memory"):
        free_gpu_memory([0])


@pytest.mark.gpu
def test_a_gpu_tells_its_free_memory():
    (free,) = free_gpu_memory([0])
    assert 0 < free < torch.cuda.get_device_properties(0).total_memory


def test_the_models_of_one_server_go_by_the_first_measurement(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert [PrivateFolder().agree("free", lambda free=free: [free]) for free in (80, 20)] == [[80], [80]]


def test_a_server_with_the_pid_of_a_killed_one_measures_anew(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    ticks = private_folder._start_ticks(os.getppid())
    assert ticks / os.sysconf("SC_CLK_TCK") == pytest.approx(
        psutil.Process(os.getppid()).create_time() - psutil.boot_time(), abs=2
    )
    PrivateFolder().agree("free", lambda: [80])
    monkeypatch.setattr(private_folder, "_start_ticks", lambda pid: ticks + 1)
    assert PrivateFolder().agree("free", lambda: [20]) == [20]


def test_a_family_with_other_names_for_its_sizes(tiny):
    assert plans(tiny, target=str(tiny("gpt2")))[0].store_costs.token == 2 * 2 * 48 * 4


@pytest.mark.parametrize("size", ["4", "-1GB", "lots", "1e30", True])
def test_a_size_that_cannot_work_is_refused_by_name(tiny, size):
    with pytest.raises(StartupError, match="--kv-memory"):
        plans(tiny, kv_memory=size)

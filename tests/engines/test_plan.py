"""Choosing the engine, the dtype and the devices."""

import json
import logging
from dataclasses import replace

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import SWITCH, TOKENS, all_logits, needs_transformers_5, oracle_logits, relative_error
from tests.support.pipeline import CAPACITY, plan
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.loading import DECODERS, LOADERS, load_decoder
from triton_ssd.engines.native.cpu import features
from triton_ssd.engines.planning import plan as plan_module
from triton_ssd.engines.planning.devices import Cores, Device, Machine, Placement
from triton_ssd.errors import StartupError


def with_config(source, folder, changes):
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    return folder


def test_a_llama_on_a_cpu_runs_native_in_int8(tiny):
    chosen = plan(tiny(), "auto", "auto")
    assert (chosen.engine, chosen.dtype, chosen.obstacle) == ("native", "int8", "")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type = 'dynamic'"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"is_causal": False}, "is_causal = False"),
        ({"model_type": "olmo"}, "model_type = 'olmo'"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [1]}, "mlp_only_layers"),
        ({"model_type": "gemma3_text", "rope_parameters": None, "final_logit_softcapping": 9.0}, "softcapping = 9.0"),
    ],
)
def test_nothing_that_the_models_class_reads_is_ignored(tiny, tmp_path, changes, named):
    folder = with_config(tiny(), tmp_path, changes)
    chosen = plan(folder, "auto", "auto")
    assert (chosen.engine, chosen.dtype) == ("transformers", "float32")
    assert named in chosen.obstacle
    for engine, dtype in (("native", "auto"), ("auto", "int8"), ("auto", "int4")):
        with pytest.raises(StartupError, match=named):
            plan(folder, engine, dtype)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_key_that_the_models_class_does_not_read_changes_nothing(tiny, tmp_path, family):
    keys = {"output_hidden_states": True, "my_run_id": 7, "id2label": {"0": "a"}, "task_specific_params": {"a": 1}}
    keys |= {"residual_multiplier": 0.1, "num_local_experts": 8, "query_pre_attn_scalar": 3}  # of other families
    folder = with_config(
        tiny(family), tmp_path, keys | {"llama": {"sliding_window": 8}}.get(family, {"mlp_bias": True})
    )
    assert plan(folder, "auto", "auto").engine == "native"
    assert relative_error(all_logits(load_decoder(plan(folder))), oracle_logits(folder, TOKENS)) < 1e-5


@pytest.mark.parametrize(
    ("family", "context", "obstacle"),
    [
        ("mixtral", 256, "a mixture of experts on a GPU"),
        ("phi3", SWITCH + 1, "longrope"),
        ("phi3", SWITCH, ""),
        ("gemma3", 256, ""),
    ],
)
def test_what_a_gpu_has_no_kernels_for_takes_the_next_engine(tiny, family, context, obstacle):
    gpu, capacity = Placement(Cores((0,)), gpu=0), replace(CAPACITY, context=context)
    chosen = plan_module.plan_engine(Checkpoint("m", tiny(family)), EngineName.AUTO, Dtype.AUTO, gpu, capacity)
    assert chosen.engine == ("transformers" if obstacle else "native")
    assert obstacle in chosen.obstacle


def test_every_engine_that_can_be_named_loads_in_one_way():
    assert sorted([EngineName.AUTO, *DECODERS, *LOADERS]) == sorted(EngineName)


def test_the_obstacle_is_logged(tiny, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        load_decoder(plan(with_config(tiny(), tmp_path, {"hidden_act": "gelu"}), "auto", "auto"))
    assert (
        "using the transformers engine in float32, because the native engine does not support hidden_act" in caplog.text
    )


def test_a_cpu_without_avx2_takes_the_transformers_engine(tiny, monkeypatch):
    monkeypatch.setattr(features.binding, "get_host_cpu_features", lambda: {"avx": True, "avx2": False, "f16c": True})
    chosen = plan(tiny(), "auto", "auto")
    assert (chosen.engine, chosen.dtype) == ("transformers", "float32")
    assert "AVX2" in chosen.obstacle
    with pytest.raises(StartupError, match="AVX2"):
        plan(tiny(), "auto", "int8")


def test_a_gpu_runs_bfloat16(tiny):
    gpu = Placement(Cores((0,)), gpu=0)
    assert (
        plan_module.plan_engine(Checkpoint("m", tiny()), EngineName.AUTO, Dtype.AUTO, gpu, CAPACITY).dtype == "bfloat16"
    )


def test_a_model_that_cannot_roll_back_is_refused(tmp_path):
    config = AutoConfig.for_model("rwkv", vocab_size=32, hidden_size=16, num_hidden_layers=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="no KV cache that can roll back"):
        load_decoder(plan(tmp_path, "auto"))


@needs_transformers_5
def test_a_model_that_attends_to_later_tokens_is_refused(tiny, tmp_path):
    with pytest.raises(StartupError, match="attend to later ones"):
        load_decoder(plan(with_config(tiny(), tmp_path, {"is_causal": False}), "auto"))


@pytest.mark.parametrize(
    ("text", "device"),
    [("cpu", Device("cpu")), ("CPU:0-2, 5", Device("cpu", (0, 1, 2, 5))), ("cuda:1,0", Device("cuda", (0, 1)))],
)
def test_devices_as_people_write_them(text, device):
    assert Device.parse(text) == device


@pytest.mark.parametrize("text", ["gpu", "cpu:", "cpu:3-1", "cpu:a", "cuda:-1", "cpu:0-99999999"])
def test_other_devices_are_refused(text):
    with pytest.raises(ValueError, match="such as cpu"):
        Device.parse(text)


def place(machine, target=None, draft=None, has_draft=True):
    return machine.place(target and Device.parse(target), draft and Device.parse(draft), has_draft)


@pytest.mark.parametrize(
    ("machine", "devices", "target", "draft"),
    [
        (Machine((0, 1)), (), Cores((0,), (1,)), Cores((1,), (0,))),
        (Machine((2, 3, 4, 5)), (), Cores((2, 3, 4), (5,)), Cores((5,), (2, 3, 4))),
        (Machine((3,)), (), Cores((3,)), Cores((3,))),
        (Machine((0, 1, 2), core_quota=2), (), Cores((0,), (1,), (0, 1, 2)), Cores((1,), (0,), (0, 1, 2))),
        (Machine((0, 1, 2)), ("cpu:0", "cpu:2"), Cores((0,)), Cores((2,))),
        (Machine((0, 1, 2)), ("cpu:1",), Cores((1,)), Cores((0, 2))),
        (Machine((0, 1, 2)), (None, "cpu:1"), Cores((0, 2)), Cores((1,))),
        (Machine((0, 1)), ("cpu:0-1",), Cores((0, 1)), Cores((0, 1))),
    ],
)
def test_named_cores_are_kept_to_and_chosen_ones_are_lent(machine, devices, target, draft):
    assert place(machine, *devices) == (Placement(target), Placement(draft))


def test_without_a_draft_model_the_target_has_every_core():
    assert place(Machine((0, 1)), has_draft=False)[0].cores == Cores((0, 1))


@pytest.mark.parametrize(
    ("gpus", "devices", "chosen"),
    [(1, (), (0, 0)), (4, (), (0, 1)), (2, (None, "cuda:0"), (1, 0)), (2, ("cuda:1", "cpu"), (1, None))],
)
def test_gpus_are_used_when_there_are_some(gpus, devices, chosen):
    assert tuple(placement.gpu for placement in place(Machine((0, 1), gpus), *devices)) == chosen


@pytest.mark.parametrize(
    ("gpus", "device", "message"),
    [
        (0, "cpu:7", "cpu:7 is not available"),
        (0, "cuda", "no GPU"),
        (2, "cuda:2", "cuda:0,1"),
    ],
)
def test_a_device_that_cannot_be_had_is_refused(gpus, device, message):
    with pytest.raises(StartupError, match=message):
        place(Machine((0, 1), gpus), device)

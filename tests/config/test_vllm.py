"""When `auto` takes vLLM, and what vLLM is then told. None of this starts it."""

import json
import logging
from itertools import count
from pathlib import Path

import pytest
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc.model_config_pb2 import ModelConfig
from typer.testing import CliRunner

from tests.support.installations import ARGUMENTS, make_environment
from tests.support.shapes import QWEN_27B, write_shape
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.cli.main import app
from triton_ssd.config.context import choose_context
from triton_ssd.config.engine import with_engine, with_engine_elsewhere
from triton_ssd.config.plans import plan_models, plan_target
from triton_ssd.config.preparation import prepare_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.planning import devices
from triton_ssd.engines.vllm.arguments import engine_arguments, staged
from triton_ssd.engines.vllm.installation import PYTHON_VARIABLE
from triton_ssd.errors import StartupError

GB = 10**9
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "max_position_embeddings": 32768,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2
FP8 = {"quantization_config": {"quant_method": "fp8"}}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [4.0] * 64}
PHI = {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "original_max_position_embeddings": 4096}
MODELS = {
    "llama": {},
    "draft": {"num_hidden_layers": 4},
    "fp8": FP8,
    "experts": {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]},
    "new": {"model_type": "brand_new", "architectures": ["NewForCausalLM"]},
    "unlisted": {"model_type": "bloom", "architectures": ["BloomForCausalLM"]},
    "bnb": {"quantization_config": {"quant_method": "bitsandbytes"}},
    "longrope": PHI | {"rope_scaling": LONG_ROPE},
    "adapter": FP8,
    "half": {"dtype": "float16"},
    "gemma": FP8 | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "dtype": "float16"},
    "latent": {"model_type": "brand_new", "kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "two heads": {"num_key_value_heads": 2},
    "odd heads": {"num_attention_heads": 12, "num_key_value_heads": 6, "hidden_size": 1536},
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return make_environment(tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module", autouse=True)
def machine(python):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_count_gpus", lambda: 4)
        patch.setenv(PYTHON_VARIABLE, str(python))
        yield


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    configs = {name: LLAMA | changes for name, changes in MODELS.items()} | {"hybrid": QWEN_27B}
    folders = {name: write_shape(config, tmp_path_factory.mktemp("model"), tiny()) for name, config in configs.items()}
    adapter = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    Path(folders["adapter"], "adapter_config.json").write_text(json.dumps(adapter))
    Path(folders["adapter"], "adapter_model.safetensors").symlink_to(tiny() / "model.safetensors")
    return folders


@pytest.fixture(scope="module")
def of(models):
    def parse(target="llama", draft="ngram", options=None, **values):
        values |= {"target": models[target], "draft": models.get(draft, draft), "target_engine_options": options}
        return Settings.parse(values)

    return parse


def chosen(named):
    lines = []
    return with_engine(named, lambda text, level: lines.append((text, level))), lines


@pytest.mark.parametrize(
    ("values", "engine", "says"),
    [
        ({}, "native", None),
        ({"target": "fp8", "target_device": "cpu"}, "native", None),
        ({"target": "fp8", "target_engine": "native"}, "native", None),
        ({"target": "fp8"}, "vllm", "because it is quantized"),
        ({"target": "experts"}, "vllm", "because the native engine does not support"),
        ({"target": "new"}, "vllm", "because Transformers does not know"),
        ({"target_device": "cuda:1-2"}, "vllm", "because it is given 2 GPUs"),
        ({"target_tensor_parallel": 4, "target": "unlisted"}, "vllm", "because it is given 4 GPUs"),
        ({"target": "experts", "acceptance": "rejection"}, "transformers", "lacks the rejection rule"),
        ({"target": "experts", "dtype": "float32"}, "transformers", "lacks float32"),
        ({"target": "adapter"}, "native", "LoRA adapter"),
        ({"target": "unlisted"}, "transformers", "lacks the architecture ['BloomForCausalLM']"),
        ({"target": "bnb"}, "transformers", "lacks the quantization 'bitsandbytes'"),
        ({"target": "longrope"}, "transformers", "lacks longrope"),
        ({"target": "gemma", "dtype": "float16"}, "native", "lacks float16"),
    ],
)
def test_auto_chooses_the_engine_and_says_why(of, values, engine, says):
    settled, lines = chosen(of(**values))
    assert plan_target(settled.model_copy(update={"max_context": 8192})).engine == engine
    assert [says in text for text, _ in lines] == ([True] if says else [])
    assert (settled.max_lookahead == 7) == (engine == "vllm")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    target=st.sampled_from(sorted(MODELS)),
    target_device=st.sampled_from([None, "cpu", "cuda:2", "cuda:0-1"]),
    dtype=st.sampled_from(["auto", "auto", "int8", "float16", "float32"]),
    acceptance=st.sampled_from(["shared-noise", "shared-noise", "rejection"]),
)
def test_settings_that_could_be_planned_without_vllm_still_can(of, **values):
    try:
        plan_models(before := of(**values))
    except StartupError:
        return
    plan_models(settled := chosen(before)[0])
    assert chosen(settled)[0] == settled


@pytest.mark.parametrize("release", [None, "0.35.0"])
def test_without_the_release_auto_does_as_before_and_names_the_remedy(of, tmp_path, monkeypatch, release):
    monkeypatch.setenv(PYTHON_VARIABLE, str(make_environment(tmp_path, release) if release else tmp_path / "none"))
    assert chosen(of()) == (of(), [])
    settled, [(line, level)] = chosen(of("fp8"))
    assert (settled, level) == (of("fp8"), logging.WARNING) and "scripts/setup vllm" in line
    for refused in (of(target_device="cuda:0-1"), of("new"), of("fp8", vllm_python=str(tmp_path))):
        with pytest.raises(StartupError, match="scripts/setup vllm"):
            plan_models(chosen(refused)[0])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"draft": "draft", "draft_engine": "vllm"}, "runs only a target"),
        ({"target_device": "cuda:0-1", "acceptance": "rejection"}, "vllm engine lacks the rule"),
        ({"target_device": "cuda:0-1", "dtype": "int8"}, "in int8"),
        ({"target_device": "cuda:0-3", "target": "odd heads"}, "6 KV heads"),
        ({"target_tensor_parallel": 8}, "is 8, but the target is on cuda:0"),
        ({"target_engine": "vllm", "target_device": "cpu"}, "needs a GPU"),
    ],
)
def test_what_cannot_run_is_refused(of, values, message):
    with pytest.raises(StartupError, match=message):
        plan_models(chosen(of(**values))[0])


@pytest.mark.parametrize(
    ("values", "gpus"),
    [
        ({"target_device": "cuda:0,2"}, [(0, 2), (1,)]),
        ({"target_tensor_parallel": 2}, [(0, 1), (2,)]),
        ({"target_tensor_parallel": 2, "draft_device": "cuda:0"}, [(1, 2), (0,)]),
        ({"target_tensor_parallel": 4}, [(0, 1, 2, 3), (0,)]),
    ],
)
def test_the_draft_stays_on_native_and_gets_a_gpu_that_is_left(of, values, gpus):
    plans = plan_models(chosen(of(draft="draft", **values))[0])
    assert [(plan.engine, plan.placement.gpus) for plan in plans] == [("vllm", gpus[0]), ("native", gpus[1])]


def test_a_start_settles_the_engine_and_an_interpreter_that_any_process_finds(of, python, monkeypatch):
    monkeypatch.chdir(python.parents[2])
    monkeypatch.setenv(PYTHON_VARIABLE, python.parents[1].name)
    settled, [plan] = prepare_models(of("fp8", max_context=64), lambda *_: None)
    assert (settled.target_engine, settled.vllm_python, plan.capacity.lookahead) == ("vllm", str(python), 7)


def test_every_model_of_an_export_knows_the_engine(models, python, tmp_path):
    flags = ["--target", models["fp8"], "--draft", "ngram", "--max-context", "64"]
    assert CliRunner().invoke(app, ["export", str(tmp_path), *flags]).exit_code == 0
    orchestrator, target = (
        text_format.Parse((tmp_path / name / "config.pbtxt").read_text(), ModelConfig()).parameters
        for name in ("orchestrator", "target")
    )
    assert orchestrator["target-engine"].string_value == target["target-engine"].string_value == "vllm"
    assert target["vllm-python"].string_value == str(python)


def test_an_export_for_several_gpus_needs_neither_them_nor_vllm_here(tmp_path, monkeypatch):
    monkeypatch.setenv(PYTHON_VARIABLE, str(tmp_path / "none"))
    named = Settings.parse({"target": "/models/large", "target_device": "cuda:0-7"})
    settled = with_engine_elsewhere(named, lambda *_: None)
    assert (settled.target_engine, settled.vllm_python) == ("vllm", None)


@pytest.mark.parametrize(("target", "dtype"), [("llama", "bfloat16"), ("half", "float16"), ("gemma", "bfloat16")])
def test_the_dtype_is_the_checkpoints_own_where_vllm_takes_that(of, target, dtype):
    assert plan_target(of(target, target_engine="vllm")).dtype == dtype


def test_options_may_be_spelt_as_flags(of):
    options = {"--enforce-eager": True, "no-enable-prefix-caching": True, "kv_cache_dtype": "fp8", "seed": None}
    plan = plan_target(of(options=options, target_engine="vllm"))
    assert plan.options == {"enforce_eager": True, "enable_prefix_caching": False, "kv_cache_dtype": "fp8"}
    assert plan.options.items() <= engine_arguments(plan).items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"--tensor-parallel-size": 2}, "tensor_parallel_size cannot be changed.*\nUse --target-device"),
        ({"trust_remote_code": True}, "Use --trust-remote-code"),
        ({"spec-tokens": 3}, "--lookahead"),
        ({"data-parallel-size": 2}, "data_parallel_size cannot be changed"),
        ({"kv_transfer_config": {}}, "kv_transfer_config cannot be changed"),
        ({"enforce_eagre": True}, "no engine option 'enforce_eagre'.\nDid you mean enforce_eager"),
        ({"compilation-config.mode": 0}, "Give compilation_config as an object"),
        ({"port": 80}, "not those of its HTTP server"),
        ({"enforce-eager": True, "no_enforce_eager": True}, "two spellings"),
    ],
)
def test_a_wrong_option_is_refused_by_name(of, options, message):
    with pytest.raises(StartupError, match=message):
        plan_target(of(options=options, target_engine="vllm"))


@pytest.mark.parametrize("spelling", ["{}", "--no-{}"])
def test_no_option_turns_async_scheduling_on(of, spelling):
    for name in ARGUMENTS:
        try:
            plan = plan_target(of(options={spelling.format(name): spelling == "{}"}, target_engine="vllm"))
        except StartupError:
            continue
        assert name != "async_scheduling"
        assert engine_arguments(plan)["async_scheduling"] is False


def loaded(named, free=80 * GB):
    """The plans as a server's models make them, and what the target's tells vLLM about memory."""
    measure = lambda gpus: [free] * len(gpus)  # noqa: E731
    plans = plan_models(choose_context(named, measure)[0], measure)
    arguments = engine_arguments(plans[0])
    return plans, arguments["gpu_memory_utilization"], arguments.get("kv_cache_memory_bytes")


def test_alone_on_its_gpus_vllm_measures_and_leaves_room_for_our_sampler(of):
    assert loaded(of(draft="draft", target_engine="vllm", target_device="cuda:0-1"))[1:] == (0.9, None)


def test_a_model_that_nearly_fills_its_gpu_gets_nearly_all_of_it(of, monkeypatch):
    monkeypatch.setattr(Checkpoint, "weight_bytes", 74 * GB)
    assert loaded(of("fp8", target_engine="vllm"))[1:] == (0.97, None)


def test_a_tight_fit_beside_a_draft_leaves_vllm_room_for_its_own_needs(of, monkeypatch):
    monkeypatch.setattr(Checkpoint, "weight_bytes", 15 * GB)
    named = of("fp8", "draft", target_engine="vllm", target_device="cuda:0", draft_device="cuda:0")
    (target, draft), _, size = loaded(named, 24 * GB)
    assert 2048 < target.max_context < 8192
    assert 24 * GB - (15 * GB + size + draft.weight_bytes + draft.kv_bytes) > 4 * GB


@settings(max_examples=8, derandomize=True, deadline=None)
@given(free=st.integers(24 * GB, 140 * GB), gpus=st.sampled_from(["0", "0-1", "0-3"]))
def test_beside_a_draft_both_get_sizes_that_fit_together(of, free, gpus):
    named = of(draft="draft", target_engine="vllm", target_device=f"cuda:{gpus}", draft_device="cuda:0")
    (target, draft), share, size = loaded(named, free)
    assert size * len(target.placement.gpus) > TOKEN_BYTES * target.max_context
    held = size + target.weight_bytes / len(target.placement.gpus) + draft.weight_bytes + draft.kv_bytes
    assert 0.6 * free < held < free - 4 * GB
    assert share * free < free - held  # vLLM starts even if the draft has loaded first.


def test_kv_memory_is_divided_among_the_gpus(of):
    _, _, size = loaded(of(target_engine="vllm", target_device="cuda:0-3", kv_memory="8GB"))
    assert size == pytest.approx(2 * GB, rel=0.02)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"gpu_memory_utilization": 0.6}, (0.6, None)), ({"kv_cache_memory_bytes": GB}, (0.01, GB))],
)
def test_the_users_own_size_holds_and_a_draft_beside_it_does_not_grow(of, options, expected):
    named = of(draft="draft", options=options, target_engine="vllm", draft_device="cuda:0", target_device="cuda:0")
    (target, draft), *memory = loaded(named)
    assert tuple(memory) == expected
    assert draft.capacity.kv_tokens == target.max_context + draft.capacity.branch_tokens


@pytest.mark.parametrize(
    ("values", "token_bytes"),
    [
        ({}, TOKEN_BYTES),
        ({"options": {"kv_cache_dtype": "fp8"}}, TOKEN_BYTES // 2),
        ({"target": "two heads"}, TOKEN_BYTES // 2),  # Each of the four GPUs has one.
        ({"target": "latent"}, 4 * 32 * 576 * 2),
    ],
)
def test_the_estimate_of_a_token_follows_vllms_layout(of, values, token_bytes):
    assert plan_target(of(target_engine="vllm", target_device="cuda:0-3", **values)).store_costs.token == token_bytes


def test_a_hybrid_model_has_room_for_a_state_at_every_drafted_token(of):
    plan = plan_target(of("hybrid", target_engine="vllm"))
    if not plan.checkpoint.is_known_to_transformers:
        pytest.skip("Qwen3.5 needs Transformers 5")
    state_bytes = 48 * 48 * 128 * 128 * 4
    assert 8 * 9 * state_bytes < plan.kv_bytes < 2 * 8 * 9 * state_bytes


def test_quantized_weights_take_what_their_files_do(of):
    plan = plan_target(of("fp8", target_engine="vllm", dtype="float32"))
    assert plan.weight_bytes == plan.checkpoint.weight_bytes


STALE = ("consolidated.safetensors", "old-00001.safetensors", "training_args.bin")
SHARDS = ("model-1.safetensors", "more/model-2.safetensors")


@pytest.mark.parametrize(
    ("files", "shown"),
    [
        (("model.safetensors", "model.safetensors.index.json"), {"model.safetensors"}),
        ((*SHARDS, "model.safetensors.index.json", "pytorch_model.bin"), {*SHARDS, "model.safetensors.index.json"}),
        (("pytorch_model.bin",), {"pytorch_model.bin"}),
    ],
)
def test_vllm_is_shown_only_the_weights_that_we_mean_and_always_at_one_path(tmp_path, files, shown):
    (tmp_path / "more").mkdir()
    for name in (*files, *STALE, "hf_quant_config.json"):
        (tmp_path / name).write_text(json.dumps({"weight_map": dict(zip(count(), SHARDS))}))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    folder = staged(Checkpoint("m", tmp_path))
    found = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    assert found == shown | {"config.json", "hf_quant_config.json"}
    assert json.loads((folder / "config.json").read_text()) == LLAMA
    assert staged(Checkpoint("m", tmp_path / "more" / "..")) == folder

"""A merged adapter gives the logits that PEFT gives with the adapter apart."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.support.adapters import beside, tokens_of, write_adapter
from tests.support.gpu import on_gpu
from tests.support.models import amend, oracle_logits, relative_error
from tests.support.pipeline import plan
from triton_ssd.checkpoints.hub import find_model
from triton_ssd.engines.loading import load_decoder
from triton_ssd.engines.local.decoder import Query
from triton_ssd.errors import StartupError

ATTENTION = ["q_proj", "v_proj"]
VOCABULARY = ["embed_tokens", "lm_head"]
TIED, UNTIED, BIASED = "smollm2", "llama", "llama-biases"
PATTERNS = ("rank_pattern", "alpha_pattern")
UNSAVED = {"save_embedding_layers": False}

CASES = {
    "all-linear": (UNTIED, {}),
    "rslora": (UNTIED, {"use_rslora": True}),
    "dora": (BIASED, {"use_dora": True}),
    "patterns": (UNTIED, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 20, "proj": 1}}),
    "regex": (UNTIED, {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["k_proj"]}),
    "layers": (UNTIED, {"target_modules": ATTENTION, "layers_to_transform": 0, "layers_pattern": "layers"}),
    "saved-modules": (UNTIED, {"target_modules": ATTENTION, "modules_to_save": ["mlp", "norm", "lm_head"]}),
    "biases": (BIASED, {"bias": "all"}),
    "own-biases": (BIASED, {"bias": "lora_only", "target_modules": ATTENTION, "lora_bias": True}),
    "new-biases": (UNTIED, {"target_modules": ATTENTION, "lora_bias": True}),
    "pickled": (UNTIED, {"vocab_size": 260, "saving": {"safe_serialization": False}}),
    "pissa": (UNTIED, {"init_lora_weights": "pissa"}),
    "olora": (UNTIED, {"init_lora_weights": "olora", "use_rslora": True}),
    "tied-embeddings-alone": (TIED, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied-head-alone": (TIED, {"target_modules": ["lm_head"], "saving": UNSAVED}),
    "tied-copy-alone": (TIED, {"modules_to_save": ["embed_tokens"], "vocab_size": 261}),
    "tied-copy-ensured": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-factors-ensured": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized": (UNTIED, {"target_modules": VOCABULARY, "vocab_size": 264}),
    "shrunk": (TIED, {"vocab_size": 250}),
    "tokens": (TIED, {"trainable_token_indices": [9, 259, 258], "vocab_size": 260, "saving": UNSAVED}),
    "tokens-by-module": (UNTIED, {"trainable_token_indices": {"embed_tokens": [9], "lm_head": [3, 4]}}),
    "conv1d": ("gpt2", {"fan_in_fan_out": True, "use_dora": True, "bias": "all"}),
    "conv1d-and-head": ("gpt2", {"target_modules": ["c_attn", "attn.c_proj", "wte", "lm_head"], "vocab_size": 260}),
    "scaled-embeddings": ("gemma2", {"target_modules": [*ATTENTION, *VOCABULARY]}),
}


def planned(folder, engine="native", dtype="float32"):
    return plan(find_model(str(folder), None, with_tokenizer=False).folder, engine, dtype)


def logits(engine_plan, vocab_size=None):
    model, tokens = load_decoder(engine_plan), tokens_of(vocab_size)
    assert model.vocab_size == engine_plan.checkpoint.vocab_size == (vocab_size or 258)
    return model.logits([Query(model.open(tokens), (), len(tokens))])[0]


def check(base, folder, options, engines=("native", "transformers")):
    expected = write_adapter(base, folder, **options)
    tolerance = 2e-3 if "vocab_size" in options else 1e-4  # New rows that PEFT does not save had some noise.
    for engine in engines:
        assert relative_error(logits(planned(folder, engine), options.get("vocab_size")), expected) < tolerance
    return expected


@pytest.mark.parametrize(("family", "options"), CASES.values(), ids=CASES)
def test_each_option_means_what_it_means_to_peft(tiny, tmp_path, family, options):
    engines = ["transformers"] + ["native"] * (family in (TIED, UNTIED, BIASED))
    expected = check(tiny(family), tmp_path, options, engines)[:20, :250]
    assert relative_error(oracle_logits(tiny(family), tokens_of())[:20, :250], expected) > 0.01


@st.composite
def mixtures(draw):
    names = [*ATTENTION, "down_proj", *VOCABULARY]
    targets = draw(st.lists(st.sampled_from(names), unique=True))
    saved = [
        name for name in draw(st.lists(st.sampled_from([*VOCABULARY, "norm"]), unique=True)) if name not in targets
    ]
    options = {"target_modules": ["o_proj", *targets], "modules_to_save": saved or None}
    options |= {flag: draw(st.booleans()) for flag in ("use_dora", "use_rslora", "ensure_weight_tying")}
    options |= {name: draw(st.dictionaries(st.sampled_from(names[:3]), st.integers(1, 9))) for name in PATTERNS}
    if {*targets} & {*VOCABULARY} and {*saved} & {*VOCABULARY}:  # PEFT cannot tie factors to a copy.
        options["ensure_weight_tying"] = False
    if not {*targets, *saved} & {*VOCABULARY}:
        options["trainable_token_indices"] = draw(st.sampled_from([None, [0, 9]]))
        options["init_lora_weights"] = draw(st.sampled_from([True, "gaussian", "pissa", "olora"]))
    saving = {"safe_serialization": draw(st.booleans()), "save_embedding_layers": draw(st.sampled_from(["auto", True]))}
    return options | draw(st.sampled_from([{}, {"vocab_size": 262}])) | {"saving": saving}


@pytest.mark.parametrize("examples", [15, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_options_in_any_mixture(tiny, tmp_path_factory, examples):
    @settings(max_examples=examples, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([TIED, UNTIED]), mixtures())
    def run(family, options):
        check(tiny(family), tmp_path_factory.mktemp("adapter"), options)

    run()


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_an_adapter_beside_its_base_is_merged_once_and_needs_no_other(tiny, tmp_path, engine):
    expected = write_adapter(tiny(), tmp_path / "adapter")
    folder = beside(tiny(), tmp_path / "adapter", tmp_path / "both")
    amend(folder / "adapter_config.json", base_model_name_or_path="/nowhere")
    assert relative_error(logits(planned(folder, engine)), expected) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0.08), ("bfloat16", 0.06), ("float16", 0.01)])
def test_every_number_format_gets_the_adapter(tiny, tmp_path, dtype, tolerance):
    options = {"target_modules": [*ATTENTION, "up_proj", *VOCABULARY], "vocab_size": 261}
    expected = write_adapter(tiny(TIED), tmp_path, **options)
    assert relative_error(logits(planned(tmp_path, dtype=dtype), 261), expected) < tolerance


@pytest.mark.gpu
def test_a_gpu_gets_the_adapter(tiny, tmp_path):
    expected = write_adapter(tiny("qwen3"), tmp_path)
    assert relative_error(logits(on_gpu(planned(tmp_path))), expected) < 1e-3


def test_a_tied_pair_that_is_stored_twice_stays_tied(tiny, tmp_path):
    expected = write_adapter(tiny(TIED), tmp_path / "adapter", trainable_token_indices=[9])
    file = beside(tiny(TIED), tmp_path / "adapter", tmp_path / "both") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, file)
    assert relative_error(logits(planned(file.parent)), expected) < 1e-5


def rewrite(folder, edit):
    file = folder / "adapter_model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def test_other_nesting_of_the_decoder_and_a_tower_for_images_change_nothing(tiny, tmp_path):
    write_adapter(tiny(), tmp_path, target_modules=ATTENTION)
    before, tower = logits(planned(tmp_path)), {"base_model.model.vision_tower.q_proj.lora_A.weight": torch.ones(4, 4)}
    nested = "language_model.model.layers"
    rewrite(tmp_path, lambda tensors: {k.replace("model.layers", nested): v for k, v in tensors.items()} | tower)
    assert np.array_equal(logits(planned(tmp_path)), before)


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ({}, lambda tensors: {}, "is empty"),
        ({}, lambda tensors: {k: v for k, v in tensors.items() if "lora_B" not in k}, "needs a lora_B .* has none"),
        (
            {},
            lambda tensors: {k.replace(".1.", ".2."): v for k, v in tensors.items()},
            "layers.2.* nothing in the base",
        ),
        ({}, lambda tensors: {k: v.flatten()[:0] for k, v in tensors.items()}, r"but has \[0\]"),
        ({"r": 5}, dict, "by r, rank_pattern"),
        ({"use_dora": True}, dict, "by use_dora"),
        ({"target_modules": ["q_proj"]}, dict, "v_proj, against target_modules"),
        ({"layers_to_transform": [0]}, dict, "layers.1.* layers_to_transform"),
        ({"modules_to_save": ["lm_head"]}, dict, "modules_to_save covers lm_head.weight"),
    ],
)
def test_tensors_that_do_not_fit_the_options_or_the_base_are_refused(tiny, tmp_path, engine, options, edit, message):
    write_adapter(tiny(), tmp_path, target_modules=ATTENTION)
    rewrite(amend(tmp_path / "adapter_config.json", **options), edit)
    with pytest.raises(StartupError, match=message):
        load_decoder(planned(tmp_path, engine))

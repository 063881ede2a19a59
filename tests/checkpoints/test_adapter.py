"""Finding an adapter's base and tokenizer, and refusing what cannot be merged before any weights are read."""

import json
import pickle
import shutil
import zipfile

import pytest

from tests.support.adapters import beside, write_adapter
from tests.support.models import END_TOKEN, amend, write_tokenizer
from tests.support.own_code import ran, write_own_code
from tests.support.pipeline import plan
from tests.support.reciter import write_sentencepiece
from triton_ssd.checkpoints.hub import find_model
from triton_ssd.errors import StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    write_adapter(tiny(), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def adapter(written, tmp_path):
    return shutil.copytree(written, tmp_path / "adapter")


def find(folder, **options):
    return find_model(str(folder), None, with_tokenizer=True, **options)


def says(checkpoint):
    tokenizer = Tokenizer(checkpoint)
    return tokenizer.decode(tokenizer.encode_chat(CHAT))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("peft_type", kind) for kind in ("IA3", "PROMPT_TUNING", "PREFIX_TUNING", "ADALORA", "LOHA", None)),
        *(("init_lora_weights", way) for way in ("pissa_niter_4", "loftq", "corda", "lora_ga", "astra")),
        ("task_type", "SEQ_CLS"),
        ("alora_invocation_tokens", [1, 2]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("use_qalora", True),
        ("megatron_config", {"tensor_model_parallel_size": 2}),
        ("never_heard_of", 3),
        ("lora_alpha", "16"),
        ("r", 0),
        ("target_modules", "(q"),
        ("alpha_pattern", {"q_proj": None}),
        ("modules_to_save", "lm_head"),
        ("trainable_token_indices", [-1]),
    ],
)
def test_an_option_that_cannot_be_merged_is_refused_by_name(adapter, option, value):
    amend(adapter / "adapter_config.json", **{option: value})
    (adapter / "adapter_model.safetensors").write_bytes(b"never read")
    with pytest.raises(StartupError, match=f"{option} = .* is not supported"):
        find(adapter)


def test_a_lone_adapter_has_the_config_and_the_tokenizer_of_its_base(adapter, tiny):
    (adapter / "config.json").write_text('{"model_type": "llama", "quantization_config": {"load_in_4bit": true}}')
    checkpoint, base = find(adapter), find(tiny())
    assert (checkpoint.name, checkpoint.config, says(checkpoint)) == (str(adapter), base.config, says(base))
    assert (checkpoint.weight_bytes, checkpoint.end_tokens) == (base.weight_bytes, {END_TOKEN})
    assert find(adapter) == checkpoint


@pytest.mark.parametrize("kept", ["*", "chat_template.jinja", "tokenizer_config.json"])
def test_the_template_and_the_end_tokens_of_an_adapter_win(adapter, tmp_path, kept):
    write_tokenizer(own := tmp_path / "own", "tuned {{ messages[0].content }}")
    if kept != "chat_template.jinja":  # where older releases keep it
        amend(own / "tokenizer_config.json", chat_template=(own / "chat_template.jinja").read_text())
        (own / "chat_template.jinja").unlink()
    for file in own.glob(kept):
        shutil.copy(file, adapter)
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert (says(find(adapter)), find(adapter).end_tokens) == ("tuned Hi", {7, END_TOKEN})


def test_the_tokenizers_of_an_adapter_and_its_base_are_never_mixed(adapter):
    write_sentencepiece(adapter)
    assert not find(adapter).tokenizer_file.exists()


@pytest.mark.parametrize(
    ("base", "message"),
    [
        (None, "names no base"),
        ("/nowhere", "whose base is out of reach: /nowhere is not a folder"),
        ("{adapter}", "so is its base"),
        ("{adapter}/..", "whose base is out of reach: .* lacks weights"),
    ],
)
def test_a_base_that_cannot_be_had_is_named(adapter, base, message):
    amend(adapter / "adapter_config.json", base_model_name_or_path=base and base.format(adapter=adapter))
    with pytest.raises(StartupError, match=f"{message}.*\n.*base_model_name_or_path"):
        find(adapter)


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_not_passed_over(adapter, tiny, tmp_path, file):
    (beside(tiny(), adapter, tmp_path / "both") / file).unlink()
    with pytest.raises(StartupError, match=f"lacks the adapter's {file}"):
        find(tmp_path / "both")


def test_the_code_of_a_base_needs_trust_too(adapter, tiny, tmp_path):
    own = write_own_code(tiny(), tmp_path / "own")
    with pytest.raises(StartupError, match="--trust-remote-code"):
        find(amend(adapter / "adapter_config.json", base_model_name_or_path=str(own)))
    assert ran(own) == []


def test_weights_that_stay_quantized_and_trtllm_take_no_adapter(adapter, tiny, tmp_path):
    folder = beside(tiny(), adapter, tmp_path / "both")
    with pytest.raises(StartupError, match=r"adapter .* trtllm .*\n.*merge_and_unload"):
        plan(folder, "trtllm")
    with pytest.raises(StartupError, match=r"adapter .* quantization_config"):
        plan(amend(folder / "config.json", quantization_config={"quant_method": "hqq"}), "auto")


class Trap:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return open, (str(self.mark), "w")


def test_reading_the_shapes_in_a_pickle_runs_none_of_it(adapter, tmp_path):
    (adapter / "adapter_model.safetensors").unlink()
    with zipfile.ZipFile(adapter / "adapter_model.bin", "w") as archive:
        archive.writestr("adapter_model/data.pkl", pickle.dumps({"lm_head.weight": Trap(tmp_path / "ran")}))
    with pytest.raises(StartupError, match=r"adapter_model\.bin is damaged"):
        _ = find(adapter).vocab_size
    assert not (tmp_path / "ran").exists()


def test_options_that_peft_leaves_out_have_its_defaults(adapter, tiny):
    least = {"peft_type": "LORA", "base_model_name_or_path": str(tiny()), "r": 4}
    (adapter / "adapter_config.json").write_text(json.dumps(least))
    assert find(adapter).adapter.scale("q_proj") == 2

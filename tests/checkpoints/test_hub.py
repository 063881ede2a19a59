"""Models as people get them, through the real hub client."""

import shutil
from dataclasses import replace

import pytest
from huggingface_hub import constants, hf_hub_download
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from tests.support.adapters import beside, write_adapter
from tests.support.commands import as_flags, free_ports
from tests.support.hub import TOKEN
from tests.support.models import amend, oracle_greedy
from tests.support.own_code import write_own_code
from tests.support.pipeline import Pipeline, decoder, plan
from tests.support.reciter import write_sentencepiece
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import download, find_model
from triton_ssd.config.drafts import check_pair
from triton_ssd.config.plans import find_draft, find_target
from triton_ssd.config.preparation import prepare_models
from triton_ssd.config.settings import Settings
from triton_ssd.engines.loading import load_decoder
from triton_ssd.errors import StartupError
from triton_ssd.serve.service import running_server
from triton_ssd.text.chat.tokenizer import Tokenizer


def refusal(hub, settings):
    """Why a server does not start, which it must know before it downloads any weights."""
    settings = Settings.parse({"target": "open/target"} | settings | free_ports())
    with pytest.raises(StartupError) as raised, running_server(settings):
        pass
    assert not any(file.endswith(".safetensors") for file in hub.downloads)
    return str(raised.value).splitlines()


def test_models_are_downloaded_once_and_then_no_process_needs_the_hub(command, local_hub, tiny, monkeypatch):
    hub, ports = local_hub, free_ports()
    models = {"target": "private/target", "target-revision": "v2", "draft": "gated/draft", "dtype": "float32"}
    server = command("serve", *as_flags(models | ports), env=hub.env | {"HF_TOKEN": TOKEN}).wait_for("Ready")
    assert ("Downloading private/target" in server.stderr, server.stderr.count("Context: ")) == (True, 1)
    needed = [f"private/target/{file.name}" for file in tiny(shard_size="100KB").iterdir()]
    needed += [f"gated/draft/{file.name}" for file in tiny().iterdir()]
    assert sorted(hub.downloads) == sorted(needed)
    assert hub.requests[-1].endswith("/model.safetensors")  # the last download: Triton's models asked for nothing

    hub.requests.clear()
    flags = as_flags(models | {"max-tokens": 12, "grpc-port": ports["grpc-port"]})
    served = command("generate", "--raw", "Hello", *flags, env=hub.env).finish()
    tokenizer = Tokenizer(Checkpoint("tiny", tiny()))
    expected = tokenizer.decode(oracle_greedy(tiny(), tokenizer.encode("Hello"), 12)) + "\n"
    assert (served.stdout, "Using the server" in served.stderr) == (expected, True)
    for offline in (False, True):  # The next start, which has no token.
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        settings = Settings.parse(models)
        check_pair(settings)
        assert (find_target(settings).pending, find_draft(settings).pending) == ((), ())
    assert hub.requests == []


@pytest.mark.parametrize(
    ("settings", "cause", "remedy"),
    [
        ({"target": "open/typo"}, "open/typo is neither a folder nor a model", "spelling"),
        ({"target": "not a name"}, "not a name is neither a folder nor a model", "spelling"),
        ({"target": "private/target"}, "private/target is neither", "HF_TOKEN"),
        ({"draft": "gated/draft"}, "gated/draft is gated", "HF_TOKEN"),
        ({"target-revision": "v9"}, "open/target has no revision v9", "branch"),
    ],
)
def test_a_model_out_of_reach_is_named_before_any_weights_are_downloaded(local_hub, settings, cause, remedy):
    first, second = refusal(local_hub, settings)
    assert cause in first
    assert remedy in second


def test_a_model_is_downloaded_from_a_mirror_that_lists_no_sizes(local_hub):
    local_hub.lists_sizes, said = False, []
    prepare_models(Settings.parse({"target": "open/target", "draft": "ngram"}), lambda text, _: said.append(text))
    assert said[0] == "Downloading open/target"
    assert "open/target/model.safetensors" in local_hub.downloads


def test_offline_mode_is_named_where_the_cache_lacks_a_model(command, hub):
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    cause, remedy = command("serve", "--target=open/target", *as_flags(free_ports()), env=offline).finish().error
    assert ("offline mode is on" in cause, "HF_HUB_OFFLINE" in remedy, hub.requests) == (True, True, [])


def test_another_tokenizer_is_refused_before_any_weights_are_downloaded(local_hub, tiny, tmp_path):
    local_hub.add("open/other", write_sentencepiece(shutil.copytree(tiny(), tmp_path / "other")))
    cause, remedy = refusal(local_hub, {"draft": "open/other"})
    assert "open/other cannot draft for open/target: their tokenizers differ" in cause
    assert "--draft ngram" in remedy


def test_a_models_code_is_downloaded_only_once_it_is_trusted(local_hub, tiny, tmp_path):
    hub = local_hub
    hub.add("open/own", write_own_code(tiny(), tmp_path / "own"))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        find_model("open/own", None, with_tokenizer=True)
    assert not any(file.endswith((".py", ".safetensors")) for file in hub.downloads)
    checkpoint = download(find_model("open/own", None, with_tokenizer=True, remote_code=True))
    assert {file.name for file in checkpoint.folder.glob("*.py")} == {"modeling.py", "tokenization.py", "alphabet.py"}
    assert checkpoint.remote_code
    hub.requests.clear()
    assert find_model("open/own", None, with_tokenizer=True, remote_code=True) == checkpoint
    assert hub.requests == []


@pytest.fixture
def merged(local_hub, tiny, tmp_path):
    """What PEFT makes of open/adapter, which has two more tokens than its base."""
    write_adapter(tiny(), adapter := tmp_path / "adapter", vocab_size=260)
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save_pretrained(adapter)
    AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    amend(adapter / "adapter_config.json", base_model_name_or_path="private/target", revision="v2")
    local_hub.add("open/adapter", adapter, extra_files=["training_args.bin", "adapter_model.bin"])
    return tmp_path / "merged"


def test_an_adapter_on_the_hub_gets_the_revision_of_its_base(local_hub, merged, monkeypatch):
    with pytest.raises(StartupError, match=r"whose base is out of reach: private/target .*\n.*HF_TOKEN"):
        find_model("open/adapter", None, with_tokenizer=True)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    described = download(find_model("open/adapter", None, with_tokenizer=True), weights=False)
    prompt = Tokenizer(described).encode("Hi<b>")
    assert (prompt[-1], [file for file in local_hub.downloads if file.endswith(".safetensors")]) == (259, [])
    assert Pipeline(decoder(download(described).folder)).generate(prompt, 8).tokens == oracle_greedy(merged, prompt, 8)
    assert not any(file.endswith(".bin") for file in local_hub.downloads)
    local_hub.requests.clear()
    pinned = find_model("open/adapter", described.folder.name, with_tokenizer=True)
    assert (pinned.folder, pinned.pending, local_hub.requests) == (described.folder, (), [])


def test_an_upload_of_both_an_adapter_and_its_merge_is_not_adapted_twice(local_hub, merged, tmp_path, monkeypatch):
    local_hub.add("open/both", beside(merged, tmp_path / "adapter", tmp_path / "both"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    folder = download(find_model("open/both", None, with_tokenizer=True)).folder
    assert Pipeline(decoder(folder)).generate((1, 259), 8).tokens == oracle_greedy(merged, (1, 259), 8)
    assert "open/both/model.safetensors" not in local_hub.downloads
    local_hub.requests.clear()
    assert (find_model("open/both", None, with_tokenizer=True).folder, local_hub.requests) == (folder, [])


def test_a_server_runs_an_adapter_as_target_and_as_draft(command, hub, merged):
    flags = as_flags({"target": "open/adapter", "draft": "open/adapter", "dtype": "float32", "max-tokens": 12})
    flags += as_flags({"grpc-port": free_ports()["grpc-port"]})
    served = command("generate", "--raw", "Hi<b>", *flags, env=hub.env | {"HF_TOKEN": TOKEN}).finish()
    tokenizer = Tokenizer(Checkpoint("merged", merged))
    assert served.stdout == tokenizer.decode(oracle_greedy(merged, tokenizer.encode("Hi<b>"), 12)) + "\n", served.stderr


@pytest.mark.parametrize("lacking", ["adapter_*", "generation_config.json", "chat_template.jinja", "model.safetensors"])
def test_a_copy_that_another_program_cached_in_part_is_completed(local_hub, tiny, tmp_path, lacking):
    write_adapter(tiny(), tmp_path / "adapter")
    local_hub.add("open/both", both := beside(tiny(), tmp_path / "adapter", tmp_path / "both"))
    for file in set(both.iterdir()) - set(both.glob(lacking)):
        hf_hub_download("open/both", file.name)
    checkpoint = download(find_model("open/both", None, with_tokenizer=True))
    assert {file.name for file in checkpoint.folder.iterdir()} == {file.name for file in both.iterdir()}
    assert checkpoint.sources == ()


def test_a_slow_hub_is_waited_for_where_a_cached_copy_may_lack_a_file(local_hub, tiny):
    for file in set(tiny().iterdir()) - {tiny() / "chat_template.jinja"}:
        hf_hub_download("open/target", file.name)
    local_hub.listing_seconds = 3.2
    checkpoint = find_model("open/target", None, with_tokenizer=True)
    assert ([file for file, _ in checkpoint.pending], checkpoint.cache_warnings) == (["chat_template.jinja"], [])


def test_a_copy_that_another_program_cached_needs_no_hub_and_names_what_is_unchecked(local_hub, tiny, caplog):
    for file in tiny().iterdir():
        hf_hub_download("open/target", file.name)
    local_hub.shutdown()
    local_hub.server_close()
    checkpoint = find_model("open/target", None, with_tokenizer=True)
    assert checkpoint.pending == ()
    load_decoder(replace(plan(checkpoint.folder), checkpoint=checkpoint))
    assert "open/target runs as it is cached, without adapter_config.json." in caplog.text


def test_once_the_hub_has_failed_a_start_no_model_asks_it_again(local_hub, tiny, monkeypatch):
    for file in tiny().iterdir():
        hf_hub_download("open/target", file.name)
    del local_hub.repos["open/target"]
    for name, value in local_hub.env.items():
        monkeypatch.setenv(name, value)
    local_hub.requests.clear()
    with running_server(Settings.parse({"target": "open/target", "draft": "ngram"} | free_ports())):
        assert len(local_hub.requests) == 1


def test_a_hub_that_is_down(local_hub):
    local_hub.shutdown()
    local_hub.server_close()
    assert "Cannot download open/target" in refusal(local_hub, {})[0]

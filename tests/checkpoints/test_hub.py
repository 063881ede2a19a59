"""Models as people get them, through the real command and the real hub client."""

import shutil

import pytest
from huggingface_hub import constants, file_download

from tests.support.commands import as_flags, free_ports
from tests.support.hub import TOKEN, Hub
from tests.support.models import oracle_greedy
from tests.support.own_code import write_own_code
from tests.support.reciter import write_sentencepiece
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.hub import download, find_model
from triton_ssd.errors import StartupError
from triton_ssd.text.tokenizer import Tokenizer

UNNEEDED = (
    "pytorch_model.bin",
    "consolidated.safetensors",
    "onnx/model.onnx",
    "onnx/config.json",
    "merges.txt",
    "a.py",
)


@pytest.fixture
def hub(tmp_path, tiny):
    with Hub(tmp_path / "josé") as server:
        server.add("open/target", tiny())
        server.add("gated/draft", tiny(), extra_files=UNNEEDED)
        server.add("private/target", tiny(seed=1))
        server.add("private/target", tiny(shard_size="100KB"), revision="v2", extra_files=UNNEEDED)
        yield server
        server.shutdown()


def test_token_home_revision_and_offline_mode_reach_every_process(command, hub, tiny):
    models = ("--target=private/target", "--target-revision=v2", "--draft=gated/draft", "--dtype=float32")
    ports = free_ports()

    def generate(**env):
        arguments = ("--raw", "Hello", "--max-tokens=12", f"--grpc-port={ports['grpc-port']}", *models)
        return command("generate", *arguments, env=hub.env | env).finish()

    tokenizer = Tokenizer(Checkpoint("tiny", tiny()))
    expected = tokenizer.decode(oracle_greedy(tiny(), tokenizer.encode("Hello"), 12)) + "\n"
    first = generate(HF_TOKEN=TOKEN)
    assert (first.stdout, "Downloading private/target" in first.stderr) == (expected, True)
    needed = [f"private/target/{file.name}" for file in tiny(shard_size="100KB").iterdir()]
    needed += [f"gated/draft/{file.name}" for file in tiny().iterdir()]
    assert sorted(hub.downloads) == sorted(needed)

    hub.requests.clear()
    assert generate(HF_HUB_OFFLINE="1").stdout == expected
    command("serve", *models, *as_flags(ports), env=hub.env).wait_for("Ready")
    served = generate()
    assert (served.stdout, "Using the server" in served.stderr) == (expected, True)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("settings", "env", "cause", "remedy"),
    [
        ({"target": "open/typo"}, {}, "open/typo is neither a folder nor a model", "spelling"),
        ({"target": "not a name"}, {}, "not a name is neither a folder nor a model", "spelling"),
        ({"target": "private/target"}, {}, "private/target is neither", "HF_TOKEN"),
        ({"draft": "gated/draft"}, {}, "gated/draft is gated", "HF_TOKEN"),
        ({"target-revision": "v9"}, {}, "open/target has no revision v9", "branch"),
        ({}, {"HF_HUB_OFFLINE": "1"}, "offline mode is on", "HF_HUB_OFFLINE"),
    ],
)
def test_a_model_out_of_reach_is_named_before_any_weights_are_downloaded(command, hub, settings, env, cause, remedy):
    done = command("serve", *as_flags({"target": "open/target"} | settings | free_ports()), env=hub.env | env).finish()
    assert len(done.error) == 2
    assert cause in done.error[0]
    assert remedy in done.error[1]
    assert not any(file.endswith(".safetensors") for file in hub.downloads)


def test_another_tokenizer_is_refused_before_any_weights_are_downloaded(command, hub, tiny, tmp_path):
    hub.add("open/other", write_sentencepiece(shutil.copytree(tiny(), tmp_path / "other")))
    done = command("serve", "--target=open/target", "--draft=open/other", *as_flags(free_ports()), env=hub.env).finish()
    assert "open/other cannot draft for open/target: their tokenizers differ" in done.error[0]
    assert "--draft ngram" in done.error[1]
    assert not any(file.endswith(".safetensors") for file in hub.downloads)


def test_a_models_code_is_downloaded_only_once_it_is_trusted(hub, tiny, tmp_path, monkeypatch):
    hub.add("open/own", write_own_code(tiny(), tmp_path / "own"))
    template = f"{hub.env['HF_ENDPOINT']}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    for name, value in {
        "ENDPOINT": hub.env["HF_ENDPOINT"],
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": hub.env["HF_HUB_CACHE"],
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # its copy, before 1.0
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(StartupError, match="--trust-remote-code"):
        find_model("open/own", None, with_tokenizer=True)
    assert not any(file.endswith((".py", ".safetensors")) for file in hub.downloads)
    checkpoint = download(find_model("open/own", None, with_tokenizer=True, remote_code=True))
    assert {file.name for file in checkpoint.folder.glob("*.py")} == {"modeling.py", "tokenization.py", "alphabet.py"}
    assert checkpoint.remote_code
    hub.requests.clear()
    assert find_model("open/own", None, with_tokenizer=True, remote_code=True) == checkpoint
    assert hub.requests == []


def test_a_hub_that_is_down(command, hub):
    hub.shutdown()
    hub.server_close()
    done = command("serve", "--target=open/target", *as_flags(free_ports()), env=hub.env).finish()
    assert "Cannot download open/target" in done.error[0]

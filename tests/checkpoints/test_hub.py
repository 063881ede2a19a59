"""Models as people get them, through the real command and the real hub client."""

import pytest

from tests.support.commands import as_flags, free_ports
from tests.support.hub import TOKEN, Hub
from tests.support.models import oracle_greedy
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.text.tokenizer import Tokenizer

UNNEEDED = ("pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "onnx/config.json", "merges.txt")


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
    needed += [f"gated/draft/{file}" for file in ("config.json", "generation_config.json", "model.safetensors")]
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


def test_a_hub_that_is_down(command, hub):
    hub.shutdown()
    hub.server_close()
    done = command("serve", "--target=open/target", *as_flags(free_ports()), env=hub.env).finish()
    assert "Cannot download open/target" in done.error[0]

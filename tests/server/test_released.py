"""What users stored with a release still opens. `tests/released/` holds files as each release took or wrote them.

`settings.toml` is what a user would type. `export` wrote `repository/` from it, and `tune` wrote `tuned.toml`.
These files are never edited. For a new release, write a `settings.toml` with `example/target` and `example/draft` as
its models, and let that commit write the rest:

    triton-ssd export repository --config settings.toml
    triton-ssd tune --target HuggingFaceTB/SmolLM2-135M-Instruct --output tuned.toml
"""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2
from typer.testing import CliRunner

from tests.support.serving import HTTP, PROMPT, greedy
from triton_ssd.cli.main import app
from triton_ssd.config.repository import parameters
from triton_ssd.config.settings import Settings, flag_name, load_settings
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd_client import Client

RELEASED = Path(__file__).parents[1] / "released"
every_release = pytest.mark.parametrize("release", sorted(RELEASED.iterdir()), ids=lambda folder: folder.name)
every_settings_file = pytest.mark.parametrize(
    "file", sorted(RELEASED.glob("*/*.toml")), ids=lambda file: str(file.relative_to(RELEASED))
)

# How `Settings` holds the values that it does not keep as the file has them.
HELD_AS = {
    "kv-memory": lambda size: int(str(size).replace("MB", "000000")),
    "api-key": lambda key: (key,),
    "chat-template-kwargs": json.dumps,
}


def configs(repository):
    files = repository.glob("*/config.pbtxt")
    return [text_format.Parse(file.read_text(), model_config_pb2.ModelConfig()) for file in files]


def on_tiny_models(file, tiny):
    return on_private_ports(load_settings(file, {"target": str(tiny()), "draft": str(tiny())}))


@every_settings_file
def test_a_settings_file_is_read_whole(file):
    written = tomllib.loads(file.read_text())
    expected = {key: HELD_AS[key](value) if key in HELD_AS else value for key, value in written.items()}
    assert {flag_name(name): value for name, value in load_settings(file, {}).given().items()} == expected


@every_release
def test_every_parameter_of_its_repository_still_means_the_same(release):
    meant = parameters(load_settings(release / "settings.toml", {}))
    for config in configs(release / "repository"):
        written = {key: value.string_value for key, value in config.parameters.items()}
        read = parameters(Settings.parse(written))
        assert {key: read[key] for key in written} == {key: meant[key] for key in written} == written


@every_release
def test_its_exported_repository_serves(release, tiny):
    def put_in_place(repository):
        shutil.copytree(release / "repository", repository, dirs_exist_ok=True)
        for config in repository.glob("*/config.pbtxt"):
            config.write_text(config.read_text().replace("example/target", folder).replace("example/draft", folder))

    folder, expected = str(tiny()), greedy(tiny())
    (ensemble,) = (config for config in configs(release / "repository") if config.name == "ensemble")
    with running_server(on_tiny_models(release / "settings.toml", tiny), amend=put_in_place) as server:
        served = HTTP.get(f"{server.url('http')}/v2/models/ensemble").json()
        assert {each["name"] for each in served["inputs"]} == {each.name for each in ensemble.input}
        for protocol, speculation in (("grpc", None), ("http", {"proposal": "chain"})):
            with Client(server.url(protocol), timeout=60) as client:
                options = {"speculation": speculation, "cache_salt": protocol}  # Neither finds the other's answer.
                answer = client.generate(PROMPT, max_tokens=len(expected), ignore_eos=True, **options)
                chat = client.generate([{"role": "user", "content": "Hi"}], max_tokens=4)
            assert answer.token_ids == expected
            assert answer.stats.accepted > 0
            arguments = ["generate", "Hi", "--max-tokens=4", f"--url={server.url(protocol)}"]
            printed = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert printed.stdout_bytes == f"{chat.text}\n".encode(), printed.stderr


@pytest.mark.parametrize("name", ["settings.toml", "tuned.toml"])
def test_serve_takes_the_settings_of_the_last_release(serve, tiny, name):
    written = tomllib.loads((file := RELEASED / "4d315a8" / name).read_text())
    started = serve(f"--config={file}", draft=tiny(), mode=written["mode"]).wait_for("Ready")
    started.key = written.get("api-key")
    assert started.generate().token_ids == greedy(tiny())
    with started.openai(started.key or "none") as api:
        assert [model.id for model in api.models.list()] == [written.get("served-model-name", tiny().name)]

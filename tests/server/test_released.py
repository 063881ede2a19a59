"""What users stored with a release still opens. `tests/released/` holds files as each release took or wrote them."""

import shutil
from pathlib import Path

import pytest

from tests.support.serving import PROMPT, greedy
from triton_ssd.config.settings import load_settings
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd_client import Client

RELEASES = sorted((Path(__file__).parents[1] / "released").iterdir())
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@every_release
def test_its_settings_file_is_read_whole(release):
    given = load_settings(release / "settings.toml", {}).given()
    assert len(given) == len((release / "settings.toml").read_text().splitlines())
    assert (given["branches"], given["fallback"], given["long_match"]) == (12, "short", 3)


@every_release
def test_its_exported_repository_serves(release, tiny):
    def put_in_place(repository):
        shutil.copytree(release / "repository", repository, dirs_exist_ok=True)
        for config in repository.glob("*/config.pbtxt"):
            config.write_text(config.read_text().replace("example/target", folder).replace("example/draft", folder))

    folder, expected = str(tiny()), greedy(tiny())
    settings = on_private_ports(load_settings(release / "settings.toml", {"target": folder, "draft": folder}))
    with running_server(settings, amend=put_in_place) as server, Client(server.url(), timeout=60) as client:
        for speculation in (None, {"proposal": "chain"}):
            answer = client.generate(PROMPT, max_tokens=len(expected), ignore_eos=True, speculation=speculation)
            assert answer.token_ids == expected
            assert answer.stats.accepted > 0

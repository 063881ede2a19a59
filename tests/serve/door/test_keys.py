"""Several API keys, and their file. tests/serve/gateway/test_operating.py has what tenants get of a real server."""

import os

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.support import wire
from tests.support.commands import parsed_settings, wait_until
from tests.support.door import lone_door
from triton_ssd.config.key_file import MAX_FILE_BYTES, read_key_file
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.serve.door import keys
from triton_ssd.serve.door.keys import Keys
from triton_ssd_client.keys import key_headers

ONE, TWO = "sk-0123456789abcdef", "c2Vjb25kIGtleSE/+Pw=="


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "clés.txt"


@seed(1)
@settings(max_examples=100, deadline=None, database=None)
@given(
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.sampled_from(["", " \t", "# José's keys", f"#{ONE}-revoked"]), max_size=2),
    st.sampled_from(["", " ", "\t"]),
    st.sampled_from(["", "  ", " # José", "\t#a,b"]),
    st.booleans(),
)
def test_a_file_gives_its_keys_however_it_is_saved(file, encoding, newline, between, before, after, last_newline):
    lines = [*between, before + ONE + after, *between, TWO + after, *[""] * last_newline]
    file.write_bytes(newline.join(lines).encode(encoding))
    assert read_key_file(str(file)) == [ONE, TWO]


@pytest.mark.parametrize(
    "line",
    [
        *("Keys", "API keys of the team", "production-api-keys", "-" * 40, "TRITON_SSD_API_KEY=", f"//{ONE}"),
        *(f'"{TWO}"', f"“{TWO}”", f"{ONE},{TWO}", f"{ONE};", f"alice {ONE}", f"alice\t{ONE}", f"ALICE={ONE}"),
        *(f"- {ONE}", f"Bearer {ONE}", f"{ONE}\u200b", "1" * 1025),
    ],
    ids=lambda line: line[:24],
)
def test_a_line_that_could_be_misread_is_named_and_not_shown(file, line):
    file.write_text(f"{ONE}\n{line}\n")
    with pytest.raises(StartupError, match=r"^Line 2 of .* is not an API key") as refused:
        read_key_file(str(file))
    assert line not in str(refused.value)


def test_a_file_that_cannot_serve_stops_the_start(tmp_path):
    contents = {"empty": b"# none yet\n", "wide": ONE.encode("utf-16"), "huge": bytes(MAX_FILE_BYTES + 1)}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe")
    messages = {"empty": "no API key", "wide": "UTF-8", "huge": "limit", "pipe": "regular", "absent": "No such file"}
    for name, message in messages.items():
        with pytest.raises(StartupError, match=message):
            Keys(Settings(api_key_file=str(tmp_path / name)))


def test_each_key_is_one_tenant_in_all_of_its_forms():
    known = Keys(parsed_settings(["serve", "--api-key", "first", "--api-key=second"]))

    def tenants(key):
        forms = {"authorization": f"Bearer {key}"}, {"x-api-key": key}, key_headers(key), key_headers(key, grpc=True)
        return set(map(known.tenant, forms))

    (first,), (second,) = tenants("first"), tenants("second")
    assert first and second and first != second
    assert tenants("third") == tenants(first) == {known.tenant({})} == {None}


def test_a_server_with_one_key_or_none_names_no_tenant():
    assert Keys(Settings()).tenant({"x-api-key": "any"}) == ""
    assert [Keys(Settings(api_key=ONE)).tenant({"x-api-key": key}) for key in (ONE, TWO)] == ["", None]


def test_a_settings_file_may_list_keys(tmp_path):
    (config := tmp_path / "ssd.toml").write_text('api-key = ["first", "second"]')
    assert parsed_settings(["serve", f"--config={config}"]).api_key == ("first", "second")
    config.write_text("api-key = []")
    with pytest.raises(StartupError, match="cannot be used"):
        parsed_settings(["serve", f"--config={config}"])


def test_the_door_follows_the_file_and_never_falls_open(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_READ_SECONDS", 0.01)
    file, draft = tmp_path / "keys", tmp_path / "draft"
    file.write_text(ONE)

    def open_to(text, told):
        draft.write_text(text or "")
        (file.unlink if text is None else lambda: draft.replace(file))()
        wait_until(lambda: told in door.log.read_text())
        asks = {key: wire.head("/v1/models", key_headers(key), "GET") for key in (ONE, TWO, None)}
        return [key for key, ask in asks.items() if wire.ask(door, "openai", ask)[0] == 200]

    with lone_door(api_key_file=str(file)) as door:
        assert open_to(f"{ONE}\n{TWO}", "is now 2") == [ONE, TWO]
        assert open_to(TWO, "is now 1") == [TWO]
        assert open_to(f"{ONE}\nalice", "stay as they were. Line 2") == [TWO]
        assert open_to(None, "stay as they were. Cannot read") == [TWO]
        assert open_to("", "is now 0") == []
    assert ONE not in door.log.read_text()

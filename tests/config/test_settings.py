import pytest

from triton_ssd.config.settings import load_settings
from triton_ssd.errors import StartupError

CLEAN = b'mode = "sd"\nmax-context = 512\ntarget-device = "cpu:0"\n'


def load(tmp_path, data, **flags):
    (tmp_path / "ssd.toml").write_bytes(data)
    return load_settings(tmp_path / "ssd.toml", flags)


def test_a_flag_wins_over_the_file(tmp_path):
    settings = load(tmp_path, CLEAN, mode="ar", max_context=None)
    assert settings.given() == {"mode": "ar", "max_context": 512, "target_device": "cpu:0"}


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"-", b"_"),
        b'# mine\n\nMode = "SD"\nmax-context = "512"\ntarget-device = " CPU:0 "',
    ],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, data):
    assert load(tmp_path, data) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"lookahed = 3", r"lookahed in .*ssd.toml is not a setting.\nDid you mean lookahead\?"),
        (b'model = "gpt2"', r"Did you mean target\?"),
        (b"max_model_len = 9", r"Did you mean max-context\?"),
        (b"lookahead = 0", r"lookahead in .* cannot be 0.\nUse 1..32"),
        (b"lookahead = true", "cannot be True"),
        (b'lookup-memory = "lots"', "could not parse value and unit"),
        (b'dtype = "int3"', r"Use auto\|int4\|int8"),
        (b'target-device = "gpu"', "such as cpu"),
        *((b'%s = "~no-slash"' % name, "start with ~/") for name in (b"target", b"draft", b"chat-template")),
        (b'api-key-file = "~keys.txt"', "start with ~/"),
        (b"mode = sd", "line 1"),
        (b"max-context = 8\nmax_context = 9", "max-context and max_context in .* are the same setting"),
        (b'[server]\nmode = "sd"', r"\[server\] in .* is not a setting.\nWrite settings under no heading"),
        (b"[target-engin-options]\na = 1", "Did you mean target-engine-options"),
        (b'--mode = "sd"', "Did you mean mode"),
        (CLEAN.decode().encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_file_names_the_key_or_the_line(tmp_path, data, message):
    with pytest.raises(StartupError, match=message):
        load(tmp_path, data)

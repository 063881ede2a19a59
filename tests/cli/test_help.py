import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support.commands import parsed_settings
from triton_ssd.bench.lineup import CONTROLS
from triton_ssd.bench.peers import PEERS
from triton_ssd.cli.main import COMMANDS, app, load_command
from triton_ssd.config.settings import flag_name
from triton_ssd.config.settings_schema import SECTIONS
from triton_ssd.errors import StartupError

SLOW = {"torch", "transformers", "numpy", "numba", "tritonclient", "grpc", "httpx", "huggingface_hub", "fastapi"}


def help_of(*command):
    result = CliRunner().invoke(app, [*command, "--help"], terminal_width=80)
    assert result.exit_code == 0
    return result.output


def imported_by_help(*command):
    """Time is noisy, but these are what it goes on."""
    python = [sys.executable, "-X", "importtime", "-m", "triton_ssd", *command, "--help"]
    log = subprocess.run(python, capture_output=True, text=True, check=True, timeout=60).stderr
    return set(re.findall(r"\| +(\w+)", log))


def test_the_list_of_commands_imports_none_of_them():
    assert imported_by_help() & {"typer", "pydantic", *SLOW} == {"typer"}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_imports_nothing_slow(name):
    assert imported_by_help(name) & {"pydantic", *SLOW} == {"pydantic"}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_listed_with_its_whole_first_line(name):
    first_line = help_of(name).split("\n\n")[1].strip()
    assert re.search(rf"^  {name} +{re.escape(first_line)}$", help_of(), re.MULTILINE)


def test_everyday_settings_come_before_the_others():
    headings = re.findall(r"^(\w.*):$", help_of("serve"), re.MULTILINE)
    assert headings[-len(SECTIONS) :] == [section.heading for section in SECTIONS]
    assert SECTIONS[0].heading == "Everyday settings"


def test_the_help_of_bench_names_every_peer_and_control():
    text = "".join(help_of("bench").partition(SECTIONS[0].heading)[0].split())
    assert [name for name in (*PEERS, *map(flag_name, CONTROLS)) if name not in text] == []


def test_a_misspelt_command_or_flag_suggests_the_right_one():
    assert "'serve'" in CliRunner().invoke(app, ["serv"]).output
    assert "--lookahead" in CliRunner().invoke(app, ["serve", "--lookahed=3"]).output


@pytest.mark.parametrize(("flag", "meant"), [("--model", "--target"), ("--max-model-len", "--max-context")])
def test_another_servers_flag_suggests_ours(flag, meant):
    assert re.findall(r"--[\w-]+", CliRunner().invoke(app, ["serve", f"{flag}=1"]).output)[-2:] == [flag, meant]


@pytest.mark.parametrize("name", COMMANDS)
def test_no_flag_of_any_command_drops_an_earlier_value(name):
    command = load_command(name)
    flags = [flag for flag in command.params if flag.opts[0].startswith("--") and not flag.multiple]
    flags = [flag for flag in flags if type(flag.default) is not int]
    repeats = [[flag.opts[0], *flag.secondary_opts] for flag in flags if flag.secondary_opts]
    repeats += [[flag.opts[0], "1", f"{flag.opts[-1]}=2"] for flag in flags if not flag.is_flag]
    assert len(repeats) > 20
    for arguments in repeats:
        with pytest.raises(Exception, match=f"^{arguments[0]}.* is given 2 times"):
            command.make_context(name, list(arguments))


def test_a_repeat_is_taken_where_nothing_is_lost():
    origins = "--allowed-origins=https://a.example,https://b.example", "--allowed-origins=https://c.example"
    settings = parsed_settings(["serve", "--verbose", "--verbose", *origins, "--", "--mode=a", "--mode=b"])
    assert settings.origins == [f"https://{name}.example" for name in "abc"]


def test_only_the_size_of_a_measurement_may_be_overridden():
    sizes = {flag.name for name in COMMANDS for flag in load_command(name).params if type(flag.default) is int}
    assert sizes == {"num_prompts", "max_tokens", "repeats", "clients"}
    assert load_command("bench").make_context("bench", ["--repeats=1", "--repeats=3"]).params["repeats"] == 3


def test_a_repeat_within_values_is_named():
    assert "token 5 is given twice" in CliRunner().invoke(app, ["chat", "--logit-bias=5=1", "--logit-bias=5=2"]).output
    with pytest.raises(StartupError, match="each name once"):
        parsed_settings(["serve", '--chat-template-kwargs={"a": 1, "a": 2}'])


def test_a_full_disk_gets_a_message_and_no_traceback():
    with Path("/dev/full").open("w") as full:
        python = [sys.executable, "-u", "-m", "triton_ssd", "--version"]
        done = subprocess.run(python, stdout=full, stderr=subprocess.PIPE, text=True, timeout=60)
    assert (done.returncode, done.stderr.splitlines()[0]) == (1, "error: Cannot write a file: No space left on device.")


def test_the_version_is_the_distributions():
    assert CliRunner().invoke(app, ["--version"]).output == f"triton-ssd {version('triton-ssd')}\n"

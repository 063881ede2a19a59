import re
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from triton_ssd.cli.main import COMMANDS, app
from triton_ssd.config.settings_schema import SECTIONS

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
    assert headings == ["Arguments", "Options", *(section.heading for section in SECTIONS)]
    assert headings[2] == "Everyday settings"


def test_a_misspelt_command_or_flag_suggests_the_right_one():
    assert "'serve'" in CliRunner().invoke(app, ["serv"]).output
    assert "--lookahead" in CliRunner().invoke(app, ["serve", "--lookahed=3"]).output


@pytest.mark.parametrize(("flag", "meant"), [("--model", "--target"), ("--max-model-len", "--max-context")])
def test_another_servers_flag_suggests_ours(flag, meant):
    assert re.findall(r"--[\w-]+", CliRunner().invoke(app, ["serve", f"{flag}=1"]).output)[-2:] == [flag, meant]


def test_the_version_is_the_distributions():
    assert CliRunner().invoke(app, ["--version"]).output == f"triton-ssd {version('triton-ssd')}\n"

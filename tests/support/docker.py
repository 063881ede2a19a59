"""Reads the files in docker/ as the programs that they are for would."""

import re
import shutil
from pathlib import Path

import pytest
from typer.main import get_command

from tests.support.monitoring import ROOT
from triton_ssd.cli.main import app
from triton_ssd.deploy.settings import Settings, load_settings

DOCKER = ROOT / "docker"
STOP_SECONDS = 15  # that `serve` may take after its drain


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)} on the PATH")


def instruction(image, name):
    """The arguments of the last one of its kind."""
    return re.findall(rf"^{name} (.*)", (DOCKER / f"{image}.Dockerfile").read_text(), re.MULTILINE)[-1]


def served_settings(arguments, folder=None):
    """As our own command line reads them. `folder` stands for /settings."""
    name, *flags = (argument.replace("/settings/", f"{folder}/") for argument in arguments)
    assert name == "serve"
    values = get_command(app).commands[name].make_context(name, flags).params
    file = values["config"] and Path(values["config"])
    return load_settings(file, {key: values[key] for key in Settings.model_fields if key in values})

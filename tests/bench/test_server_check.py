"""The server's part of `scripts/gpu-check`, on CPU devices."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "layers", ["full", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("sliding", "recurrent"))]
)
def test_the_whole_server_passes_on_random_weights(layers):
    command = [Path(__file__).parents[2] / "scripts" / "gpu-check", "server", "cpu", "--layers", layers]
    done = subprocess.run(
        command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert {line.split()[0] for line in done.stdout.splitlines()} == {"ok"}
    for subject in (
        "ssd over grpc",
        "auto over http",
        "a long prompt",
        "a grammar",
        "a cancel",
        "client 8",
        "the next",
    ):
        assert subject in done.stdout
    assert "a draft that is killed meanwhile: the same text" in done.stdout

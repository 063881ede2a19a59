"""Other projects' clients, each in an environment of its own. Run them with `scripts/test -m ecosystem`.

The coding agents need `npm`, `ip` and the right to `unshare` a network namespace. NVIDIA's scripts are in no package,
so those tests are skipped unless a variable names a clone of their repository in triton-inference-server:
TENSORRTLLM_BACKEND_CLONE, and TRITON_SERVER_CLONE, which also needs Python 3.12 and the libstdc++ of GCC 13.2.
"""

import os
import subprocess
import sys
import venv
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest

from tests.support.outside import MODEL, Environment
from tests.support.serving import Serve


@pytest.fixture(scope="session")
def environment(tmp_path_factory, pytestconfig):
    """Makes one with some requirements. uv does it in seconds, from a cache that outlasts the run."""
    installer = tmp_path_factory.mktemp("uv")
    venv.create(installer)
    pip = [sys.executable, "-m", "pip", "--python", installer / "bin/python"]
    subprocess.run([*pip, "install", "uv==0.13.15"], check=True)
    uv = [installer / "bin/uv", "--no-python-downloads", "--cache-dir", pytestconfig.cache.mkdir("uv")]

    @cache
    def make(*requirements, python=sys.executable):
        folder = tmp_path_factory.mktemp("environment")
        subprocess.run([*uv, "venv", "--python", python, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder / "bin/python", *requirements], check=True)
        return Environment(folder)

    return make


@pytest.fixture(scope="session")
def checkout():
    """The files of a revision, from the git clone that a variable names. These programs are in no package."""

    def unpack(variable, revision, path, folder):
        if variable not in os.environ:
            pytest.skip(f"needs a git clone in {variable}")
        archive = subprocess.check_output(["git", "-C", os.environ[variable], "archive", revision, path])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        return Path(folder, path)

    return unpack


@pytest.fixture(scope="session")
def server(tmp_path_factory, real):
    settings = {"target": real(MODEL).folder, "draft": "ngram", "mode": "sd", "max_context": 2048}
    settings["lookup_memory"] = 0  # A repeated request then streams in the same pieces, which LlamaIndex counts.
    with closing(Serve(tmp_path_factory.mktemp("serve"), **settings)) as serve:
        yield serve.wait_for("Ready")


@pytest.fixture(scope="session")
def answer(server):
    """The text that our own client gets."""
    with server.client() as client:
        yield lambda prompt, **options: client.generate(prompt, **options).text

import fcntl
import os
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download
from hypothesis import HealthCheck, settings
from transformers import dynamic_module_utils
from transformers.utils import logging as transformers_logging

from tests.support.gpu import HAS_GPU
from tests.support.hub import UNNEEDED, Hub
from tests.support.models import write_model, write_sibling
from tests.support.pipeline import decoder
from tests.support.vllm.engine import VLLM_PYTHON
from triton_ssd.checkpoints.hub import download, find_model

transformers_logging.disable_progress_bar()
# No test fails for being slow on a busy machine.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")


def pytest_addoption(parser):
    parser.addoption("--require-vllm", action="store_true", help="fail the tests of vLLM if it is not installed")


def is_worker(config):
    return hasattr(config, "workerinput")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory, pytestconfig):
    """Keeps caches and logs out of the user's folders.

    All runs and workers share the compiled kernels, in `.pytest_cache`. That is safe because a kernel's file is
    named after its sources, and is saved atomically. The workers of one run also share Model Analyzer, which
    is installed under a lock.
    """
    caches = tmp_path_factory.mktemp("cache")
    (caches / "triton-ssd").mkdir()
    (caches / "triton-ssd" / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"))
    if is_worker(pytestconfig):
        (tools := tmp_path_factory.getbasetemp().parent / "profiling").mkdir(exist_ok=True)
        (caches / "triton-ssd" / "profiling").symlink_to(tools)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)  # which would otherwise move with XDG_CACHE_HOME
        patch.setenv("XDG_CACHE_HOME", str(caches))
        # A process can have only one folder for the code of checkpoints, since it is imported as one package.
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(caches / "modules"))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels(private_caches, tiny, pytestconfig):
    """Parallel workers take turns here. Otherwise the first target and draft of each would compile the same kernels."""
    if is_worker(pytestconfig):
        with (pytestconfig.cache.mkdir("locks") / "kernels").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for dtype in ("float32", "int8"):
                decoder(tiny(), dtype=dtype)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("vllm") and not VLLM_PYTHON.exists():
        refuse = pytest.fail if item.config.getoption("require_vllm") else pytest.skip
        refuse("needs the environment that `scripts/setup vllm` makes")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, written once for each set of arguments."""

    @cache
    def folder(family="llama", seed=0, **overrides):
        return write_model(tmp_path_factory.mktemp(family), family, seed, **overrides)

    return folder


@pytest.fixture(scope="session", autouse=True)
def waiting_for_masks():
    """Engines in this process wait for every mask of a grammar, so that no round depends on the machine's load."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("triton_ssd.engines.local.engine.LEAST_PATIENCE_SECONDS", 600)
        yield


@pytest.fixture(scope="session")
def sibling(tmp_path_factory):
    return cache(lambda source, **options: write_sibling(source, tmp_path_factory.mktemp("sibling"), **options))


@pytest.fixture(scope="session")
def real():
    return cache(lambda name: download(find_model(name, None, with_tokenizer=True)))


@pytest.fixture
def hub(tmp_path, tiny):
    with Hub(tmp_path / "josé") as server:
        server.add("open/target", tiny())
        server.add("gated/draft", tiny(), extra_files=UNNEEDED)
        server.add("private/target", tiny(seed=1))
        server.add("private/target", tiny(shard_size="100KB"), revision="v2", extra_files=UNNEEDED)
        yield server
        server.shutdown()


@pytest.fixture
def local_hub(hub, monkeypatch):
    """The same hub for this process, whose client has long read its variables."""
    template = f"{hub.env['HF_ENDPOINT']}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    for name, value in {
        "ENDPOINT": hub.env["HF_ENDPOINT"],
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": hub.env["HF_HUB_CACHE"],
        "HF_HUB_OFFLINE": False,
        "HF_TOKEN_PATH": f"{hub.env['HF_HOME']}/token",
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # its copy, before 1.0
    for name in ("HF_TOKEN", "no_proxy"):
        monkeypatch.setenv(name, hub.env[name])
    return hub


@pytest.fixture
def command(tmp_path):
    """Starts `triton-ssd` with some arguments, and stops it after the test if it still runs."""
    from tests.support.commands import Command  # late: the engines' tests also run where the server cannot

    started = []

    def start(*arguments, env=None):
        started.append(Command(tmp_path, *arguments, env=env))
        return started[-1]

    yield start
    for each in started:
        each.close()


@pytest.fixture
def unhurried_draft(monkeypatch):
    """The target's outcome stops no draft, so a miss is a wrong guess and never a lost race."""
    folder = Path(__file__).parent / "support" / "unhurried"
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.syspath_prepend(folder)

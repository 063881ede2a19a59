from contextlib import closing

import pytest

from tests.support.serving import LONG_CONTEXT, ROOM, Serve, greedy
from tests.support.wire import bystanders


@pytest.fixture(scope="module")
def target(tiny):
    return tiny(**LONG_CONTEXT)


@pytest.fixture(scope="module")
def running(tmp_path_factory, target):
    """With a key, and under the usual soft limit on open files."""
    settings = {"target": target, "api_key": "secret", "max_sequences": 4, "open_files": (1024, 16384), **ROOM}
    with closing(Serve(tmp_path_factory.mktemp("door"), **settings)) as started:
        yield started.wait_for("Ready")
    started.assert_stopped_cleanly()


@pytest.fixture
def server(running, target):
    """Whatever a test sends, other clients get their own text meanwhile and afterwards."""
    with bystanders(running, greedy(target, 8)):
        yield running

from contextlib import ExitStack, closing

import pytest

from tests.support.serving import Serve


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts `triton-ssd serve`, and stops it after the file's tests if it still runs."""
    with ExitStack() as started:

        def serve(*extra, **settings):
            server = started.enter_context(closing(Serve(tmp_path_factory.mktemp("serve"), *extra, **settings)))
            return server.wait_for("Ready")

        yield serve

"""The script that vLLM's interpreter runs: it loads vLLM, and then makes one step for each message.

That interpreter does not have our package installed, so this file imports from it only after `_load_package`.
"""

import os
import sys
import traceback
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from multiprocessing.connection import Connection
from pathlib import Path


def _load_package() -> None:
    """The package's parent stays off the path, since it may be a site-packages with another torch and numpy."""
    spec = spec_from_file_location("triton_ssd", Path(__file__).parents[2] / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = package = module_from_spec(spec)
    spec.loader.exec_module(package)


def main(descriptor: int) -> None:
    """This never returns. When the session is over, a guard kills the process along with its workers."""
    from triton_ssd.engines.vllm.failures import Watchdog

    session = Connection(descriptor)
    # The session learns of our death as this closes, so no worker may hold it open.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=session.close)
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # vLLM would compile it to warm up, and our requests are greedy.
    watchdog = Watchdog()
    try:
        _serve(session, watchdog.note_loaded)
    except BaseException as error:
        traceback.print_exc()
        watchdog.fail(error)


def _serve(session: Connection, on_loaded: Callable[[], None]) -> None:
    # vLLM is imported only here, so that a broken installation is reported like any other failure.
    from triton_ssd.engines.vllm import survey
    from triton_ssd.engines.vllm.core import Core
    from triton_ssd.engines.vllm.messages import Start, Step

    while not isinstance(message := session.recv(), Start):
        session.send(survey.answer(message))
    core = Core(message)
    on_loaded()
    session.send(core.loaded)
    while True:
        if (stepped := core.step(Step.of(session.recv()))) is not None:
            session.send(stepped)


if "triton_ssd" not in sys.modules:  # A worker that vLLM spawns runs this file too, under another name.
    _load_package()

if __name__ in ("__main__", "__mp_main__"):
    from triton_ssd.engines.vllm.failures import note_workers_errors

    note_workers_errors()

if __name__ == "__main__":
    main(descriptor=int(sys.argv[1]))

"""How vLLM's processes tell why they failed: in files of their temporary folder, where the first to write one wins.

vLLM's own exception says only that some worker failed. And if a worker other than the first raises in a call, it goes
on, while the others wait for it for ever.
"""

import json
import logging
import multiprocessing
import os
import threading
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple, NoReturn

_DEATH, _ERROR = "death.json", "error.json"  # A worker's death makes the others raise, so it is the better cause.
_WORKERS_LOGGER = "vllm.v1.executor.multiproc_executor"  # vLLM logs every exception of a worker there.
_WORKER_PREFIX = "VllmWorker-"  # A worker's process has this name, followed by its rank.
_POLL_SECONDS = 0.1


class Failure(NamedTuple):
    cause: str
    exit_code: int | None = None


def read_failure(folder: str) -> Failure | None:
    for name in (_DEATH, _ERROR):
        with suppress(OSError):
            return Failure(*json.loads(Path(folder, name).read_bytes()))
    return None


def note_workers_errors() -> None:
    """Call this in each process before vLLM is imported. It adds a filter, since vLLM replaces the handlers."""

    def note(record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]):
            _write(_ERROR, Failure(f"{_worker(multiprocessing.current_process())} failed: {_describe(error)}"))
        return True

    logging.getLogger(_WORKERS_LOGGER).addFilter(note)


class Watchdog:
    """Ends the child as soon as a worker fails. That is how the session finds out, even while idle."""

    def __init__(self) -> None:
        self._is_loaded = False
        self._workers: list[BaseProcess] = []
        self._keep_workers()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def note_loaded(self) -> None:
        self._is_loaded = True

    def fail(self, error: BaseException) -> NoReturn:
        _write(_ERROR, Failure(f"vLLM failed: {_describe(error)}"))
        self._exit()

    def _keep_workers(self) -> None:
        """vLLM shows its workers only after a good load, and `multiprocessing` forgets one that has ended."""
        stock_start = BaseProcess.start

        def start(process: BaseProcess) -> None:
            stock_start(process)
            if process.name.startswith(_WORKER_PREFIX):
                self._workers.append(process)

        BaseProcess.start = start  # type: ignore[method-assign,assignment]

    def _watch(self) -> None:
        while not self._note_deaths() and not _file(_ERROR).exists():
            time.sleep(_POLL_SECONDS)
        self._exit()

    def _note_deaths(self) -> bool:
        """When a load fails in the child itself, vLLM first lets the workers exit, with 0."""
        for worker in self._workers:
            code = worker.exitcode
            if code or (code == 0 and self._is_loaded and not _file(_ERROR).exists()):
                _write(_DEATH, Failure(f"{_worker(worker)} died", code))
                return True
        return False

    def _exit(self) -> NoReturn:
        time.sleep(_POLL_SECONDS)  # for a traceback to reach the log, and for a worker that is dying to be seen dead
        self._note_deaths()
        os._exit(1)


def _worker(process: BaseProcess) -> str:
    return f"vLLM's worker {process.name.removeprefix(_WORKER_PREFIX)}"


def _describe(error: BaseException) -> str:
    root = error
    while root.__cause__:
        root = root.__cause__
    texts = [f"{type(each).__name__}: {each}".removesuffix(": ") for each in dict.fromkeys((error, root))]
    return ", from ".join(" ".join(text.split())[:400] for text in texts)


def _file(name: str) -> Path:
    return Path(os.environ["TMPDIR"], name)


def _write(name: str, failure: Failure) -> None:
    """A link appears whole or not at all, and never replaces a file."""
    own = _file(f"{name}.{threading.get_native_id()}")
    with suppress(OSError):
        own.write_text(json.dumps(failure))
        _file(name).hardlink_to(own)

"""What all of our Triton models do alike: read their settings, log, show signs of life, and explain a failed load."""

import gc
import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from triton_ssd.backend.files import as_file_name
from triton_ssd.backend.private_folder import PrivateFolder
from triton_ssd.config.context import choose_context, choose_dtypes, open_dtypes
from triton_ssd.config.memory import less_memory
from triton_ssd.config.settings import Settings, models_of
from triton_ssd.engines.choices import Dtype
from triton_ssd.errors import StartupError
from triton_ssd.processes.log_lines import MarkingFormatter
from triton_ssd.processes.shared_status import SharedStatus

_BEAT_SECONDS = 0.2
# The collector runs once so many objects have piled up. A round frees its own, but makes more than Python's 700.
_YOUNG_OBJECTS = 20_000
logger = logging.getLogger(__name__)


class Heartbeat:
    """Beats unless one call has lasted since the previous beat. So a long call is a hang, and a long queue is not."""

    def __init__(self, shared_status: SharedStatus, model: str, before_beat: Callable[[], None]) -> None:
        self._shared_status, self._model, self._before_beat = shared_status, model, before_beat
        self._calls: set[object] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    @contextmanager
    def working(self) -> Iterator[None]:
        call = object()
        self._calls.add(call)
        try:
            yield
        finally:
            self._calls.remove(call)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _beat(self) -> None:
        calls: set[object] = set()
        while not self._stopped.wait(_BEAT_SECONDS):
            self._before_beat()
            earlier, calls = calls, self._calls.copy()
            if not earlier & calls:
                self._shared_status.beat(self._model)


class TritonModel:
    holds_state = False

    def load(self, settings: Settings) -> None:
        """A subclass's part of `initialize`."""

    def unload(self) -> None:
        """A subclass's part of `finalize`."""

    def before_beat(self) -> None:
        """Called on the heartbeat's thread. For as long as it blocks, the model counts as stuck."""

    def initialize(self, args: dict[str, str]) -> None:
        name, config = args["model_name"], json.loads(args["model_config"])
        _log_to_triton(name)
        settings = Settings()
        try:
            self.shared_status, self.folder = SharedStatus.inherit(), PrivateFolder()
            if self.holds_state and sum(group["count"] for group in config["instance_group"]) > 1:
                raise StartupError(
                    f"{name} holds the state of sequences, so it cannot have several instances.", "Set count: 1."
                )
            settings = _read_settings(name, config)
            if name in models_of("dtype"):
                settings = self._with_dtypes(settings)
            if name in models_of("max_context"):
                settings = self._with_context(settings)
            self.load(settings)
        except Exception as error:
            logger.critical("%s", _explain(name, error, settings))  # `serve` shows this as the cause
            if hasattr(self, "folder"):  # No `finalize` follows a failed load.
                self.folder.leave()
            raise
        gc.collect()
        gc.freeze()  # A full collection would otherwise walk all that the libraries hold, and stall many rounds.
        gc.set_threshold(_YOUNG_OBJECTS)
        self.heartbeat = Heartbeat(self.shared_status, name, self.before_beat)

    def finalize(self) -> None:
        self.heartbeat.stop()
        self.unload()
        self.folder.leave()

    def _with_dtypes(self, settings: Settings) -> Settings:
        """`serve` names those that depend on the free memory. In an exported repository, the first model chooses."""
        if not (names := list(open_dtypes(settings))):
            return settings

        def choose() -> list[str]:
            chosen, sentences = choose_dtypes(settings)
            for sentence in sentences:
                logger.info("%s", sentence)
            return [getattr(chosen, name) for name in names]

        dtypes = self.folder.agree("-and-".join(names), choose)
        return settings.replace(**dict(zip(names, map(Dtype, dtypes), strict=True)))

    def _with_context(self, settings: Settings) -> Settings:
        """`serve` names the context. In an exported repository, the first model to load may have to choose it."""
        if settings.max_context:
            return settings

        def choose() -> list[int]:
            chosen, line = choose_context(self._with_dtypes(settings))
            logger.info("%s", line)
            return [cast(int, chosen.max_context), chosen.kv_memory or 0]

        tokens, kv_memory = self.folder.agree("context", choose)
        return settings.replace(max_context=tokens, kv_memory=kv_memory or None)


def _read_settings(model: str, config: dict[str, Any]) -> Settings:
    # Parameters in capitals, such as EXECUTION_ENV_PATH, are the Python backend's own.
    values = {key: value["string_value"] for key, value in config.get("parameters", {}).items() if not key.isupper()}
    settings = Settings.parse(values, f"{model}/config.pbtxt")
    paths = {name: getattr(settings, name) for name in ("target", "draft", "vllm_python")}
    return settings.replace(**{name: path and as_file_name(path) for name, path in paths.items()})


def _log_to_triton(model: str) -> None:
    stderr = open(2, "w", encoding="utf-8", errors="surrogateescape", closefd=False)  # noqa: SIM115
    handler = logging.StreamHandler(stderr)  # A stub's stderr is Triton's.
    handler.setFormatter(MarkingFormatter(model))
    package = logging.getLogger("triton_ssd")
    package.handlers, package.propagate = [handler], False
    package.setLevel(logging.INFO)


def _explain(model: str, error: Exception, settings: Settings) -> str:
    if isinstance(error, StartupError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    cause = f"{model} failed to load: {type(error).__name__}: {first_line:.300}"
    if isinstance(error, MemoryError) or "memory" in str(error).lower():
        return f"{cause}\n{less_memory(settings.dtype)}"
    return f"{cause}\nCheck that Transformers can load the model."

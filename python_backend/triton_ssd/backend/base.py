"""What all of our Triton models do alike: read their settings, log, show signs of life, and explain a failed load."""

import gc
import json
import logging

from triton_ssd.backend.files import as_file_name
from triton_ssd.backend.heartbeat import Heartbeat
from triton_ssd.backend.private_folder import PrivateFolder
from triton_ssd.deploy.logs import MarkingFormatter
from triton_ssd.deploy.settings import Settings
from triton_ssd.deploy.vitals import Vitals
from triton_ssd.errors import StartupError

logger = logging.getLogger(__name__)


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
        try:
            self.vitals, self.folder = Vitals.inherit(), PrivateFolder()
            if self.holds_state and sum(group["count"] for group in config["instance_group"]) > 1:
                raise StartupError(
                    f"{name} holds the state of sequences, so it cannot have several instances.", "Set count: 1."
                )
            values = {key: value["string_value"] for key, value in config.get("parameters", {}).items()}
            # Parameters in capitals, such as EXECUTION_ENV_PATH, are the Python backend's own.
            ours = {key: value for key, value in values.items() if not key.isupper()}
            settings = Settings.parse(ours, f"{name}/config.pbtxt")
            names = {"target": as_file_name(settings.target), "draft": settings.draft and as_file_name(settings.draft)}
            self.load(settings.model_copy(update=names))
        except Exception as error:
            logger.critical("%s", _explain(name, error))  # `serve` shows this as the cause
            if hasattr(self, "folder"):  # No `finalize` follows a failed load.
                self.folder.leave()
            raise
        gc.collect()
        gc.freeze()  # Or each full collection would walk all that the libraries hold, for as long as many rounds take.
        self.heartbeat = Heartbeat(self.vitals, name, self.before_beat)

    def finalize(self) -> None:
        self.heartbeat.stop()
        self.unload()
        self.folder.leave()


def _log_to_triton(model: str) -> None:
    stderr = open(2, "w", encoding="utf-8", errors="surrogateescape", closefd=False)  # noqa: SIM115
    handler = logging.StreamHandler(stderr)  # A stub's stderr is Triton's.
    handler.setFormatter(MarkingFormatter(model))
    package = logging.getLogger("triton_ssd")
    package.handlers, package.propagate = [handler], False
    package.setLevel(logging.INFO)


def _explain(model: str, error: Exception) -> str:
    if isinstance(error, StartupError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    cause = f"{model} failed to load: {type(error).__name__}: {first_line:.300}"
    if isinstance(error, MemoryError) or "memory" in str(error).lower():
        return f"{cause}\nFree some memory, or choose a smaller model or --max-context."
    return f"{cause}\nCheck that Transformers can load the model."

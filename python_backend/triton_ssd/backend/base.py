"""What all of our Triton models do alike: read their settings, log, show signs of life, and explain a failed load."""

import gc
import json
import logging
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.backend.files import as_file_name
from triton_ssd.backend.heartbeat import Heartbeat
from triton_ssd.deploy.logs import MarkingFormatter
from triton_ssd.deploy.settings import Settings
from triton_ssd.deploy.vitals import Vitals
from triton_ssd.errors import RequestError, StartupError, UnavailableError
from triton_ssd_client.errors import INVALID_TAG, UNAVAILABLE_TAG

logger = logging.getLogger(__name__)

# By name, since the stub adds TritonError to its module only after it has imported the model.
_CODES = {RequestError: "INVALID_ARG", UnavailableError: "UNAVAILABLE", Exception: "INTERNAL"}
_TAGS = {"INVALID_ARG": INVALID_TAG, "UNAVAILABLE": UNAVAILABLE_TAG, "INTERNAL": ""}


class TritonModel:
    holds_state = False

    def load(self, settings: Settings) -> None:
        """A subclass's part of `initialize`."""

    def before_beat(self) -> None:
        """Called on the heartbeat's thread. For as long as it blocks, the model counts as stuck."""

    def initialize(self, args: dict[str, str]) -> None:
        name, config = args["model_name"], json.loads(args["model_config"])
        _log_to_triton(name)
        try:
            self.vitals = Vitals.inherit()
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
            raise
        gc.collect()
        gc.freeze()  # Or each full collection would walk all that the libraries hold, for as long as many rounds take.
        self.heartbeat = Heartbeat(self.vitals, name, self.before_beat)

    def finalize(self) -> None:
        self.heartbeat.stop()


def error_response(error: Exception) -> Any:
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    message = str(error).encode(errors="replace").decode()  # TritonError raises on a lone surrogate.
    return pb_utils.InferenceResponse(
        error=pb_utils.TritonError(message + _TAGS[code], getattr(pb_utils.TritonError, code))
    )


def send(sender: Any, response: Any, last: bool) -> None:
    """The final flag rides on the last data: sent alone, it can arrive as an extra, empty message."""
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0)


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
    cause = f"{model} failed to load: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.300}"
    if isinstance(error, MemoryError) or "memory" in str(error).lower():
        return f"{cause}\nFree some memory, or choose a smaller model or --max-context."
    return f"{cause}\nCheck that Transformers can load the model."

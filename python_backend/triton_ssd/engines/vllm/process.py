"""The processes in vLLM's interpreter, none of which may outlive ours, and what a user can do when they fail."""

import logging
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import IO, Any

from triton_ssd.engines.choices import CAPABILITIES, EngineName
from triton_ssd.engines.external.link import send_plain
from triton_ssd.engines.vllm.environment import environment
from triton_ssd.engines.vllm.failures import Failure, read_failure
from triton_ssd.engines.vllm.installation import INSTALL
from triton_ssd.errors import StartupError
from triton_ssd.processes.exits import Exits
from triton_ssd.processes.guard import Guard

_LAUNCHER = Path(__file__).resolve().with_name("launcher.py")
_EXIT_SECONDS = 3  # for the child to find out what has failed, and to exit
_WATCH_SECONDS = 1
_SILENCE_SECONDS = 300  # A load that is silent for this long gets only a warning, since a kernel can take longer.
_LONGEST_LINE = 2**14

logger = logging.getLogger(__name__)
# A model marks its lines in the server's log, so none of vLLM's passes for ours or Triton's. At this level they stay
# off the terminal.
_output = logging.getLogger(f"{__package__}.output")
_output.setLevel(logging.DEBUG)

MORE_SHARED_MEMORY = "Give a container `--shm-size 4g`, or in Kubernetes an emptyDir of medium Memory at /dev/shm."
NEWER_DRIVER = "Upgrade NVIDIA's driver: CUDA 13 needs release 580 or later."
_ALTERNATIVE = f"--target-engine {CAPABILITIES[EngineName.VLLM].alternative}"
_FOR_ANY_LOAD = f"vLLM's own output is in the log. Check --target-engine-options, or try {_ALTERNATIVE}."

# These are by vLLM's words for the cause. The first that matches counts.
_REMEDIES = {
    "Insufficient space in /dev/shm|shared memory segment": MORE_SHARED_MEMORY,
    "FLASHINFER_NO_DOWNLOAD": "Install flashinfer-cubin in vLLM's environment, since the server downloads no kernels.",
    "driver.* (too old|insufficient)": NEWER_DRIVER,
    "available KV cache memory|No available memory for the cache|not enough GPU memory available": (
        "Raise --kv-memory if you have set it. Otherwise name more GPUs, or choose a smaller model."
    ),
    "out of memory|MemoryError|Free memory on device|allocate memory": (
        "Free some memory, set a lower --kv-memory or --max-context, name more GPUs, or choose a smaller model."
    ),
    "trust_remote_code|custom code|Weights only load failed": (
        "Choose a checkpoint in safetensors with no code of its own. If you trust its code, give --trust-remote-code."
    ),
    "ModuleNotFoundError|ImportError": INSTALL,
    "architectures .* (not supported|failed to be inspected)|not compatible with vLLM": (
        f"Choose a model that this vLLM runs, or try {_ALTERNATIVE}."
    ),
    "unexpected keyword argument|validation errors? for": f"Check --target-engine-options, or try {_ALTERNATIVE}.",
}


class ProcessGroup:
    """A command in vLLM's interpreter that sees only these GPUs, with all that it starts and its temporary files."""

    def __init__(self, python: Path, arguments: Sequence[str], gpus: tuple[int, ...], **options: Any) -> None:
        self._guard = Guard(tempfile.mkdtemp(prefix="triton-ssd-vllm-"))
        self.folder = self._guard.short_folder  # Only this user can enter it.
        try:
            self.leader = subprocess.Popen(
                [python, *arguments],
                env=environment(python, gpus, self.folder),
                stdin=subprocess.DEVNULL,
                # In our session, the kernel would hang up on a group with a stopped member when we die. That would
                # end the process that removes the shared memory.
                start_new_session=True,
                **options,
            )
        except OSError as error:
            self._guard.close()
            raise StartupError(f"Cannot run {python} as vLLM's interpreter: {error.strerror}.", INSTALL) from error
        self._guard.watch(self.leader.pid)

    def kill(self) -> None:
        """Returns at once. The processes hold nothing that needs saving, and an orderly end would take seconds."""
        self._guard.release()

    def stop(self) -> None:
        self._guard.close()
        self.leader.kill()  # in case somebody has killed the guard
        self.leader.wait()


class Child:
    """The process that runs `launcher`. Once it or one of its workers has failed, every call raises the same error."""

    def __init__(self, python: Path, gpus: tuple[int, ...]) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            arguments = [str(_LAUNCHER), str(theirs.fileno())]
            self._group = ProcessGroup(python, arguments, gpus, pass_fds=[theirs.fileno()], **output)
        self.folder = self._group.folder
        self._exits = Exits()
        self._lock = threading.Lock()
        self._failure: StartupError | None = None
        self._is_loading = self._is_stopped = False
        self._last_line = ""
        self._heard_at = time.monotonic()
        self._relay = threading.Thread(target=self._log, args=(self._group.leader.stdout,), name="vllm", daemon=True)
        self._relay.start()

    def prepare(self, message: object) -> Any:
        """Asks for one of the slow steps before serving, and returns the answer. Any failure comes with a remedy."""
        self._is_loading = True
        self.send(message)
        while not self.connection.poll(_WATCH_SECONDS):
            self._exits.watch()
            self._warn_of_silence()
        answer = self.receive()
        self._is_loading = False
        return answer

    def send(self, message: object) -> None:
        try:
            send_plain(self.connection, message)
        except OSError as error:
            raise self.failure() from error

    def receive(self) -> Any:
        try:
            return self.connection.recv()
        except (EOFError, OSError) as error:
            raise self.failure() from error

    def check(self) -> None:
        self._exits.watch()
        if self._failure or self._group.leader.poll() is not None:
            raise self.failure()

    def failure(self) -> StartupError:
        """The error, once the child or a worker has failed. The other processes are killed, to free the GPUs."""
        with self._lock:
            self._failure = self._failure or self._explain()
            return StartupError(self._failure.cause, self._failure.remedy)

    def close(self) -> None:
        self._is_stopped = True
        self._group.stop()
        self.connection.close()

    def _warn_of_silence(self) -> None:
        if time.monotonic() - self._heard_at > _SILENCE_SECONDS:
            self._heard_at = time.monotonic()
            logger.warning(
                "vLLM is still loading, and has said nothing for %d s. If it hangs on several GPUs, NCCL_DEBUG=INFO "
                "tells why. Its last line was: %.300s",
                _SILENCE_SECONDS,
                self._last_line,
            )

    def _explain(self) -> StartupError:
        with suppress(subprocess.TimeoutExpired):
            self._group.leader.wait(_EXIT_SECONDS)
        told = read_failure(self.folder)
        code = self._group.leader.poll()
        self._group.kill()
        failure = told or Failure("vLLM's process died" if code is not None else "vLLM stopped answering", code)
        ending = self._exits.explain(failure.exit_code)  # up to a sentence and a remedy
        cause = [f"{failure.cause.removesuffix('.')}.", *ending[:1]]
        if not told and code is not None and code > 0:  # It did not get as far as our code.
            self._relay.join(_EXIT_SECONDS)
            if self._last_line:
                cause.append(f"Its last line was: {self._last_line:.300}")
        remedy = "".join(ending[1:]) or known_remedy(" ".join(cause))
        return StartupError("\n".join(cause), remedy or (_FOR_ANY_LOAD if self._is_loading else ""))

    def _log(self, output: IO[bytes]) -> None:
        """Relays the output until `close`. After that, Python only complains of the shared memory that it removes."""
        with output:
            while data := output.readline(_LONGEST_LINE):
                if (line := data.decode(errors="replace").rstrip()) and not self._is_stopped:
                    if "resource_tracker" not in line:
                        self._last_line = line
                    self._heard_at = time.monotonic()
                    _output.debug("%s", line)


def known_remedy(cause: str) -> str:
    return next((remedy for words, remedy in _REMEDIES.items() if re.search(words, cause, re.IGNORECASE)), "")

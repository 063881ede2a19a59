"""Runs the real command, and notices whatever it leaves behind."""

import os
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from triton_ssd.cli.main import load_command
from triton_ssd.config.settings import Settings, flag_name, load_settings
from triton_ssd.serve.ports import PORTS, on_private_ports

TIMEOUT = 200
_CLEAN_UP_SECONDS = 20


def free_ports(names=PORTS):
    """Flags for ports that no other server has, so that a test never meets one."""
    settings = on_private_ports(Settings())
    return {flag_name(name): getattr(settings, name) for name in names}


def as_flags(values):
    return [f"--{name}={value}" for name, value in values.items()]


def unpadded(output):
    """With single spaces, so that a test does not depend on the width of a column."""
    return re.sub(" +", " ", output)


def parsed_settings(arguments):
    """As our own command line reads them. Raises if any flag is unknown or malformed."""
    name, *flags = arguments
    values = load_command(name).make_context(name, flags).params
    file = values["config"] and Path(values["config"])
    return load_settings(file, {key: values[key] for key in Settings.model_fields if key in values})


def _as_from_a_terminal(open_files):
    """Tests that a script has put in the background ignore SIGINT, and their children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)


class Command:
    def __init__(self, scratch, *arguments, env=None, open_files=None):
        """`open_files` is the soft and the hard limit."""
        self.temp = scratch / f"temp-{time.monotonic_ns()}"
        self.temp.mkdir()
        self._stderr = self.temp.with_suffix(".log")
        self._shared_memory = _orphaned_shared_memory()
        with self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "triton_ssd", *map(str, arguments)],
                env=os.environ | {"TMPDIR": str(self.temp), "COMMAND_UNDER_TEST": str(self.temp)} | (env or {}),
                cwd=scratch,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                preexec_fn=partial(_as_from_a_terminal, open_files),
            )

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def error(self):
        """The lines of the error message."""
        assert self.process.returncode != 0
        assert "Traceback" not in self.stderr
        return self.stderr[self.stderr.index("error: ") :].splitlines()

    def wait_for(self, text):
        wait_until(lambda: text in self.stderr or self.process.poll() is not None)
        assert text in self.stderr
        return self

    def finish(self, stdin=""):
        try:
            self.stdout = self.process.communicate(stdin.encode(), timeout=TIMEOUT)[0].decode()
        finally:
            self.process.terminate()
        return self

    def close(self):
        self.process.terminate()
        self.process.wait(60)

    def descendants(self):
        """Found by a mark in their environment, so orphans count too."""
        processes = psutil.process_iter(["environ", "cmdline"])
        return [each for each in processes if (each.info["environ"] or {}).get("COMMAND_UNDER_TEST") == str(self.temp)]

    def leftovers(self):
        if own := [*self.descendants(), *self.temp.glob("triton-ssd-*")]:
            return own
        # No process is left to remove this command's regions. So those that vanish were of another test's server,
        # whose Triton had died and whose supervisor had yet to clean up.
        regions = _orphaned_shared_memory() - self._shared_memory
        with suppress(AssertionError):
            wait_until(lambda: not any(map(Path.exists, regions)), _CLEAN_UP_SECONDS)
        return list(filter(Path.exists, regions))


def _orphaned_shared_memory():
    """Leaves out that of servers which are running, whoever started them."""
    regions = list(Path("/dev/shm").glob("triton_ssd_*"))  # Another test's server may start or end during the scan.
    running = " ".join(" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    return {region for region in regions if "_".join(region.name.split("_")[:3]) not in running and region.exists()}


def wait_until(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)

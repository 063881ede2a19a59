"""The target and the orchestrator of `gap.py`, which copies this text into their `model.py`.

Both note the times at which a round passes certain points. They use nothing that release 4d315a8 lacks.
"""

import time
from pathlib import Path
from types import SimpleNamespace

import triton_python_backend_utils as pb_utils

from triton_ssd.backend.callee import CalleeModel
from triton_ssd.backend.orchestrator import OrchestratorModel
from triton_ssd.engines.workers import TargetWorker
from triton_ssd.pipeline.batch import Batch
from triton_ssd.pipeline.verifier import Verifier
from triton_ssd.speculation.messages import KvUsage, Outcome, VerifyCall

QUIET_SECONDS = 0.1
stamps = []


def stamped(function, name):
    def call(*arguments, **named):
        stamps.append((time.monotonic(), f"{name} starts"))
        result = function(*arguments, **named)
        stamps.append((time.monotonic(), f"{name} ends"))
        return result

    return call


def save_stamps(folder):
    """Only once the rounds have paused, so that it holds none up."""
    if stamps and time.monotonic() - stamps[-1][0] > QUIET_SECONDS:
        with Path(folder, "stamps").open("a") as file:
            file.write("".join(f"{moment},{name}\n" for moment, name in stamps))
        stamps.clear()


class SleepingEngine:
    verifies_trees, pass_seconds = True, 0.0

    def __init__(self, seconds):
        self._seconds = seconds
        self.open = self.close = self.shutdown = lambda *arguments: None

    def usage(self):
        return KvUsage(2**20)

    def verify(self, proposals, draws):
        outcomes = dict.fromkeys(proposals, Outcome((1000,)))
        time.sleep(self._seconds)
        self.pass_seconds += self._seconds
        return outcomes


class Target(CalleeModel):
    call_type = VerifyCall
    execute = stamped(CalleeModel.execute, "execute")

    def load(self, settings):
        self.engine = SleepingEngine(self.seconds)
        self.engine.verify = stamped(self.engine.verify, "pass")
        self.worker = TargetWorker(self.engine)

    def before_beat(self):
        save_stamps(self.scratch)


class Orchestrator(OrchestratorModel):
    def load(self, settings):
        request = pb_utils.InferenceRequest
        pb_utils.InferenceRequest = lambda **named: SimpleNamespace(exec=stamped(request(**named).exec, "BLS"))
        Batch.choose, Verifier.verify = stamped(Batch.choose, "round"), stamped(Verifier.verify, "sending")
        super().load(settings)

    def before_beat(self):
        super().before_beat()
        save_stamps(self.scratch)

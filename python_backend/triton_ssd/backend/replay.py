"""The models of a simulation, which all go by its clock. Only `bench --simulate` puts them in a repository."""

import asyncio
from dataclasses import replace
from pathlib import Path

import msgspec

from triton_ssd.backend.callee import CalleeModel
from triton_ssd.backend.files import fetch
from triton_ssd.backend.orchestrator import OrchestratorModel
from triton_ssd.config.plans import plan_draft, plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.replay.answers import load_answers
from triton_ssd.engines.replay.clock import PausingClock
from triton_ssd.engines.replay.engines import ReplayDraft, ReplayTarget
from triton_ssd.engines.replay.recording import Simulation
from triton_ssd.engines.workers import DraftWorker, TargetWorker
from triton_ssd.speculation.messages import DraftCall, VerifyCall


class _Simulated:
    """The `model.py` that `bench/simulation.py` writes names both files."""

    simulation_file: Path
    clock_file: Path

    def simulation(self) -> Simulation:
        return msgspec.msgpack.decode(self.simulation_file.read_bytes(), type=Simulation)

    def clock(self) -> PausingClock:
        return PausingClock.open(self.clock_file)


class ReplayOrchestratorModel(_Simulated, OrchestratorModel):
    def load(self, settings: Settings) -> None:
        """Timers run on during a pause, and the real draft may take minutes to read a wave of long prompts."""
        timeouts = dict.fromkeys(("draft_timeout", "target_timeout"), settings.request_timeout)
        super().load(settings.replace(**timeouts))

    def new_loop(self) -> asyncio.AbstractEventLoop:
        loop = super().new_loop()
        loop.time = self.clock().now  # type: ignore[method-assign]
        return loop


class ReplayTargetModel(_Simulated, CalleeModel):
    call_type = VerifyCall

    def load(self, settings: Settings) -> None:
        self.engine = engine = ReplayTarget(self.simulation(), plan_target(settings).capacity.kv_tokens, self.clock())
        self.worker = TargetWorker(engine)


class ReplayDraftModel(_Simulated, CalleeModel):
    call_type = DraftCall

    def load(self, settings: Settings) -> None:
        plan = plan_draft(settings)
        assert plan is not None  # or the repository would have no draft
        answers = load_answers(replace(plan, checkpoint=fetch(plan.checkpoint)))
        self.engine = engine = ReplayDraft(self.simulation(), plan.capacity.kv_tokens, self.clock(), answers)
        self.worker = DraftWorker(engine, self.folder.stop_flag)

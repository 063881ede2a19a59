"""The `target` and `draft` models of a simulation. Only `bench --simulate` puts them in a repository."""

from pathlib import Path

from triton_ssd.backend.callee import CalleeModel
from triton_ssd.backend.messages import unpack
from triton_ssd.config.plans import plan_draft, plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.replay import ReplayDraft, ReplayTarget, Simulation
from triton_ssd.engines.workers import DraftWorker, TargetWorker
from triton_ssd.speculation.messages import DraftCall, VerifyCall


class ReplayTargetModel(CalleeModel):
    call_type = VerifyCall
    file: Path

    def load(self, settings: Settings) -> None:
        simulation = unpack(self.file.read_bytes(), Simulation)
        self.engine = engine = ReplayTarget(simulation, plan_target(settings).capacity.kv_tokens)
        self.worker = TargetWorker(engine)


class ReplayDraftModel(CalleeModel):
    call_type = DraftCall
    file: Path

    def load(self, settings: Settings) -> None:
        simulation, plan = unpack(self.file.read_bytes(), Simulation), plan_draft(settings)
        assert plan is not None  # or the repository would have no draft
        self.engine = engine = ReplayDraft(simulation, plan.capacity.kv_tokens)
        self.worker = DraftWorker(engine, self.folder.stop_flag)

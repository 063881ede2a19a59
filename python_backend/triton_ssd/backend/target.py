"""The `target` model."""

from triton_ssd.backend.callee import CalleeModel
from triton_ssd.config.drafts import check_pair
from triton_ssd.config.plans import plan_target
from triton_ssd.config.settings import Settings
from triton_ssd.engines.interface import TargetEngine
from triton_ssd.engines.loading import load_target
from triton_ssd.engines.workers import TargetWorker
from triton_ssd.errors import StartupError
from triton_ssd.speculation.messages import VerifyCall


class TargetModel(CalleeModel):
    call_type = VerifyCall
    engine: TargetEngine

    def load(self, settings: Settings) -> None:
        check_pair(settings)
        self.engine = load_target(self.prepare(plan_target(settings, self.free_memory)))
        self.worker = TargetWorker(self.engine)

    def before_beat(self) -> None:
        try:
            self.engine.check()
        except StartupError as error:
            self.shared_status.target_failure.set(str(error))

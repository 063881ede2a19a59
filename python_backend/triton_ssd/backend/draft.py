"""The `draft` model."""

from triton_ssd.backend.callee import CalleeModel
from triton_ssd.config.drafts import check_pair
from triton_ssd.config.plans import plan_draft
from triton_ssd.config.settings import Settings
from triton_ssd.engines.interface import DraftEngine
from triton_ssd.engines.loading import load_draft
from triton_ssd.engines.workers import DraftWorker
from triton_ssd.errors import StartupError
from triton_ssd.speculation.messages import DraftCall


class DraftModel(CalleeModel):
    call_type = DraftCall
    engine: DraftEngine

    def load(self, settings: Settings) -> None:
        check_pair(settings)
        if (plan := plan_draft(settings, self.free_memory)) is None:
            raise StartupError("The ngram draft needs no model.", "Remove draft/ from the model repository.")
        self.engine = load_draft(self.prepare(plan))
        self.worker = DraftWorker(self.engine, self.folder.stop_flag)

from triton_ssd.backend.orchestrator import OrchestratorModel


class TritonPythonModel(OrchestratorModel):
    pass

from triton_ssd.backend.draft import DraftModel


class TritonPythonModel(DraftModel):
    pass

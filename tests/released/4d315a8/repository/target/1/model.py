from triton_ssd.backend.target import TargetModel


class TritonPythonModel(TargetModel):
    pass

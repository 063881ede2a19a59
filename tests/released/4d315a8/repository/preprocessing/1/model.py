from triton_ssd.backend.preprocessing import PreprocessingModel


class TritonPythonModel(PreprocessingModel):
    pass

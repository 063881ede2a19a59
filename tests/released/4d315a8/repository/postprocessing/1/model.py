from triton_ssd.backend.postprocessing import PostprocessingModel


class TritonPythonModel(PostprocessingModel):
    pass

"""Only a worker imports this, and with it packages that `import tensorrt_llm` does without."""

import llguidance  # noqa: F401 (for its own guided decoding, which we leave off)
import tensorrt_llm.serve.responses_utils  # noqa: F401
from tensorrt_llm._torch.pyexecutor.model_engine import PyTorchModelEngine
from tensorrt_llm._torch.pyexecutor.model_loader import load_model
from tensorrt_llm._torch.pyexecutor.py_executor import PyExecutor


def create_py_executor(args, communicator, requests, respond):
    engine = PyTorchModelEngine(args, communicator.rank, load_model(args.model))
    return PyExecutor(args, engine, communicator, requests, respond)

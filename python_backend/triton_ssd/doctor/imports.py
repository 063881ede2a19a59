"""Run as a program, imports all that a server on TensorRT-LLM would. It is the last step of the GPU image's build."""

import pkgutil
import sys
from importlib import import_module

import triton_ssd
from triton_ssd.engines.trtllm.environment import import_trtllm
from triton_ssd.errors import StartupError

_STUB_API = "triton_python_backend_utils"  # which exists only inside Triton


def import_everything() -> None:
    import_trtllm(gpus=(0,))
    for module in pkgutil.walk_packages(triton_ssd.__path__, "triton_ssd."):
        try:
            import_module(module.name)
        except ModuleNotFoundError as error:
            if error.name != _STUB_API:
                raise


if __name__ == "__main__":
    try:
        import_everything()
    except StartupError as error:
        if not isinstance(error.__cause__, RuntimeError):  # That is how torch misses a GPU, and a build has none.
            sys.exit(f"error: {error.cause}")
        print(f"warning: {error.cause}\nRun `triton-ssd doctor --quick` where there is a GPU.", file=sys.stderr)

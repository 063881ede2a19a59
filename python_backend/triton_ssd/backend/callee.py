"""Both ends of a BLS call from the orchestrator to the draft or the target."""

import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from triton_ssd.api.tensors import CALL, INNER_MODEL, REPLY
from triton_ssd.backend.base import TritonModel
from triton_ssd.backend.files import fetch
from triton_ssd.backend.messages import error_response
from triton_ssd.backend.private_folder import SECRET_BYTES
from triton_ssd.config.memory import free_gpu_memory
from triton_ssd.engines.interface import Engine
from triton_ssd.engines.planning.devices import confine_process
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.errors import GenerationError, RequestError, StartupError
from triton_ssd.pipeline.rpc import ThreadCallee

logger = logging.getLogger(__name__)

Reply = TypeVar("Reply")


def bls_callee(model: str, reply_type: type[Reply], secret: bytes) -> ThreadCallee[object, Reply]:
    """Triton's own `async_exec` is the same blocking call, but on a small pool that all callees would share."""

    def call_model(call: object) -> Reply:
        inputs = [_packed_tensor(CALL, call, prefix=secret)]
        response = pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=[REPLY]).exec()
        if response.has_error():
            raise GenerationError(f"{model}: {response.error().message()}")
        data = pb_utils.get_output_tensor_by_name(response, REPLY).as_numpy().tobytes()
        return msgspec.msgpack.decode(data, type=reply_type)

    return ThreadCallee(model, call_model)


def _packed_tensor(name: str, message: object, prefix: bytes = b"") -> Any:
    return pb_utils.Tensor(name, np.frombuffer(prefix + msgspec.msgpack.encode(message), np.uint8))


class CalleeModel(TritonModel):
    """A subclass's `load` sets `engine` and `worker`."""

    holds_state = True
    call_type: type
    engine: Engine
    worker: Callable[[Any], object]

    @staticmethod
    def prepare(plan: EnginePlan) -> EnginePlan:
        """Move this process to the plan's cores, and fetch its files."""
        cores = plan.placement.cores
        confine_process(cores.affinity(*cores.all))
        return replace(plan, checkpoint=fetch(plan.checkpoint))

    def free_memory(self, gpus: Sequence[int]) -> list[int]:
        """The memory that was free before either model loaded, since the two load at the same time."""
        return self.folder.agree(f"free-on-{'-'.join(map(str, gpus))}", lambda: free_gpu_memory(gpus))

    def execute(self, requests: list[Any]) -> list[Any]:
        with self.heartbeat.working():
            return [self._answer(request) for request in requests]

    def unload(self) -> None:
        self.engine.shutdown()

    def _answer(self, request: Any) -> Any:
        data = pb_utils.get_input_tensor_by_name(request, CALL).as_numpy()
        if not secrets.compare_digest(data[:SECRET_BYTES].tobytes(), self.folder.secret):
            return error_response(RequestError(INNER_MODEL))
        try:
            reply = self.worker(msgspec.msgpack.decode(data[SECRET_BYTES:].tobytes(), type=self.call_type))
        except StartupError as error:  # A process of the engine has failed.
            self.before_beat()  # `serve` must learn the cause from here first, since the orchestrator knows less.
            return error_response(GenerationError(" ".join(error.cause.splitlines())))
        except Exception as error:
            logger.exception("a call failed")
            return error_response(error)
        return pb_utils.InferenceResponse([_packed_tensor(REPLY, reply)])

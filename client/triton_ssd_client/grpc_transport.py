"""gRPC. Each request has a stream of its own, so that leaving one early cancels no other."""

from array import array
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triton_ssd_client.conversion import Tensors
from triton_ssd_client.errors import InvalidRequestError, ServerError, TooLongError, UnavailableError, from_message
from triton_ssd_client.keys import key_headers
from triton_ssd_client.schema import INPUTS
from triton_ssd_client.tensors import CONTENTS, MODEL

_TYPECODES = {"INT32": "i", "FP32": "f"}
_ERRORS = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: TooLongError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: UnavailableError,
}


class _Channel:
    _api: Any  # grpc, or its twin for asyncio

    def __init__(self, address: str, secure: bool, use_proxy: bool, timeout: float, api_key: str | None) -> None:
        # A long answer with logprobs is over gRPC's default of 4 MB.
        options = [("grpc.enable_http_proxy", int(use_proxy)), ("grpc.max_receive_message_length", -1)]
        if secure:
            self._channel = self._api.secure_channel(address, grpc.ssl_channel_credentials(), options)
        else:
            self._channel = self._api.insecure_channel(address, options)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._options = {"timeout": timeout, "metadata": tuple(key_headers(api_key, grpc=True).items())}


class GrpcTransport(_Channel):
    _api = grpc

    def infer(self, inputs: Tensors) -> Generator[Tensors, None, None]:
        call = self._stub.ModelStreamInfer(iter([request_message(inputs)]), **self._options)
        with _translated_errors(call):
            yield from map(response_outputs, call)

    def parameters(self, model: str) -> dict[str, str]:
        with _translated_errors():
            return _parameters(self._stub.ModelConfig(service_pb2.ModelConfigRequest(name=model), **self._options))

    def close(self) -> None:
        self._channel.close()


class AsyncGrpcTransport(_Channel):
    _api = grpc.aio

    async def infer(self, inputs: Tensors) -> AsyncGenerator[Tensors, None]:
        call = self._stub.ModelStreamInfer(iter([request_message(inputs)]), **self._options)
        with _translated_errors(call):
            async for response in call:
                yield response_outputs(response)

    async def parameters(self, model: str) -> dict[str, str]:
        request = service_pb2.ModelConfigRequest(name=model)
        with _translated_errors():
            return _parameters(await self._stub.ModelConfig(request, **self._options))

    async def close(self) -> None:
        await self._channel.close()


def request_message(inputs: Tensors) -> Any:
    request = service_pb2.ModelInferRequest(model_name=MODEL)
    for name, values in inputs.items():
        datatype = INPUTS[name].datatype
        tensor = request.inputs.add(name=name, datatype=datatype, shape=[1, len(values)])
        getattr(tensor.contents, CONTENTS[datatype]).extend(map(str.encode, values) if datatype == "BYTES" else values)
    return request


def response_outputs(response: Any) -> Tensors:
    if response.error_message:
        raise from_message(response.error_message)
    tensors = zip(response.infer_response.outputs, response.infer_response.raw_output_contents, strict=True)
    return {tensor.name: _values(tensor.datatype, raw) for tensor, raw in tensors}


def _values(datatype: str, raw: bytes) -> list[Any]:
    """Each output of text holds one string, after its length."""
    return [raw[4:].decode()] if datatype == "BYTES" else array(_TYPECODES[datatype], raw).tolist()


def _parameters(response: Any) -> dict[str, str]:
    return {name: value.string_value for name, value in response.config.parameters.items()}


@contextmanager
def _translated_errors(call: Any = None) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _ERRORS.get(error.code(), ServerError)((error.details() or "").removeprefix("SERVER: ")) from error
    finally:
        if call is not None:
            call.cancel()  # does nothing to a call that has ended

"""From a checked body to the tensors of its requests, with no server."""

import pytest

from tests.support.histories import ASK, TOOLS
from triton_ssd.serve.gateway.completions.bodies import ChatBody, CompletionBody
from triton_ssd.serve.gateway.errors import ApiError
from triton_ssd.serve.gateway.generation import infer_request
from triton_ssd_client import InvalidRequestError
from triton_ssd_client.conversion import to_inputs
from triton_ssd_client.grpc_transport import request_message

OWN = {"top_p": 0.7, "stop": "é", "stop_token_ids": [], "logit_bias": {"1": 2}, "n": 2, "seed": 2**64 - 1}


def tensors(request):
    return {tensor.name: tensor for tensor in request.inputs}


@pytest.mark.parametrize(
    "body",
    [
        ChatBody.of({"messages": [ASK], "tools": TOOLS, **OWN}),
        CompletionBody.of({"prompt": ["a", ""], "echo": True, "logprobs": 0, **OWN}),
        CompletionBody.of({"prompt": [[0, 1], [2]], "guided_choice": ["a"], **OWN}),
    ],
    ids=["chat", "texts", "ids"],
)
def test_each_request_has_the_tensors_that_the_client_would_send(body):
    generation = body.generation()
    shared = infer_request(generation.inputs | {"stream": True})
    expected = [
        tensors(request_message(to_inputs(*prompt.values(), generation.inputs | {"seed": seed}, stream=True)))
        for prompt in generation.prompts
        for seed in generation.seeds
    ]
    made = [tensors(infer_request(generation.own_inputs(index), shared)) for index in range(len(generation))]
    assert made == expected


@pytest.mark.parametrize(
    ("name", "value"), [("top_k", 2**31), ("top_p", 1e39), ("stop_token_ids", [2**40]), ("allowed_token_ids", [])]
)
def test_what_no_tensor_can_hold_is_refused_by_name(name, value):
    with pytest.raises((ApiError, InvalidRequestError), match=f"^{name}: expected"):
        infer_request(CompletionBody.of({"prompt": "a", name: value}).generation().inputs)

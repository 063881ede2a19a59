"""LiteLLM, LlamaIndex and LangChain."""

import re

import pytest

from tests.docs.markdown import ROOT, examples
from tests.support.outside import COUNT

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(900)]

PACKAGES = {
    "litellm": "litellm==1.114.2",
    "llama_index": "llama-index-llms-nvidia-triton==0.6.0",
    "langchain_openai": "langchain-openai==1.8.11",
}
CHAT = [{"role": "user", "content": COUNT}]


def address(server, port):
    return f"127.0.0.1:{server.ports[port]}"


def test_litellm(environment, server, answer):
    sampling = {"temperature": 1.5, "top_p": 0.875, "seed": 1}
    found = environment(PACKAGES["litellm"]).evaluate(f"""
        import asyncio, litellm
        base = "{server.url("http")}/v2/models/ensemble/generate"
        call = dict(model="triton/ensemble", api_base=base, messages={CHAT}, timeout=200)

        def text(**options):
            try:
                return litellm.completion(**call, **options).choices[0].message.content
            except litellm.BadRequestError as error:
                return str(error)

        found["whole"], found["new name"] = text(max_tokens=8), text(max_completion_tokens=8)
        found["async"] = asyncio.run(litellm.acompletion(**call, max_tokens=8)).choices[0].message.content
        pieces = litellm.completion(**call, max_tokens=8, stream=True)
        found["streamed"] = "".join(piece.choices[0].delta.content or "" for piece in pieces)
        found["stopped"] = text(stop_words=["6"])
        found["sampled"] = text(max_tokens=8, **{sampling}, allowed_openai_params={list(sampling)})
        found["unlisted"], found["refused"] = text(temperature=1), text(beam_width=2)
        gateway = dict(model="openai/any", api_base="{server.url("openai")}/v1", api_key="none", max_tokens=8)
        found["gateway"] = litellm.completion(**call | gateway, temperature=0).choices[0].message.content
    """)
    assert {found[way] for way in ("whole", "new name", "async", "streamed")} == {answer(COUNT, max_tokens=8)}
    assert found["stopped"] == answer(COUNT, stop_words="6") == " 4, 5, "
    assert found["sampled"] == answer(COUNT, max_tokens=8, **sampling) != found["whole"]
    assert "triton does not support parameters: ['temperature']" in found["unlisted"]
    assert "beam_width: expected 1, not 2" in found["refused"]
    assert found["gateway"] == answer(CHAT, max_tokens=8)


def test_llama_index(environment, server, answer):
    found = environment(PACKAGES["llama_index"]).evaluate(f"""
        from functools import partial
        from llama_index.core.llms import ChatMessage
        from llama_index.llms.nvidia_triton import NvidiaTriton
        from tritonclient.utils import InferenceServerException

        model = partial(NvidiaTriton, server_url="{address(server, "grpc")}", tokens=8)
        llm, chat = model(reuse_client=True, triton_load_model_call=True), [ChatMessage(content="Hello")]
        found["whole"] = llm.complete({COUNT!r}).text
        found["streamed"] = "".join(piece.delta for piece in llm.stream_complete({COUNT!r}))
        found["chat"] = llm.chat(chat).message.content
        found["streamed chat"] = "".join(piece.delta for piece in llm.stream_chat(chat))
        found["sampled"] = model(top_k=50, top_p=1).complete("Once").text
        try:
            model(beam_width=2).complete("a")
        except InferenceServerException as error:
            found["refused"] = str(error)
    """)

    def as_it_reads(prompt, **options):
        """It drops the last response if there are as many as `tokens`."""
        with server.client() as client:
            return "".join([piece.text for piece in client.stream(prompt, max_tokens=8, **options)][:7])

    assert found["whole"] == found["streamed"] == as_it_reads(COUNT)
    assert found["chat"] == found["streamed chat"] == as_it_reads("user: Hello\nassistant: ")
    assert found["sampled"] == as_it_reads("Once", top_k=50, seed=0) != as_it_reads("Once")
    assert "beam_width: expected 1, not 2" in found["refused"]
    assert answer(COUNT, max_tokens=2) == " 4"  # after the stop requests with which it ends each call


def test_langchain_works_on_the_openai_endpoint(environment, server, answer):
    found = environment(PACKAGES["langchain_openai"]).evaluate(f"""
        from langchain_openai import ChatOpenAI, OpenAI
        from pydantic import BaseModel

        class Verdict(BaseModel):
            correct: bool

        options = dict(base_url="{server.url("openai")}/v1", api_key="none", model="any", temperature=0)
        chat = ChatOpenAI(**options, max_tokens=8)
        found["whole"] = chat.invoke({COUNT!r}).content
        found["streamed"] = "".join(piece.content for piece in chat.stream({COUNT!r}))
        found["plain"] = OpenAI(**options, max_tokens=8).invoke({COUNT!r})
        judge = ChatOpenAI(**options, max_tokens=64).with_structured_output(Verdict)
        found["structured"] = judge.invoke("Is 1 + 1 = 2?").correct
    """)
    assert found["whole"] == found["streamed"] == answer(CHAT, max_tokens=8)
    assert found["plain"] == answer(COUNT, max_tokens=8)
    assert isinstance(found["structured"], bool)


def test_langchains_own_connector_is_refused_for_its_types(environment, server):
    found = environment("langchain-nvidia-trt==0.0.1rc0", "langchain-core==0.1.53").evaluate(f"""
        from langchain_nvidia_trt.llms import TritonTensorRTLLM

        llm = TritonTensorRTLLM(server_url="{address(server, "grpc")}", model_name="ensemble")
        try:
            llm.invoke("a")
        except TypeError as error:  # It adds the server's refusal to its text.
            while (frame := error.__traceback__).tb_next:
                error.__traceback__ = frame.tb_next
            found["refusal"] = str(frame.tb_frame.f_locals["token"])
        llm.client.stop_stream()
    """)
    assert re.search("expected the datatype INT32, not 'UINT32'", found["refusal"])


@pytest.mark.parametrize("package", PACKAGES)
def test_the_manuals_example_runs(environment, server, package):
    (example,) = (block for block in examples(ROOT / "docs/clients.md", "python") if package in block)
    for usual, port in {8000: "http", 8001: "grpc", 9000: "openai"}.items():
        example = example.replace(f"localhost:{usual}", address(server, port))
    assert environment(PACKAGES[package]).run("python", "-c", example).strip()

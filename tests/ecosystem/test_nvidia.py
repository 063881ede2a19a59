"""The stock ensemble's scripts, genai-perf and Triton's OpenAI frontend."""

import json
import subprocess
import sys
from contextlib import suppress
from functools import partial

import httpx
import openai
import pytest

from tests.support.commands import TIMEOUT, free_ports, wait_until
from tests.support.outside import COUNT, MODEL
from tests.support.serving import HTTP
from triton_ssd.config.repository import write_repository
from triton_ssd.config.settings import Settings
from triton_ssd.serve.triton.runtime import find_runtime

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(900)]

# The frontend has no flag for the backends' folder, and looks for them in NVIDIA's image.
FRONTEND = """
import runpy, sys, tritonserver
class Server(tritonserver.Server):
    def __init__(self, **options):
        super().__init__(backend_directory="backends", **options)
tritonserver.Server = Server
sys.path.insert(0, "python/openai/openai_frontend")
runpy.run_module("main", run_name="__main__")
"""


@pytest.fixture
def stock_script(checkout, server, tmp_path):
    def run(release, *flags):
        path = "inflight_batcher_llm/client/end_to_end_grpc_client.py"
        script = checkout("TENSORRTLLM_BACKEND_CLONE", release, path, tmp_path)
        fixed = ["--url", f"127.0.0.1:{server.ports['grpc']}", "--prompt", COUNT, "-o", "8", "--temperature", "0"]
        return subprocess.check_output([sys.executable, script, *fixed, *flags], text=True, timeout=TIMEOUT)

    return run


@pytest.mark.parametrize("flags", [[], ["--streaming"]], ids=["whole", "streamed"])
@pytest.mark.parametrize("release", ["v0.7.1", "v0.9.0", "v0.12.0", "v0.16.0", "v0.19.0"])
def test_a_stock_script_gets_the_text(stock_script, answer, release, flags):
    assert answer(COUNT, max_tokens=8) in stock_script(release, *flags).splitlines()[-1]


def test_a_stock_scripts_flags_work_or_are_refused_by_name(stock_script, answer):
    run = partial(stock_script, "v0.19.0")
    checked = ["--check-outputs", "--expected-outputs", json.dumps([answer(COUNT, max_tokens=8)])]
    for flags in ([], ["--streaming"], ["--exclude-input-in-output"], ["-n", "1", "--pad-id", "2", "--end-id", "2"]):
        run(*checked, *flags)
    assert "output_log_probs.shape: (1, 1, 8)" in run("--return-log-probs")
    assert run("--stop-words", "6") == f"0: {COUNT} 4, 5, \n"
    assert " 4" not in run("--bad-words", "4") + run("--embedding-bias-words", "4", "--embedding-bias-weights", "-99")
    assert run("--guided-decoding-guide-type", "json", "--end-id", "2").startswith(f"0: {COUNT}{{")
    assert "beam_width: expected 1, not 2" in run("--beam-width", "2")
    assert "unexpected inference output 'context_logits'" in run("--return-context-logits")
    assert "lora_task_id: no such input" in run("--lora-task-id", "1")


@pytest.mark.parametrize(
    ("port", "flags"),
    [
        ("grpc", "--backend tensorrtllm --streaming --output-tokens-mean-deterministic"),
        ("grpc", "--backend tensorrtllm --output-tokens-mean-deterministic"),
        ("grpc", "--backend vllm --streaming --output-tokens-mean-deterministic"),
        ("http", "--endpoint-type generate --extra-inputs min_length:6"),
        ("http", "--endpoint-type generate --endpoint v2/models/ensemble/generate_stream --streaming "
         "--extra-inputs min_length:6"),
        ("openai", "--endpoint-type chat --streaming --extra-inputs min_tokens:6"),
    ],
)  # fmt: skip
def test_genai_perf(environment, server, real, tmp_path, port, flags):
    """Its perf_analyzer comes with this tritonclient, and borrows two libraries of the bundled server."""
    for name, pattern in {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}.items():
        (tmp_path / name).symlink_to(next(find_runtime().libraries[0].glob(pattern)))
    before = server.metric("ssd_output_tokens_total")
    environment("genai-perf==0.0.16", "tritonclient==2.51.0").run(
        "genai-perf",
        *("profile", "-m", "ensemble", "--url", f"127.0.0.1:{server.ports[port]}", *flags.split()),
        *("--tokenizer", real(MODEL).folder, "--server-metrics-url", f"{server.url('metrics')}/metrics"),
        *("--synthetic-input-tokens-mean", 8, "--output-tokens-mean", 6, "--request-count", 3),
        *("--num-dataset-entries", 3, "--artifact-dir", tmp_path),
        LD_LIBRARY_PATH=str(tmp_path),
    )
    report = json.loads(next(tmp_path.rglob("*_genai_perf.json")).read_text())
    assert report["request_count"]["avg"] == 3
    assert report["output_sequence_length"]["avg"] == pytest.approx(6, abs=1.5)  # It tokenizes the text anew.
    assert ("time_to_second_token" in report) == ("--streaming" in flags)
    wait_until(lambda: server.metric("ssd_output_tokens_total") == before + 3 * 6, timeout=10)


@pytest.fixture
def frontend(checkout, environment, real, tmp_path):
    """With the bundled server's core inside it. Its bindings need Python 3.12, and the libstdc++ of GCC 13.2."""
    source = checkout("TRITON_SERVER_CLONE", "v2.71.0", "python/openai", tmp_path)
    packages = ("tritonserver==2.71.0", "transformers==5.27.1", "uvicorn==0.58.0", "jinja2")
    wheels = ("--python-platform=x86_64-manylinux_2_39", f"--requirements={source / 'requirements.txt'}", *packages)
    python = environment(*wheels, python="3.12").folder / "bin/python"
    runtime, target, port = find_runtime(), real(MODEL).folder, free_ports()["openai-port"]
    write_repository(
        Settings(target=str(target), draft="ngram", dtype="float32", max_context=2048), tmp_path / "models"
    )
    runtime.command(tmp_path)  # lays out the backends
    (tmp_path / "libtritonserver.so").symlink_to(next(runtime.libraries[0].glob("libtritonserver-*")))
    variables = runtime.environment(tmp_path)
    variables["LD_LIBRARY_PATH"] += f":{tmp_path}"
    flags = [
        f"--model-repository={tmp_path}/models",
        f"--tokenizer={target}",
        "--host=127.0.0.1",
        f"--openai-port={port}",
    ]

    def ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return HTTP.get(f"http://127.0.0.1:{port}/health/ready").is_success

    with subprocess.Popen([python, "-I", "-c", FRONTEND, *flags], cwd=tmp_path, env=variables) as process:
        try:
            wait_until(ready)
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http) as client:
                yield client
        finally:
            process.terminate()


def test_tritons_openai_frontend(frontend, answer):
    complete = partial(frontend.completions.create, model="ensemble", prompt=COUNT, max_tokens=8, temperature=0)
    whole = complete()
    assert (whole.choices[0].text, whole.usage.completion_tokens) == (answer(COUNT, max_tokens=8), 8)
    assert complete(echo=True, stop="6").choices[0].text == f"{COUNT} 4, 5, "
    sampling = {"temperature": 1.5, "top_p": 0.875, "seed": 1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    assert complete(**sampling).choices[0].text == answer(COUNT, max_tokens=8, **sampling) != whole.choices[0].text

    messages = [{"role": "user", "content": COUNT}]
    chat = partial(frontend.chat.completions.create, model="ensemble", messages=messages, temperature=0)
    *pieces, last = chat(max_tokens=8, stream=True, stream_options={"include_usage": True})
    assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == answer(messages, max_tokens=8)
    assert last.usage == chat(max_tokens=8).usage

    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tool = {"type": "function", "function": {"name": "lamp", "parameters": schema | {"additionalProperties": False}}}
    called = chat(max_tokens=32, tools=[tool], tool_choice={"type": "function", "function": {"name": "lamp"}})
    assert json.loads(called.choices[0].message.tool_calls[0].function.arguments).keys() == {"on"}

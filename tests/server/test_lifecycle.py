"""Starting and stopping: every way to end gives its cause and leaves nothing behind."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest

from tests.support.commands import TIMEOUT, as_flags, free_ports, wait_until
from tests.support.models import amend, write_tokenizer
from tests.support.pipeline import CLASSICAL
from tests.support.processes import fake_vllm, shared_memory_of
from tests.support.reciter import write_sentencepiece
from tests.support.serving import HTTP, PROMPT, greedy
from tests.support.vllm.serving import serve_on_vllm
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.config.repository import write_repository
from triton_ssd.config.settings import Settings
from triton_ssd.serve.ports import PORTS
from triton_ssd.serve.triton.runtime import find_runtime
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Client, UnavailableError

# The bonus token of a whole proposal is then the best outcome, on any machine. Random weights are too unsure for that.
FORESEEN = CLASSICAL | {"spread": "geometric"}


def answers(urls, **options):
    for url in urls:
        with Client(url, timeout=60) as client:
            yield client.generate(PROMPT, max_tokens=30, ignore_eos=True, lookup_answers=False, **options)


def assert_sigterm_drains(started, tokens):
    """Running and queued requests finish, and new ones are refused."""
    with started.paused("target"):
        kinds = itertools.product(("grpc", "http"), (True, False))
        pending = [started.start_request(*kind, max_tokens=len(tokens), ignore_eos=True) for kind in kinds]
        started.wait_for_requests(len(pending))
        started.process.terminate()
        assert started.wait_for_health("draining") == (503, "draining", "stopping")
        for protocol in ("grpc", "http"):
            with pytest.raises(UnavailableError, match="stopping"):
                started.generate(protocol)
    assert {answer.result(TIMEOUT).token_ids for answer in pending} == {tokens}
    started.assert_stopped_cleanly()
    assert started.health() is None


@pytest.mark.usefixtures("unhurried_draft")
def test_a_twin_on_its_own_core_until_sigterm(serve, tiny):
    cores = sorted(os.sched_getaffinity(0))
    devices = {"target_device": f"cpu:{cores[0]}", "draft_device": f"cpu:{cores[-1]}"}
    started = serve(draft=tiny(), dtype="int8", max_sequences=2, drain_timeout=TIMEOUT, **devices)
    assert started.wait_for_health("loading") == (503, "loading", "")
    assert HTTP.get(f"{started.url('openai')}/health/live").status_code == 200
    assert started.wait_for_health("ready") == (200, "ready", "")
    assert HTTP.get(f"{started.url('openai')}/docs").status_code == 404
    (plain,) = answers(started.urls[:1], mode="ar")
    for answer in answers(started.urls, speculation=FORESEEN, num_draft_tokens=2):
        assert answer.token_ids == plain.token_ids
        assert (answer.stats.acceptance_rate, answer.stats.hit_rate) == (1, 1)
    for model, core in (("target", cores[0]), ("draft", cores[-1])):
        assert {frozenset(os.sched_getaffinity(each.id)) for each in started.stub(model).threads()} == {
            frozenset([core])
        }
    assert "packing the weights" in started.stderr
    assert "Started GRPCInferenceService" not in started.stderr
    assert "Started GRPCInferenceService" in started.log.read_text()
    assert_sigterm_drains(started, plain.token_ids)
    for url in started.urls:
        with pytest.raises(UnavailableError):
            next(answers([url]))


def test_a_server_that_leaves_still_takes_requests_and_its_drain_admits_every_choice(serve, tiny):
    started = serve(drain_delay=3, drain_timeout=TIMEOUT).wait_for("Ready")
    body = {"prompt": PROMPT, "n": 3, "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    with ThreadPoolExecutor() as threads, started.paused("target"):
        started.process.terminate()
        assert started.wait_for_health("leaving") == (503, "leaving", "stopping")
        pending = [started.start_request(protocol, max_tokens=30, ignore_eos=True) for protocol in ("grpc", "http")]
        # Two of its choices go to Triton only once the first has a token, which is during the drain.
        choices = threads.submit(HTTP.post, f"{started.url('openai')}/v1/completions", json=body)
        started.wait_for_requests(3)
        started.wait_for_health("draining")
        assert HTTP.post(f"{started.url('openai')}/v1/completions", json=body).status_code == 503
        assert HTTP.get(f"{started.url('openai')}/health/live").status_code == 200
    (text,) = {answer.result(TIMEOUT).text for answer in pending}
    assert [choice["text"] for choice in choices.result().raise_for_status().json()["choices"]] == [text] * 3
    assert choices.result().headers["connection"] == "close"
    assert pending[0].result().token_ids == greedy(tiny())
    started.assert_stopped_cleanly()


def test_a_stranger_on_the_transformers_engine_until_ctrl_c_twice(serve, tiny):
    started = serve("--verbose", target=tiny("gpt2"), draft=tiny("qwen2", seed=1), mode="sd", drain_timeout=3600)
    started.wait_for("Ready")
    for answer in (*answers(started.urls), *answers(started.urls, mode="ssd")):
        assert answer.token_ids == greedy(tiny("gpt2"))
        assert answer.stats.accepted <= 2
    assert next(answers(started.urls, speculation=CLASSICAL, num_draft_tokens=4)).stats.acceptance_rate < 0.05
    assert next(answers(started.urls)).stats.hit_rate is None  # The server's own mode looks nothing up.
    assert "target: using the transformers engine" in started.stderr
    assert "Started GRPCInferenceService" in started.stderr
    started.wait_until_idle()  # The metrics lag, and could still count the request before.
    with started.paused("target"):
        answer = started.start_request()
        started.wait_for_requests(1)
        started.process.send_signal(signal.SIGINT)
        started.wait_for("A second signal stops at once").process.send_signal(signal.SIGINT)
        started.assert_stopped_cleanly()
    assert isinstance(answer.exception(TIMEOUT), UnavailableError)


def test_triton_takes_tls_and_tracing_flags_and_dies_with_serve(serve, tiny, command, tmp_path):
    key, certificate, trace = (tmp_path / name for name in ("key.pem", "certificate.pem", "trace.json"))
    openssl = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    subprocess.run([*openssl.split(), *names], check=True, capture_output=True)
    tls = ("--grpc-use-ssl", "true", f"--grpc-server-key={key}", f"--grpc-server-cert={certificate}")
    tracing = (f"triton,file={trace}", "triton,log-frequency=1", "rate=1", "level=TIMESTAMPS")
    started = serve("--", *tls, *(f"--trace-config={each}" for each in tracing)).wait_for("Ready")
    with pytest.raises(UnavailableError):
        started.generate("grpc")
    secure = ("--url", started.url("grpc").replace("grpc", "grpcs"), "--raw", "--max-tokens=30")
    done = command("generate", PROMPT, *secure, env={"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(certificate)}).finish()
    assert done.stdout == Tokenizer(Checkpoint("tiny", tiny())).decode(greedy(tiny())) + "\n"
    wait_until(lambda: any('"orchestrator"' in file.read_text() for file in tmp_path.glob("trace.json*")))
    started.process.kill()
    wait_until(lambda: not started.descendants(), timeout=60)
    assert started.leftovers() == []


def test_nothing_outlives_a_serve_that_is_killed_while_a_load_hangs(tiny, tmp_path):
    with closing(serve_on_vllm(tmp_path, target=tiny(), vllm_python=fake_vllm(tmp_path))) as started:
        wait_until(lambda: any(file.name.startswith("psm_") for file in shared_memory_of(started.descendants())))
        memory = shared_memory_of(started.descendants())
        started.process.kill()
        wait_until(lambda: not started.descendants(), timeout=60)
    assert started.leftovers() + [file for file in memory if file.exists()] == []


def test_ctrl_c_while_loading(serve):
    started = serve()
    wait_until(lambda: len(started.descendants()) > 3)
    started.process.send_signal(signal.SIGINT)
    assert started.finish().leftovers() == []
    assert "Traceback" not in started.stderr


def test_a_model_killed_while_loading_is_noticed(serve):
    started = serve()
    wait_until(lambda: started.stub("target"))
    started.stub("target").kill()
    started.assert_failed_cleanly("died while starting", "ended by SIGKILL.")
    assert "memory" not in started.stderr


@pytest.mark.parametrize("name", ["grpc", "openai"])
def test_a_busy_port(serve, name):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        serve(**{f"{name}_port": port}).assert_failed_cleanly(f"Port {port}", f"--{name}-port")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lookahead": 99}, ("--lookahead cannot be '99'", "1..32")),
        ({"target": "./nowhere"}, ("./nowhere is not a folder",)),
        ({"target_device": "cpu:4000"}, ("cpu:4000 is not available",)),
    ],
)
def test_a_wrong_setting(serve, settings, expected):
    serve(**settings).assert_failed_cleanly(*expected)


@pytest.mark.parametrize(("flag", "hint"), [("--no-such-flag", "Triton's log"), ("--allow-http", "Leave it out")])
def test_a_wrong_triton_flag(serve, flag, hint):
    serve("--", f"{flag}=0").assert_failed_cleanly(flag, hint)


@pytest.mark.parametrize("words", [["gpt2"], ["--", "--log-verbose", "0", "gpt2"], ["--", "--log-verbose=0", "gpt2"]])
def test_a_word_that_is_no_flags_value(serve, words):
    serve(*words).assert_failed_cleanly("'gpt2' is not a flag", "--target")


def test_a_stub_that_cannot_start_gives_its_own_reason(serve, tmp_path):
    stub_folder = tmp_path / "backends" / "python"
    find_runtime().command(tmp_path)
    (stub_folder / "triton_python_backend_stub").unlink()
    (stub_folder / "triton_python_backend_stub").write_text(
        "#!/bin/sh\necho 'Fatal Python error: no stdlib' >&2; exit 1"
    )
    (stub_folder / "triton_python_backend_stub").chmod(0o755)
    serve("--", f"--backend-directory={stub_folder.parent}").assert_failed_cleanly("no stdlib")


def test_too_little_memory(serve, tiny, tmp_path):
    folder = amend(shutil.copytree(tiny(), tmp_path / "huge") / "config.json", intermediate_size=2**33)
    serve(target=folder).assert_failed_cleanly("GB of memory", "smaller model")


def test_damaged_weights(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "damaged")
    os.truncate(folder / "model.safetensors", 5000)
    serve(draft=folder).assert_failed_cleanly("model.safetensors is cut short or damaged", "again")


def test_generate_starts_a_server_for_a_base_model_in_an_awkward_folder(command, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / 'my "módel" [red] $HOME')
    (folder / "chat_template.jinja").unlink()
    write_tokenizer(folder, chat_template=None)
    with socket.create_server(("127.0.0.1", 0)) as busy:  # A server for the occasion has no use for this port.
        (tmp_path / "ssd.toml").write_text(f"openai-port = {busy.getsockname()[1]}")
        flags = ("--config=ssd.toml", "--dtype=float32", "--max-tokens=30", *as_flags(free_ports(["grpc_port"])))
        done = command("generate", PROMPT, "--target", folder.name, *flags).finish()
    assert done.stdout == Tokenizer(Checkpoint("tiny", folder)).decode(greedy(folder)) + "\n"
    assert f"Target: {folder.name}" in done.stderr
    assert "Draft:  ngram" in done.stderr
    assert "\nChat format: none, since the target has no chat template.\n" in done.stderr
    assert done.leftovers() == []


@pytest.fixture
def stock_triton(command, tiny, tmp_path):
    """Runs `tritonserver` on an exported repository, with none of what `serve` adds."""
    command(
        "export",
        "models",
        "--target",
        tiny(),
        "--draft",
        tiny(),
        "--dtype=float32",
        "--draft-dtype=float32",
        "--mode=ssd",
    ).finish()
    runtime, ports, processes = find_runtime(), free_ports(set(PORTS) - {"openai_port"}), []
    addresses = {f"{service}-address": "127.0.0.1" for service in ("http", "grpc", "metrics")}
    arguments = [*runtime.command(tmp_path), *as_flags({"model-repository": tmp_path / "models"} | ports | addresses)]

    def start(*flags):
        with (tmp_path / "triton.log").open("w") as log:
            environment = runtime.environment(tmp_path)
            processes.append(subprocess.Popen([*arguments, *flags], env=environment, stdout=log, stderr=log))
        return processes[-1], f"http://127.0.0.1:{ports['http-port']}"

    yield start
    for process in processes:
        process.terminate()
        process.wait(60)


def is_ready(url):
    with suppress(httpx.TransportError):
        return HTTP.get(f"{url}/v2/health/ready").is_success
    return False


@pytest.mark.usefixtures("unhurried_draft")
def test_an_exported_repository_runs_in_a_stock_server(stock_triton, tiny, tmp_path):
    process, url = stock_triton()
    wait_until(lambda: is_ready(url) or process.poll() is not None)
    (answer,) = answers([url], speculation=FORESEEN, num_draft_tokens=2)
    assert (answer.token_ids, answer.stats.acceptance_rate, answer.stats.hit_rate) == (greedy(tiny()), 1, 1)
    process.terminate()
    assert process.wait(60) == 0
    assert list(tmp_path.glob("triton-ssd-*")) == []


def test_a_model_with_state_refuses_a_second_instance(stock_triton, tmp_path):
    config = tmp_path / "models" / "target" / "config.pbtxt"
    config.write_text(config.read_text().replace("count: 1", "count: 2"))
    process, _ = stock_triton("--model-control-mode=explicit", "--load-model=target", "--disable-auto-complete-config")
    assert process.wait(200) != 0
    assert "cannot have several instances" in (tmp_path / "triton.log").read_text()


def test_a_stock_server_refuses_a_draft_with_another_tokenizer(stock_triton, tiny, tmp_path):
    other = write_sentencepiece(shutil.copytree(tiny(), tmp_path / "other"))
    write_repository(Settings(target=str(tiny()), draft=str(other)), tmp_path / "models")
    process, _ = stock_triton("--model-control-mode=explicit", "--load-model=draft", "--disable-auto-complete-config")
    assert process.wait(200) != 0
    assert "their tokenizers differ" in (tmp_path / "triton.log").read_text()

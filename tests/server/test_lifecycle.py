"""Starting and stopping: every way to end gives its cause and leaves nothing behind."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.commands import as_flags, free_ports, wait_until
from tests.support.models import oracle_greedy, write_tokenizer
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.deploy.runtime import find_runtime
from triton_ssd.text.tokenizer import Tokenizer
from triton_ssd_client import Client, UnavailableError

PROMPT = "Once upon a time"


@pytest.fixture
def serve(command, tiny):
    def start(*extra, **settings):
        ports = free_ports()
        values = {"target": tiny(), "dtype": "float32"} | ports | settings
        started = command("serve", *as_flags({key.replace("_", "-"): value for key, value in values.items()}), *extra)
        started.urls = [f"{protocol}://127.0.0.1:{ports[f'{protocol}-port']}" for protocol in ("grpc", "http")]
        return started

    return start


def greedy(folder, count=30):
    return oracle_greedy(folder, Tokenizer(Checkpoint("tiny", folder)).encode(PROMPT), count)


def answers(urls, **options):
    for url in urls:
        with Client(url, timeout=60) as client:
            yield client.generate(PROMPT, max_tokens=30, ignore_eos=True, **options)


def stub(started, model):
    for process in started.descendants():
        if f"/{model}/1/model.py" in " ".join((process.info["cmdline"] or [])[:2]):
            return process
    return None


def assert_failed_cleanly(done, *expected):
    assert len(done.error) <= 6
    assert all(text in "\n".join(done.error) for text in expected)
    assert done.leftovers() == []


@pytest.mark.int8
def test_a_twin_on_its_own_core_until_sigterm(serve, tiny):
    cores = sorted(os.sched_getaffinity(0))
    started = serve(draft=tiny(), dtype="int8", target_device=f"cpu:{cores[0]}", draft_device=f"cpu:{cores[-1]}")
    started.wait_for("Ready")
    (plain,) = answers(started.urls[:1], mode="ar")
    for answer in answers(started.urls):
        assert answer.token_ids == plain.token_ids
        assert (answer.stats.acceptance_rate, answer.stats.hit_rate) == (1, 1)
    for model, core in (("target", cores[0]), ("draft", cores[-1])):
        assert {frozenset(os.sched_getaffinity(each.id)) for each in stub(started, model).threads()} == {
            frozenset([core])
        }
    assert "quantizing the weights" in started.stderr
    assert "Started GRPCInferenceService" not in started.stderr
    assert "Started GRPCInferenceService" in Path(started.stderr.split("Log:")[1].split()[0]).read_text()
    started.process.terminate()
    assert (started.finish().process.returncode, started.leftovers()) == (0, [])
    for url in started.urls:
        with pytest.raises(UnavailableError):
            next(answers([url]))


def test_a_stranger_on_the_transformers_engine_until_ctrl_c(serve, tiny):
    started = serve("--verbose", target=tiny("gpt2"), draft=tiny("qwen2", seed=1), mode="sd").wait_for("Ready")
    for answer in (*answers(started.urls), *answers(started.urls, mode="ssd")):
        assert answer.token_ids == greedy(tiny("gpt2"))
        assert answer.stats.acceptance_rate < 0.05
    assert next(answers(started.urls)).stats.hit_rate is None  # The server's own mode looks nothing up.
    assert "target: using the transformers engine" in started.stderr
    assert "Started GRPCInferenceService" in started.stderr
    started.process.send_signal(signal.SIGINT)
    assert (started.finish().process.returncode, started.leftovers()) == (0, [])


def test_triton_dies_with_serve(serve):
    started = serve().wait_for("Ready")
    started.process.kill()
    wait_until(lambda: not started.descendants(), timeout=60)
    assert [each for each in started.leftovers() if each.parent != started.temp] == []


def test_serve_fails_when_triton_dies(serve):
    started = serve().wait_for("Ready")
    Path(started.stderr.split("Log:")[1].split()[0]).unlink()  # which must not disturb it
    stub(started, "target").parent().kill()
    assert_failed_cleanly(started.finish(), "died unexpectedly")


def test_ctrl_c_while_loading(serve):
    started = serve()
    wait_until(lambda: len(started.descendants()) > 3)
    started.process.send_signal(signal.SIGINT)
    assert started.finish().leftovers() == []
    assert "Traceback" not in started.stderr


def test_a_model_killed_while_loading_is_noticed(serve):
    started = serve()
    wait_until(lambda: stub(started, "target"))
    stub(started, "target").kill()
    assert_failed_cleanly(started.finish(), "lack of memory")


def test_a_busy_port(serve):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert_failed_cleanly(serve(grpc_port=port).finish(), f"Port {port}", "--grpc-port")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lookahead": 99}, ("--lookahead cannot be '99'", "1..32")),
        ({"target": "./nowhere"}, ("./nowhere is not a folder",)),
        ({"target_device": "cpu:4000"}, ("cpu:4000 is not available",)),
    ],
)
def test_a_wrong_setting(serve, settings, expected):
    assert_failed_cleanly(serve(**settings).finish(), *expected)


@pytest.mark.parametrize(("flag", "hint"), [("--no-such-flag", "Triton's log"), ("--allow-http", "Leave it out")])
def test_a_wrong_triton_flag(serve, flag, hint):
    assert_failed_cleanly(serve("--", f"{flag}=0").finish(), flag, hint)


def test_a_stub_that_cannot_start_gives_its_own_reason(command, tiny, tmp_path):
    stub_folder = tmp_path / "backends" / "python"
    find_runtime().command(tmp_path)
    (stub_folder / "triton_python_backend_stub").unlink()
    (stub_folder / "triton_python_backend_stub").write_text(
        "#!/bin/sh\necho 'Fatal Python error: no stdlib' >&2; exit 1"
    )
    (stub_folder / "triton_python_backend_stub").chmod(0o755)
    flags = (*as_flags(free_ports()), "--", f"--backend-directory={stub_folder.parent}")
    assert_failed_cleanly(command("serve", "--target", tiny(), *flags).finish(), "no stdlib")


def test_too_little_memory(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "huge")
    os.truncate(folder / "model.safetensors", 2**43)  # sparse
    assert_failed_cleanly(serve(target=folder).finish(), "GB of memory", "smaller model")


def test_damaged_weights(serve, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "damaged")
    os.truncate(folder / "model.safetensors", 5000)
    assert_failed_cleanly(serve(draft=folder).finish(), "model.safetensors is damaged", "again")


def test_generate_starts_a_server_for_a_base_model_in_an_awkward_folder(command, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / 'my "módel" [red] $HOME')
    (folder / "chat_template.jinja").unlink()
    write_tokenizer(folder, chat_template=None)
    port = f"--grpc-port={free_ports()['grpc-port']}"
    done = command("generate", PROMPT, "--target", folder.name, "--dtype=float32", "--max-tokens=30", port).finish()
    assert done.stdout == Tokenizer(Checkpoint("tiny", folder)).decode(greedy(folder)) + "\n"
    assert f"Target: {folder.name}" in done.stderr
    assert "Draft:  ngram" in done.stderr
    assert done.leftovers() == []


@pytest.fixture
def stock_triton(command, tiny, tmp_path):
    """Runs `tritonserver` on an exported repository, with none of what `serve` adds."""
    command("export", "models", "--target", tiny(), "--draft", tiny(), "--dtype=float32").finish()
    runtime, ports, processes = find_runtime(), free_ports(), []
    addresses = {f"{service}-address": "127.0.0.1" for service in ("http", "grpc", "metrics")}
    arguments = [*runtime.command(tmp_path), *as_flags({"model-repository": tmp_path / "models"} | ports | addresses)]

    def start():
        with (tmp_path / "triton.log").open("w") as log:
            environment = runtime.environment(tmp_path)
            processes.append(subprocess.Popen(arguments, env=environment, stdout=log, stderr=log))
        return processes[-1], f"http://127.0.0.1:{ports['http-port']}"

    yield start
    for process in processes:
        process.terminate()
        process.wait(60)


def test_an_exported_repository_runs_in_a_stock_server(stock_triton, tiny, tmp_path):
    process, url = stock_triton()
    wait_until(lambda: "Started HTTPService" in (tmp_path / "triton.log").read_text() or process.poll() is not None)
    assert httpx.get(f"{url}/v2/health/ready", timeout=10, trust_env=False).is_success
    (answer,) = answers([url])
    assert (answer.token_ids, answer.stats.hit_rate) == (greedy(tiny()), 1)
    process.terminate()
    assert process.wait(60) == 0
    assert list(tmp_path.glob("triton-ssd-*")) == []


def test_a_model_with_state_refuses_a_second_instance(stock_triton, tmp_path):
    config = tmp_path / "models" / "target" / "config.pbtxt"
    config.write_text(config.read_text().replace("count: 1", "count: 2"))
    process, _ = stock_triton()
    assert process.wait(200) != 0
    assert "cannot have several instances" in (tmp_path / "triton.log").read_text()

"""`triton-ssd serve` as an operator sees it: its ports, its processes, its metrics and its log."""

import re
import threading
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil

from tests.support.commands import TIMEOUT, Command, as_flags, free_ports, wait_until
from tests.support.models import oracle_greedy
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.serve.ports import Sockets
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Client, Completion
from triton_ssd_client.keys import key_headers

PROMPT = "Once upon a time"
LONG_CONTEXT = {"max_position_embeddings": 2**17}  # for `tiny`
ENDLESS = {"max_tokens": 30000, "ignore_eos": True}  # minutes of work, with room for four such requests
ROOM = {"max_context": 2**17}

# One for all, since making one is slow. It keeps no connection open, for which a stock Triton's exit would wait.
HTTP = httpx.Client(timeout=TIMEOUT, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def greedy(folder, count=30, prompt=PROMPT):
    return oracle_greedy(folder, Tokenizer(Checkpoint("tiny", folder)).encode(prompt), count)


def log_fields(line):
    return dict(field.split("=") for field in line.split())


class Endpoints:
    """The ports of a server, or of a balancer in front of several."""

    def __init__(self, flags):
        self.key = flags.get("api-key")
        self.ports = {name: flags[f"{name}-port"] for name in ("grpc", "http", "metrics", "openai")}
        self.urls = [self.url("grpc"), self.url("http")]

    def url(self, port):
        return f"{'grpc' if port == 'grpc' else 'http'}://127.0.0.1:{self.ports[port]}"

    def client(self, protocol="grpc"):
        return Client(self.url(protocol), timeout=TIMEOUT, api_key=self.key)

    def openai(self, key="none", strict=True):
        """The real client, which here also checks every response against its own models."""
        http = openai.DefaultHttpxClient(trust_env=False)
        options = {"timeout": TIMEOUT, "max_retries": 0, "_strict_response_validation": strict}
        return openai.OpenAI(base_url=f"{self.url('openai')}/v1", api_key=key, http_client=http, **options)

    def generate(self, protocol="grpc", prompt=PROMPT, **options):
        """It looks up no earlier answer, so that a repeat still shows what the draft gives."""
        with self.client(protocol) as client:
            return client.generate(prompt, **{"max_tokens": 30, "ignore_eos": True, "lookup_answers": False} | options)

    def start_request(self, protocol="grpc", stream=True, prompt=PROMPT, **options):
        """A future of the whole answer."""
        answer = Future()

        def run():
            try:
                with self.client(protocol) as client:
                    pieces = client.stream(prompt, **options) if stream else [client.generate(prompt, **options)]
                    answer.set_result(Completion.join(pieces))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return answer

    def post(self, model, body, route="generate"):
        return HTTP.post(f"{self.url('http')}/v2/models/{model}/{route}", json=body, headers=key_headers(self.key))

    def health(self):
        """The HTTP status, the state and the reason, or None if nothing listens."""
        with suppress(httpx.TransportError):
            reply = HTTP.get(f"{self.url('openai')}/health")
            return reply.status_code, reply.json()["status"], reply.json()["reason"]
        return None


class Serve(Command, Endpoints):
    def __init__(self, scratch, *extra, env=None, open_files=None, **settings):
        flags = (
            dict.fromkeys(("dtype", "draft-dtype"), settings.get("dtype", "float32")) | {"mode": "ssd"} | free_ports()
        )
        flags |= {name.replace("_", "-"): settings[name] for name in settings}
        Command.__init__(self, scratch, "serve", *as_flags(flags), *extra, env=env, open_files=open_files)
        Endpoints.__init__(self, flags)

    def wait_for_health(self, state):
        seen = [None]
        wait_until(lambda: seen.append(self.health()) or (seen[-1] and seen[-1][1] == state))
        return seen[-1]

    def metric(self, name, **labels):
        """The sum of the series that have those labels."""
        text = HTTP.get(f"{self.url('metrics')}/metrics").text
        series = re.findall(rf"^{name}({{.*}})? (\S+)$", text, re.MULTILINE)
        values = [float(value) for own, value in series if all(f'{key}="{labels[key]}"' in own for key in labels)]
        assert values
        return sum(values)

    def wait_for_requests(self, count):
        """Until that many are running or waiting."""
        wait_until(lambda: self.metric("ssd_requests_running") + self.metric("ssd_requests_waiting") == count)

    def wait_until_idle(self):
        self.wait_for_requests(0)
        wait_until(lambda: self.metric("ssd_kv_tokens", model="target", state="in_use") == 0)

    @property
    def log(self):
        return Path(self.stderr.rsplit("Log:")[-1].split()[0])

    def endings(self, label):
        """The fields of the log lines of the requests with that id."""
        lines = re.findall(rf"\] request (.* id={label} .*)", self.log.read_text(errors="replace"))
        return [log_fields(line) for line in lines]

    def stub(self, model):
        for process in self.descendants():
            if f"/{model}/1/model.py" in " ".join((process.info["cmdline"] or [])[:2]):
                return process
        return None

    @property
    def triton(self):
        return self.stub("target").parent()

    @property
    def sockets(self):
        """Behind the door, where the models are as in a user's own Triton."""
        flags = dict(flag.split("=", 1) for flag in self.triton.cmdline() if "=unix:" in flag)
        http, grpc, metrics = (flags[f"--{name}-address"].removeprefix("unix:") for name in Sockets._fields)
        return Sockets(http, f"{grpc}:1", metrics)

    def memory(self):
        """The resident bytes of `serve` and of Triton."""
        return sum(each.memory_info().rss for each in (psutil.Process(self.process.pid), self.triton))

    @contextmanager
    def paused(self, model):
        """SIGSTOP, and SIGCONT afterwards. With the target paused, requests stay as they are on any machine."""
        stub = self.stub(model)
        stub.suspend()
        try:
            wait_until(lambda: stub.status() == psutil.STATUS_STOPPED)
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                stub.resume()

    def close(self):
        """With a second signal, which spares the seconds that Triton takes to unload."""
        self.process.terminate()
        wait_until(lambda: self.process.poll() is not None or (self.health() or ())[1:2] != ("ready",))
        super().close()

    def assert_stopped_cleanly(self):
        assert (self.finish().process.returncode, self.leftovers()) == (0, [])
        assert "Traceback" not in self.stderr

    def assert_failed_cleanly(self, *expected):
        assert len(self.finish().error) <= 6
        assert all(text in "\n".join(self.error) for text in expected), self.error
        assert not (leftovers := self.leftovers()), leftovers

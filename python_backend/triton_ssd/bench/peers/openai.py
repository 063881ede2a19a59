"""Any server with OpenAI's streaming API, such as llama.cpp's, vLLM's or `trtllm-serve`."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

import httpx

from triton_ssd.bench.measure import Job, Label, Run, new_salt
from triton_ssd.bench.peers import PeerConfig
from triton_ssd.bench.server import BenchServer
from triton_ssd.errors import StartupError
from triton_ssd.serve.triton.server import ANSWER_SECONDS
from triton_ssd.speculation.config import Mode
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import ClientError, InvalidRequestError, ServerError

_SPEC = re.compile(r"\s*(?P<name>[\w.+-]{1,40})\s*=\s*(?P<url>https?://[^#\s]+)(#(?P<model>.+?))?\s*")
_PROBE_SECONDS = 10
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # from JSON of another shape


@dataclass(frozen=True)
class Endpoint:
    name: str
    http: httpx.Client
    model: str

    @classmethod
    @contextmanager
    def open(cls, spec: str, key: str | None) -> Iterator[Self]:
        """`NAME=URL`, or `NAME=URL#MODEL` where the server has several."""
        if not (match := _SPEC.fullmatch(spec)):
            raise StartupError("--openai needs a name and a URL.", "Write such as llama=http://127.0.0.1:8080/v1.")
        with _client(match["name"], match["url"], key) as http:
            yield cls(match["name"], http, _model(match["name"], http, match["model"]))

    @contextmanager
    def events(self, path: str, body: dict[str, Any]) -> Iterator[Iterator[tuple[float, Any]]]:
        """A whole stream, with when each event came. If it is malformed for its reader, the error names this server."""
        try:
            with self.http.stream("POST", path, json={"model": self.model, "stream": True, **body}) as response:
                _check(response)
                chunks = [(time.perf_counter(), data) for data in response.iter_bytes()]
            yield _events(chunks)
        except ClientError as error:
            raise type(error)(f"{self.name}: {error}") from error
        except (httpx.HTTPError, *_MALFORMED) as error:
            raise ServerError(f"{self.name}: no OpenAI stream came: {error!r:.200}") from error


@contextmanager
def open_endpoints(specs: Sequence[str], key: str | None, peers: Sequence[str]) -> Iterator[list[Endpoint]]:
    """No endpoint may have the name of a mode, or of one of these peers."""
    with ExitStack() as stack:
        endpoints = [stack.enter_context(Endpoint.open(spec, key)) for spec in specs]
        names = [*Mode, *peers, *(each.name for each in endpoints)]
        if taken := [name for name in names if names.count(name) > 1]:
            raise StartupError(f"The name {taken[0]} is taken.", "Give each --openai a name of its own.")
        yield endpoints


@dataclass
class OpenAiContender:
    endpoint: Endpoint
    tokenizer: Tokenizer
    refused: set[str] = field(default_factory=set)  # the extensions that the server does not take
    concurrent: bool = True

    @property
    def label(self) -> Label:
        return Label(self.endpoint.name)

    def negotiate(self, job: Job) -> None:
        """Most servers ignore a field that they do not know. Find those that a strict one refuses."""
        extensions = _extensions()
        if not self._accepts(job, extensions):
            self._stream(job, {})
            self.refused = {name for name, value in extensions.items() if not self._accepts(job, {name: value})}

    def run(self, job: Job) -> Run:
        return self._stream(job, {name: value for name, value in _extensions().items() if name not in self.refused})

    def _accepts(self, job: Job, extensions: dict[str, Any]) -> bool:
        try:
            self._stream(job, extensions)
        except InvalidRequestError:
            return False
        return True

    def _stream(self, job: Job, extensions: dict[str, Any]) -> Run:
        path, key = ("completions", "prompt") if isinstance(job.prompt, str) else ("chat/completions", "messages")
        sampling = {"max_tokens": job.max_tokens, "temperature": job.temperature, "top_p": 1, "seed": job.seed}
        body = {key: job.prompt, **sampling, **extensions}
        if job.schema:
            described = {"name": "answer", "schema": json.loads(job.schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        run = Run()
        with self.endpoint.events(path, body) as events:
            return self._read(run, events)

    def _read(self, run: Run, events: Iterator[tuple[float, Any]]) -> Run:
        """A piece of text may hold several tokens, so the tokenizer divides the server's count among the pieces."""
        usage: dict[str, Any] = {}
        times, texts = [], []
        finish_reason, finished = None, 0.0
        for arrival, event in events:
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                if text := _text(choice):
                    times.append(arrival)
                    texts.append(text)
                if choice.get("finish_reason"):
                    finish_reason, finished = choice["finish_reason"], arrival
        if not finish_reason:
            raise ServerError("the answer ended without a finish reason")
        counts = [len(tokens) for tokens in self.tokenizer.encode_words(texts)]
        if finish_reason == "stop" or not texts:  # The end token counts, as it does for every contender.
            times.append(finished)
            counts.append(1)
        run.arrivals = share_out(usage.get("completion_tokens") or sum(counts), counts, times)
        run.text, run.prompt_tokens = "".join(texts), usage.get("prompt_tokens") or 0
        run.cached_tokens = cached_tokens(usage)
        return run


@contextmanager
def contenders(server: BenchServer, config: PeerConfig) -> Iterator[Sequence[OpenAiContender]]:
    """The peer `gateway`: the measured server through its own OpenAI endpoint, to show what that costs."""
    with Endpoint.open(f"gateway={server.triton.url('openai')}/v1", key=None) as endpoint:
        yield [OpenAiContender(endpoint, server.tokenizer)]


def cached_tokens(usage: dict[str, Any]) -> int:
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def share_out(tokens: int, weights: Sequence[int], times: Sequence[float]) -> list[float]:
    """When each token came, if pieces of about these sizes came at these times. The first has at least one."""
    arrivals: list[float] = []
    for weight, arrival in zip(accumulate(weights), times, strict=True):
        arrivals += [arrival] * (max(1, round(tokens * weight / sum(weights))) - len(arrivals))
    return arrivals


def _extensions() -> dict[str, Any]:
    """Beyond the core of the API: a count of tokens, a cold start, and no cut of the distribution.

    The new salt also keeps a server of ours from looking up its earlier answers.
    """
    cold = {"cache_prompt": False, "cache_salt": new_salt()}  # for llama.cpp; for vLLM, SGLang and TensorRT-LLM
    return {"stream_options": {"include_usage": True}, **cold, "top_k": 0, "min_p": 0}


def _client(name: str, url: str, key: str | None) -> httpx.Client:
    try:
        base = httpx.URL(url)
        return httpx.Client(
            base_url=base if base.path.strip("/") else base.join("/v1"),
            headers={"Authorization": f"Bearer {key.strip()}"} if key else None,
            timeout=httpx.Timeout(ANSWER_SECONDS, connect=_PROBE_SECONDS),
            limits=httpx.Limits(max_connections=None),
            trust_env=base.host not in ("127.0.0.1", "::1", "localhost"),  # No proxy can reach the loopback.
        )
    except (httpx.InvalidURL, UnicodeError) as error:
        raise StartupError(f"Cannot use the URL or the key of {name}: {error}", "Check --openai.") from error


def _model(name: str, http: httpx.Client, wanted: str | None) -> str:
    try:
        _check(response := http.get("models", timeout=_PROBE_SECONDS))
        models = [str(model["id"]) for model in response.json()["data"]]
    except (httpx.HTTPError, ClientError, *_MALFORMED) as error:
        remedy = "Start it first, and give --openai the URL that ends in /v1. A key goes in --openai-key."
        raise StartupError(f"{name} does not list its models: {error!s:.200}", remedy) from error
    if not wanted and len(models) != 1:
        raise StartupError(f"{name} has {len(models)} models: {models!s:.200}", f"Name one: --openai {name}=URL#MODEL")
    return wanted or models[0]


def _check(response: httpx.Response) -> None:
    if not response.is_success:
        response.read()
        error = InvalidRequestError if response.status_code in (400, 422) else ServerError
        raise error(f"HTTP {response.status_code}: {response.text!r:.300}")


def _events(chunks: Sequence[tuple[float, bytes]]) -> Iterator[tuple[float, Any]]:
    """It splits the lines itself, since httpx's `iter_lines` would also split at a U+2028 in the text."""
    rest = b""
    for arrival, chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            name, _, data = line.partition(b":")
            if name == b"data" and data.strip() != b"[DONE]":
                if (event := json.loads(data)).get("error"):
                    raise ServerError(f"{event['error']!r:.300}")
                yield arrival, event


def _text(choice: dict[str, Any]) -> str:
    delta = choice.get("delta") or {}
    thought = delta.get("reasoning_content") or delta.get("reasoning")
    return "".join(filter(None, (thought, delta.get("content"), choice.get("text"))))

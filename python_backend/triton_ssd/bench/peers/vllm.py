"""vLLM's own server with its own defaults: plain, and with its own speculation on our draft."""

import json
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from triton_ssd.bench.measure import Job, Label, Run, new_salt
from triton_ssd.bench.peers import FLOAT_DTYPES, PEERS, PeerConfig
from triton_ssd.bench.peers.common import TokenPeer, plan_on
from triton_ssd.bench.peers.openai import Endpoint, cached_tokens
from triton_ssd.bench.server import BenchServer
from triton_ssd.config.settings import Settings
from triton_ssd.engines.choices import EngineName
from triton_ssd.engines.planning.plan import EnginePlan
from triton_ssd.engines.vllm.arguments import shared_arguments, staged
from triton_ssd.engines.vllm.process import ProcessGroup
from triton_ssd.errors import StartupError
from triton_ssd.serve.ports import private_sockets
from triton_ssd.serve.triton.server import ANSWER_SECONDS
from triton_ssd_client import ServerError

_MODEL = "target"
_LOOKAHEAD = 5  # a usual length for a chain. `--lookaheads` tries others.
_NGRAMS = {"prompt_lookup_min": 2, "prompt_lookup_max": 5}  # The longest match wins. By default only one of 5 would do.
_MTP_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")  # Such layers predict further tokens.
_POLL_SECONDS = 0.2
_SERVER = {
    "served_model_name": _MODEL,
    "skip_tokenizer_init": True,
    "enable_prompt_tokens_details": True,  # which tell of a cached prefix
    "api_key": "",  # Only this user can reach the socket. Left out, the key would be the one in VLLM_API_KEY.
}
# vLLM starts each line of its log with a process, and each line of a logged traceback also with a level and a place.
_LOG_PREFIX = re.compile(r"^(\(\S+ pid=\d+\) )?(ERROR [\d :-]+\[\S+\] )?", re.MULTILINE)
_EXCEPTION = re.compile(r"^(?:[\w.]*(?:Error|Exception)|\S+: error): .*(?:\n +\w.*)?", re.MULTILINE)


@dataclass
class VllmPeer(TokenPeer):
    endpoint: Endpoint

    def generate(self, job: Job, prompt: list[int], end_tokens: frozenset[int], run: Run) -> None:
        request = {
            "prompt": prompt,
            "max_tokens": job.max_tokens,
            "temperature": job.temperature,
            "seed": job.seed if job.temperature else None,
            "ignore_eos": True,  # That drops only its own end tokens.
            "stop_token_ids": sorted(end_tokens),
            "cache_salt": new_salt(),
            "return_token_ids": True,
            "stream_options": {"include_usage": True},
        }
        with self.endpoint.events("completions", request) as events:
            finished = False
            for arrival, event in events:
                for choice in event["choices"]:
                    run.tokens += choice["token_ids"]
                    run.arrivals += [arrival] * len(choice["token_ids"])
                    finished = bool(choice.get("finish_reason"))
                if usage := event.get("usage"):
                    run.cached_tokens = cached_tokens(usage)
            if not (finished and run.tokens):
                raise ServerError("the answer broke off")


@contextmanager
def contenders(server: BenchServer, config: PeerConfig) -> Iterator[Sequence[VllmPeer]]:
    (name,) = config.names
    target, *drafts = server.plans
    plan = plan_on(EngineName.VLLM, server, FLOAT_DTYPES)
    arguments = plain_arguments(plan, server.settings, config.clients)
    lookahead = (config.lookahead or _LOOKAHEAD) if PEERS[name].takes_lookahead else None
    if lookahead:
        arguments["speculative_config"] = speculation(target, drafts, lookahead)
    label = Label(name, lookahead, dtype=str(plan.dtype), gpus=len(plan.placement.gpus))
    with _serving(plan, arguments, server.triton.log.path) as http:
        yield [VllmPeer(label, server.tokenizer, server.tokenizer.end_tokens, Endpoint(label.name, http, _MODEL))]


def plain_arguments(plan: EnginePlan, settings: Settings, clients: int) -> dict[str, Any]:
    """vLLM takes every client at once. It also sizes its own KV, unless the user has set a size for our server's."""
    sequences = max(plan.capacity.sequences, clients)
    arguments = shared_arguments(plan.with_capacity(sequences=sequences, takes_the_rest=not settings.kv_memory))
    if settings.kv_memory:  # The plan has only the target's part of that.
        arguments["kv_cache_memory_bytes"] = settings.kv_memory // len(plan.placement.gpus)
    else:
        del arguments["gpu_memory_utilization"]  # Ours leaves room for our sampler.
    return arguments | dict(plan.options) | _SERVER


def speculation(target: EnginePlan, drafts: Sequence[EnginePlan], lookahead: int) -> dict[str, Any]:
    """vLLM runs a draft on the target's GPUs, and in its dtype."""
    if not drafts:
        return {"method": "ngram", "num_speculative_tokens": lookahead, **_NGRAMS}
    # vLLM would load a draft of such a family as MTP layers, and fail. So it gets the target's own MTP layers.
    if any(map(target.checkpoint.text_config.get, _MTP_KEYS)):
        return {"method": "mtp", "num_speculative_tokens": lookahead}
    if (draft := drafts[0].checkpoint).adapter or draft.is_gguf:
        raise StartupError(f"vLLM takes no adapter or GGUF file as a draft, and {draft.name} is one.")
    return {"method": "draft_model", "num_speculative_tokens": lookahead, "model": str(staged(draft))}


@contextmanager
def _serving(plan: EnginePlan, arguments: dict[str, Any], log: Path) -> Iterator[httpx.Client]:
    """`vllm serve`, on a socket in a folder that only this user can enter. Its output goes on in our server's log."""
    assert plan.interpreter
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="triton-ssd-")))
        socket = stack.enter_context(private_sockets(folder)).http
        file = folder / "config.yaml"
        _write_config(file, arguments | {"uds": socket})
        output = stack.enter_context(log.open("ab"))
        start = output.tell()
        command = ["-m", "vllm.entrypoints.cli.main", "serve", "--config", str(file)]
        group = ProcessGroup(plan.interpreter, command, plan.placement.gpus, stdout=output, stderr=output)
        stack.callback(group.stop)
        transport = httpx.HTTPTransport(uds=socket, limits=httpx.Limits(max_connections=None), verify=False)
        http = httpx.Client(base_url="http://vllm/v1", transport=transport, timeout=ANSWER_SECONDS, trust_env=False)
        if not _gets_ready(group, stack.enter_context(http)):
            cause = last_error(log.read_bytes()[start:].decode(errors="replace"))
            raise StartupError(f"vLLM did not start: {cause or 'it named no error'}", f"Its log: {log}")
        yield http


def _write_config(file: Path, arguments: dict[str, Any]) -> None:
    """Unlike a command line, a file hides an option such as `hf_token` from other users.

    YAML reads JSON, but takes 1e-05 for a string. So a table goes as text, which vLLM then reads as JSON.
    """
    flags = {
        name.replace("_", "-"): json.dumps(value) if isinstance(value, dict) else value
        for name, value in arguments.items()
        if value is not None
    }
    file.write_text(json.dumps(flags, ensure_ascii=False), encoding="utf-8")


def _gets_ready(group: ProcessGroup, http: httpx.Client) -> bool:
    deadline = time.monotonic() + ANSWER_SECONDS
    while group.leader.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if http.get("models").is_success:
                return True
        time.sleep(_POLL_SECONDS)
    return False


def last_error(log: str) -> str:
    """A worker's error is followed by those of the engine and the server, which only point to it."""
    errors = [error for error in _EXCEPTION.findall(_LOG_PREFIX.sub("", log)) if "root cause" not in error]
    return " ".join(errors[-1].split())[:500] if errors else ""

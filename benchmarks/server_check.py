"""`serve` on random weights, for a host without a network: `python -m benchmarks.server_check [TARGET [DRAFT]]`.

The arguments are the two devices. Without them, each model gets a GPU, or they share the only one.
`--layers` chooses the kinds of layers that both models have.

It tries every mode over gRPC and HTTP, a long prompt that resumes from the cache, a grammar over the OpenAI port, a
cancel, 8 clients and a killed draft. Each answer is compared with that of `ar`.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import StrEnum
from itertools import islice, product
from pathlib import Path
from typing import Annotated, Any

import httpx
import psutil
import torch
import typer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from triton_ssd.config.plans import plan_target
from triton_ssd.config.settings import Settings, flag_name
from triton_ssd.doctor.conformity import rounding
from triton_ssd.doctor.findings import Finding, Status
from triton_ssd.doctor.serving import compare
from triton_ssd.sampling.settings import MAX_LOGPROBS
from triton_ssd.serve.ports import PORTS, local_url, on_private_ports
from triton_ssd.speculation.config import Mode
from triton_ssd_client import Client, Completion

_VOCAB_SIZE = 32768
_ON_A_GPU = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
_ON_A_CPU = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 4}
_PROMPTS = [f"Request {number} asks for some words." for number in range(8)]
_LONG_PROMPT = " ".join(map(str, range(400)))  # more tokens than one pass takes
_SCHEMA = {"type": "object", "properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]}
_KV_IN_USE = re.compile(r'^ssd_kv_tokens{.*state="in_use".*} (.+)$', re.MULTILINE)
_CANCELLED = re.compile(r'^ssd_requests_total{.*finish_reason="cancelled".*} [1-9]', re.MULTILINE)
_TOKENS, _LONG_ANSWER = 96, 2000
_CANCEL_SECONDS = 30
_SECONDS = 420  # for the start, which compiles the kernels, and for any answer


class Layers(StrEnum):
    FULL = "full"
    SLIDING = "sliding"
    RECURRENT = "recurrent"


# A model's type, and the kinds of layers that alternate in it.
_MODELS = {
    Layers.FULL: ("llama", ["full_attention"]),
    Layers.SLIDING: ("ministral", ["sliding_attention", "full_attention"]),
    Layers.RECURRENT: ("qwen3_5_text", ["linear_attention", "full_attention"]),
}
_SLIDING = {"num_key_value_heads": 2, "head_dim": 64, "sliding_window": 48, "max_position_embeddings": 4096}
_SMALL_HYBRID = {"num_key_value_heads": 2, "head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID = {"num_attention_heads": 24, "linear_num_value_heads": 48}  # With the defaults, the heads of Qwen3.5-27B.


def model_sizes(layers: Layers, on_gpu: bool) -> dict[str, Any]:
    hybrid = (_HYBRID if on_gpu else _SMALL_HYBRID) | {"max_position_embeddings": 4096}
    own = {Layers.FULL: {}, Layers.SLIDING: _SLIDING, Layers.RECURRENT: hybrid}[layers]
    return (_ON_A_GPU if on_gpu else _ON_A_CPU) | own


def write_pair(folder: Path, sizes: dict[str, Any], layers: Layers) -> None:
    """The draft is the target's first layer of each kind. The rest are faint, so the two agree as real ones do."""
    torch.manual_seed(0)
    model_type, kinds = _MODELS[layers]
    if len(kinds) > 1:
        sizes = sizes | {"layer_types": kinds * (sizes["num_hidden_layers"] // len(kinds))}
    tokens = {"vocab_size": _VOCAB_SIZE, "bos_token_id": None, "eos_token_id": _VOCAB_SIZE - 1}
    config = AutoConfig.for_model(model_type, **tokens, **sizes)
    model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    model.lm_head.weight *= 6 / model.lm_head.weight[0].norm()  # Logits as far apart as a trained model's.
    model.model.embed_tokens.weight *= 50
    for name, weight in model.model.layers[len(kinds) :].named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            weight *= 0.05 / weight[0].norm()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # With the stock rates, a state forgets a token at once, and so hides mistakes.
            weight.uniform_(0.002, 0.03).log_()
    model.save_pretrained(folder / "target")
    _random_tokenizer().save_pretrained(folder / "target")
    model.model.layers, model.config.num_hidden_layers = model.model.layers[: len(kinds)], len(kinds)
    if len(kinds) > 1:
        model.config.layer_types = kinds
    model.save_pretrained(folder / "draft")


def _random_tokenizer() -> Any:
    """Every byte, and pairs of them."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges: list[Any] = list(islice(product(alphabet, repeat=2), _VOCAB_SIZE - len(alphabet) - 1))
    vocabulary = {token: index for index, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=template)


@contextmanager
def serving(settings: Settings) -> Iterator[psutil.Process]:
    given = settings.model_dump(include={"target", "draft", "target_device", "draft_device", *PORTS})
    flags = [f"--{flag_name(name)}={value}" for name, value in given.items()]
    with subprocess.Popen([sys.executable, "-m", "triton_ssd", "serve", *flags]) as process:
        try:
            deadline = time.monotonic() + _SECONDS
            while _health(settings) != "ready":
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit("error: the server did not start.")
                time.sleep(0.2)
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def check_server(settings: Settings, server: psutil.Process) -> Iterator[Finding]:
    tolerance = rounding(plan_target(settings))

    def ask(prompt: str, protocol: str = "grpc", **options: Any) -> Completion:
        with Client(local_url(settings, protocol), timeout=_SECONDS) as client:
            return client.generate(prompt, max_tokens=_TOKENS, ignore_eos=True, lookup_answers=False, **options)

    def judged(subject: str, answer: Completion, index: int = 0, must_draft: bool = False) -> Finding:
        finding = compare(subject, answer, plain[index], tolerance, must_draft)
        return replace(finding, detail=f"{finding.detail}; {_round_times(answer)}")

    plain = [ask(prompt, mode=Mode.AR, return_log_probs=True, top_logprobs=MAX_LOGPROBS) for prompt in _PROMPTS]
    for mode, protocol in product(Mode, ("grpc", "http")):
        answer = ask(_PROMPTS[0], protocol, mode=mode)
        yield judged(f"{mode} over {protocol}", answer, must_draft=mode in (Mode.SD, Mode.SSD))
    first_time = ask(_LONG_PROMPT, mode=Mode.AR, return_log_probs=True, top_logprobs=MAX_LOGPROBS)
    yield _resumed(ask(_LONG_PROMPT, mode=Mode.SSD), first_time, tolerance)
    yield _json_answer(settings)
    yield _cancel(settings)
    with ThreadPoolExecutor(len(_PROMPTS)) as pool:
        for index, answer in enumerate(pool.map(lambda prompt: ask(prompt, mode=Mode.SSD), _PROMPTS)):
            yield judged(f"client {index + 1} of {len(_PROMPTS)}", answer, index)
    with Client(local_url(settings, "grpc"), timeout=_SECONDS) as client:
        pieces = client.stream(_PROMPTS[0], mode=Mode.SSD, max_tokens=_TOKENS, ignore_eos=True, lookup_answers=False)
        first = list(islice(pieces, 3))
        next(each for each in server.children(recursive=True) if "/draft/1/model.py" in " ".join(each.cmdline())).kill()
        yield judged("a draft that is killed meanwhile", Completion.join([*first, *pieces]))
    yield judged("the next request", ask(_PROMPTS[1], mode=Mode.SSD), 1)


def _resumed(answer: Completion, first_time: Completion, tolerance: float) -> Finding:
    """The second time, a prompt goes on from cached KV, and from any saved window or state."""
    assert answer.stats is not None
    cached = answer.stats.cached_tokens
    finding = compare("a long prompt again", answer, first_time, tolerance, must_draft=False)
    status = finding.status if cached else Status.FAILED
    return Finding(status, finding.subject, f"{finding.detail}; {cached} of its tokens were cached")


def _json_answer(settings: Settings) -> Finding:
    form = {"type": "json_schema", "json_schema": {"name": "side", "schema": _SCHEMA | {"additionalProperties": False}}}
    body = {"messages": [{"role": "user", "content": "Which side?"}], "response_format": form, "max_tokens": 512}
    url = f"{local_url(settings, 'openai')}/v1/chat/completions"
    reply = httpx.post(url, json=body, timeout=_SECONDS, trust_env=False).raise_for_status().json()
    answer = json.loads(reply["choices"][0]["message"]["content"])
    status = Status.OK if answer in ({"side": "left"}, {"side": "right"}) else Status.FAILED
    return Finding(status, "a grammar over the OpenAI port", json.dumps(answer))


def _cancel(settings: Settings) -> Finding:
    """A client leaves a long answer. Both models must then hold no KV for it."""
    with Client(local_url(settings, "grpc"), timeout=_SECONDS) as client:
        pieces = client.stream(_PROMPTS[0], mode=Mode.SSD, max_tokens=_LONG_ANSWER, ignore_eos=True)
        list(islice(pieces, 3))
        pieces.close()
    deadline = time.monotonic() + _CANCEL_SECONDS
    while time.monotonic() < deadline:
        metrics = httpx.get(f"{local_url(settings, 'metrics')}/metrics", timeout=_SECONDS, trust_env=False).text
        in_use = [float(tokens) for tokens in _KV_IN_USE.findall(metrics)]
        if _CANCELLED.search(metrics) and in_use == [0, 0]:
            return Finding(Status.OK, "a cancel", "the request has ended, and its KV is free")
        time.sleep(0.2)
    return Finding(Status.FAILED, "a cancel", f"the request is not counted as cancelled, or still has KV: {in_use}")


def _round_times(answer: Completion) -> str:
    assert answer.stats is not None
    each = 1e3 / max(1, answer.stats.rounds - 1)
    whole, outside = answer.stats.decode_seconds * each, answer.stats.overhead_seconds * each
    return f"a round takes {whole:.1f} ms, and {outside:.1f} ms are outside the passes"


def _health(settings: Settings) -> str:
    with suppress(httpx.TransportError):
        return str(httpx.get(f"{local_url(settings, 'openai')}/health", timeout=10, trust_env=False).json()["status"])
    return "not listening"


def main(
    target: Annotated[str, typer.Argument()] = "cuda",
    draft: Annotated[str | None, typer.Argument()] = None,
    layers: Layers = Layers.FULL,
) -> None:
    if (model_type := _MODELS[layers][0]) not in CONFIG_MAPPING:
        sys.exit(f"error: {layers} layers need a later Transformers, which knows {model_type}.")
    statuses = []
    with tempfile.TemporaryDirectory() as folder:
        write_pair(Path(folder), model_sizes(layers, on_gpu=not target.startswith("cpu")), layers)
        pair = {"target": f"{folder}/target", "draft": f"{folder}/draft"}
        settings = on_private_ports(Settings.parse(pair | {"target_device": target, "draft_device": draft or target}))
        with serving(settings) as server:
            for finding in check_server(settings, server):
                print(f"{finding.status:4} {finding.subject}: {finding.detail}", flush=True)
                statuses.append(finding.status)
    if failures := statuses.count(Status.FAILED):
        sys.exit(f"error: {failures} checks failed.")


if __name__ == "__main__":
    typer.run(main)

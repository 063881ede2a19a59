"""What one request costs the others. Starts and stops its own server on loopback.

    python -m benchmarks.rounds.burdens            # heavy requests, on SmolLM2-135M-Instruct
    python -m benchmarks.rounds.burdens --limits   # requests at the limits, on a one-layer random model

While each row's requests run, another stream decodes and two routes are polled. The times are the worst of one run:

    health     the latency of /health
    pause      the longest pause of the other stream
    chunk      its longest pause beside a plain prompt of a like length, which is one prefill chunk and the yardstick
    tokenize   the latency of a small /tokenize

With `--limits` the model costs almost nothing, so only the server's own work shows, as it would on a GPU.
"""

import argparse
import http.client
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "the quick brown fox jumps over a lazy dog while seven wizards brew strange potions near old stone bridges"
WORDS = SENTENCE.split()
MODELS = "preprocessing", "postprocessing", "orchestrator", "target"
rng = random.Random(0)
now = time.perf_counter


def prose(characters):
    return " ".join(rng.choices(WORDS, k=characters // 4 + 1))[:characters]


def ids(count):
    return [rng.randrange(100, 40000) for _ in range(count)]


def strings(stem, count):
    return {"type": "object", "properties": {f"{stem}{at}": {"type": "string"} for at in range(count)}}


def user(text):
    return [{"role": "user", "content": text}]


def turns(count, characters=8):
    return [{"role": ("user", "assistant")[at % 2], "content": prose(characters)} for at in range(count)]


class Server:
    def __init__(self, process, ports):
        self.process, self.ports = process, ports

    def connect(self, port="openai"):
        return closing(http.client.HTTPConnection("127.0.0.1", self.ports[port], timeout=600))

    def post(self, path, data):
        with self.connect("http" if path.startswith("/v2") else "openai") as connection:
            connection.request("POST", path, data, {"content-type": "application/json"})
            response = connection.getresponse()
            start = response.read(300)
            while response.read(2**16):
                pass
            return response.status, start

    def health(self):
        with self.connect() as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status

    def family(self):
        """The processes, by the name of their Triton model if they have one."""
        root, found = psutil.Process(self.process.pid), {}
        for each in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                line = " ".join(each.cmdline())
                model = next((name for name in MODELS if f"/{name}/" in line), "triton")
                found[each] = "sandbox" if "sandbox" in line else model
        found[root] = "serve"
        return found


@contextmanager
def serving(model, *flags):
    holders = {name: socket.create_server(("127.0.0.1", 0)) for name in ("openai", "http", "grpc", "metrics")}
    ports = {name: each.getsockname()[1] for name, each in holders.items()}
    for each in holders.values():
        each.close()
    command = [sys.executable, "-m", "triton_ssd", "serve", "--target", model, "--draft", "ngram", *flags]
    command += [f"--{name}-port={port}" for name, port in ports.items()]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        server, deadline = Server(process, ports), now() + 400
        try:
            while True:
                with suppress(OSError):
                    if server.health() == 200:
                        break
                if process.poll() is not None or now() > deadline:
                    log.seek(0)
                    sys.exit(f"The server did not start:\n{log.read()}")
                time.sleep(0.5)
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(40)
            except subprocess.TimeoutExpired:
                process.kill()


def watch(server, requests, at_once):
    """Sends the requests beside a stream, /health and /tokenize."""
    bodies = [(path, json.dumps(body, separators=(",", ":")).encode()) for path, body in requests]
    done, running = threading.Event(), threading.Event()
    arrivals, worst, peak = [], {}, {}

    def stream():
        body = {"prompt": "Once upon", "max_tokens": 4000, "ignore_eos": True, "stream": True, "return_token_ids": True}
        while not done.is_set():
            with server.connect() as connection:
                connection.request("POST", "/v1/completions", json.dumps(body | {"mode": "ar", "seed": 1}))
                previous = None
                for line in connection.getresponse():
                    if b'"token_ids"' in line:
                        at = now()
                        arrivals.append((at, at - (previous or at)))
                        previous = at
                        running.set()
                        if done.is_set():
                            return

    def poll(name, call, every):
        while not done.wait(every):
            started = now()
            call()
            worst[name] = max(worst.get(name, 0), now() - started)

    def sizes(family):
        found = {}
        for each, name in family.items():
            with suppress(psutil.Error):
                found[name] = found.get(name, 0) + each.memory_info().rss
        return found

    def memory():
        for name, size in sizes(family).items():
            peak[name] = max(peak.get(name, 0), size - before[name])

    def cpu():
        return sum(
            sum(each.cpu_times()[:4]) for each, name in server.family().items() if name in ("preprocessing", "sandbox")
        )

    family = server.family()
    before = sizes(family)
    with ThreadPoolExecutor(4) as watchers, ThreadPoolExecutor(at_once) as senders:
        try:
            work = [watchers.submit(stream)]
            assert running.wait(60), "the other stream did not start"
            work.append(watchers.submit(poll, "health", server.health, 0.02))
            work.append(watchers.submit(poll, "small", lambda: server.post("/tokenize", b'{"prompt": "a"}'), 0.2))
            work.append(watchers.submit(poll, "memory", memory, 0.03))
            started, used = now(), cpu()
            replies = list(senders.map(lambda each: server.post(*each), bodies))
            if not bodies:
                time.sleep(2)
            seconds, used = now() - started, cpu() - used
            time.sleep(0.3)
        finally:
            done.set()
        for each in work:
            each.result()
    gaps = [gap for at, gap in arrivals if at > started]
    return worst, max(gaps), len(gaps) / (seconds + 0.3), peak, seconds, used, replies


def heavy_requests(length):
    """Each row has its name, its requests, how many go at once, and the name of its plain prefill."""
    tool = {"name": "clock", "description": "The time.", "input_schema": {"type": "object", "properties": {}}}
    count = [{"model": "any", "messages": user(prose(950_000))} for _ in range(4)]
    chat = "/v1/chat/completions"
    yield "nothing", [], 1, None
    yield "short prefill", [("/v1/completions", {"prompt": ids(512), "max_tokens": 1})], 1, None
    yield "long prefill", [("/v1/completions", {"prompt": ids(length), "max_tokens": 1})], 1, None
    with_tool = [("/v1/messages/count_tokens", each | {"tools": [tool]}) for each in count]
    yield "4 count_tokens, 0.95 MB, a tool", with_tool, 4, "short"
    yield "4 count_tokens, 0.95 MB, no tool", [("/v1/messages/count_tokens", each) for each in count], 4, "short"
    scored = {"prompt": ids(length), "max_tokens": 0, "echo": True, "logprobs": 20}
    yield f"{length} ids, echo, logprobs 20", [("/v1/completions", scored)], 1, "long"
    regex = {"prompt": "A long story:", "max_tokens": 30, "guided_regex": "(.{1,100}\n?){1,100}", "seed": 1}
    yield "slow guided_regex", [("/v1/completions", regex)], 1, "short"
    yield "401 messages, n 128", [(chat, {"messages": turns(401, 3), "n": 128, "max_tokens": 1})], 1, "long"
    schemas = [
        {"prompt": "a", "max_tokens": 1, "guided_json": {"type": "string", "maxLength": 9 + at}} for at in range(10)
    ]
    yield "10 new schemas", [("/v1/completions", each) for each in schemas], 1, "short"


def at_limits():
    text, chat, generate = "/v1/completions", "/v1/chat/completions", "/v2/models/ensemble/generate"
    one = {"prompt": "a", "max_tokens": 20}
    yield "nothing", [], 1, None
    yield "short prefill", [(text, {"prompt": ids(512), "max_tokens": 1})], 1, None
    yield "long prefill", [(text, {"prompt": ids(24900), "max_tokens": 1})], 1, None
    echoed = {"prompt": ids(24900), "max_tokens": 0, "echo": True, "logprobs": 20}
    yield "24,900 ids scored, top 20", [(text, echoed)], 1, "long"
    scored = {"input_ids": ids(24900), "max_tokens": 0, "return_prompt_log_probs": True, "top_logprobs": 20}
    yield "the same on Triton's port", [(generate, scored)], 1, "long"
    digits = "".join(rng.choices("0123456789", k=2_000_000))
    yield "/tokenize, 2 MB of digits", [("/tokenize", {"prompt": digits})], 1, "short"
    yield "/detokenize, 260,000 ids", [("/detokenize", {"tokens": ids(260_000)})], 1, "short"
    yield "/tokenize, 4,095 messages", [("/tokenize", {"messages": turns(4095, 400)})], 1, "short"
    yield "2,048 prompts", [(text, {"prompt": [ids(4) for _ in range(2048)], "max_tokens": 1})], 1, "short"
    choices = ["".join(rng.choices("abcdefgh ", k=1000)) for _ in range(1024)]
    yield "1,024 long choices", [(text, one | {"guided_choice": choices})], 1, "short"
    words = {"bad_words": ["".join(rng.choices("0123456789", k=1 + at % 126)) for at in range(1024)]}
    words |= {"stop": ["a" * 1000 + str(at) for at in range(64)], "logit_bias": {str(at): 1 for at in range(4096)}}
    yield "all bans, stops and biases", [(text, one | words)], 1, "short"
    yield "a schema of 1,000 keys", [(text, one | {"guided_json": strings("key", 1000)})], 1, "short"
    tools = [
        {"type": "function", "function": {"name": f"f{at}", "parameters": strings(f"p{at}_", 8)}} for at in range(200)
    ]
    calling = {"messages": user("a"), "tools": tools, "tool_choice": "required", "max_tokens": 20}
    yield "200 tools", [(chat, calling)], 1, "long"
    listing = {"messages": user("a"), "max_tokens": 2000, "ignore_eos": True, "n": 4}
    listing |= {"logprobs": True, "top_logprobs": 20}
    yield "8,000 new tokens, top 20", [(chat, listing)], 1, "short"


def write_tiny(folder):
    code = f"""
import transformers as t
config = t.AutoConfig.from_pretrained({MODEL!r}, num_hidden_layers=1, hidden_size=64, intermediate_size=64, head_dim=64,
    num_attention_heads=1, num_key_value_heads=1, max_position_embeddings=32768)
t.AutoModelForCausalLM.from_config(config).save_pretrained({folder!r})
t.AutoTokenizer.from_pretrained({MODEL!r}).save_pretrained({folder!r})
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--limits", action="store_true")
    parser.add_argument("--ids", type=int, default=8000, help="the length of the long prompts, without --limits")
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the names of rows")
    options = parser.parse_args()
    began, pauses = now(), {}
    with tempfile.TemporaryDirectory() as folder:
        arguments = (write_tiny(folder), "--max-context=32768", "--kv-memory=1GiB") if options.limits else (MODEL,)
        with serving(*arguments) as server:
            print(f"Started in {now() - began:.0f} s. Load average {os.getloadavg()[0]:.1f}. Latencies are in ms.")
            print(f"{'':34}status took_s health pause chunk tokenize other_tok/s prep_cpu_s  growth in MB")
            for name, requests, at_once, plain in at_limits() if options.limits else heavy_requests(options.ids):
                if not any(part in name for part in options.only):
                    continue
                worst, pause, rate, peak, seconds, cpu, replies = watch(server, requests, at_once)
                pauses[name] = pause
                chunk = pauses.get(f"{plain} prefill")
                grown = ", ".join(f"{each} {size / 1e6:.0f}" for each, size in peak.items() if size > 10e6)
                status, start = max(replies, default=(200, b""))
                print(
                    f"{name:34}{status:6} {seconds:6.1f} {worst['health'] * 1e3:6.0f} {pause * 1e3:5.0f} "
                    f"{f'{chunk * 1e3:.0f}' if chunk else '':>5} {worst['small'] * 1e3:8.0f} "
                    f"{rate:11.1f} {cpu:10.2f}  {grown or 'under 10'}",
                    flush=True,
                )
                if status != 200:
                    print("   ", start.decode(errors="replace"))
    print(f"{now() - began:.0f} s in all.")


if __name__ == "__main__":
    main()

"""Valid requests for every port and route, each spoiled at random. A seed fixes them all."""

import asyncio
import copy
import gzip
import json
import random
import struct
from contextlib import suppress
from typing import NamedTuple

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor
from tritonclient.grpc import service_pb2

from tests.support.commands import TIMEOUT
from tests.support.wire import head, message
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.serve.door.link import SERVICE, STREAM_INFER
from triton_ssd_client.keys import key_headers

_CHAT = [{"role": "user", "content": "Hello"}]
_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
_TEXT = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["a"]}
_INFER = {"id": "1", "inputs": [_TEXT], "outputs": [{"name": "request", "parameters": {"binary_data": True}}]}
_PLAIN = {"text_input": "a", "max_tokens": 3, "stop_words": ["b"], "top_p": 0.5, "seed": 1, "id": "1", "stream": False}
_ORDER = json.dumps({"prompt": [1], "max_tokens": 2})
_TRACE = {"trace_level": ["OFF"], "trace_rate": "1000", "trace_count": "-1", "log_frequency": "0"}
HTTP_REQUESTS = [
    ("openai", "/v1/completions", {"prompt": ["a"], "max_tokens": 3, "n": 2, "logprobs": 1, "stop": "b"}),
    ("openai", "/v1/chat/completions", {"messages": _CHAT, "max_tokens": 3, "stream": True, "logit_bias": {"1": 2}}),
    ("openai", "/v1/chat/completions", {"messages": _CHAT, "max_tokens": 3, "tools": [_TOOL], "tool_choice": "none"}),
    *(("openai", path, None) for path in ("/v1/models", "/v1/models/a", "/health", "/health/live")),
    ("metrics", "/metrics", None),
    ("http", "/v2/models/ensemble/generate", _PLAIN),
    ("http", "/v2/models/ensemble/versions/1/generate", {"text_input": "a", "parameters": {"max_tokens": 2}}),
    ("http", "/v2/models/ensemble/generate_stream", _PLAIN | {"stream": True}),
    ("http", "/v2/models/ensemble/generate_stream", {"messages": _CHAT, "max_tokens": 3, "logit_bias": {"1": 2}}),
    ("http", "/v2/models/orchestrator/generate", {"request": _ORDER}),
    ("http", "/v2/models/preprocessing/generate", _PLAIN),
    ("http", "/v2/models/target/generate", {"call": [0]}),
    (
        "http",
        "/v2/models/preprocessing/infer",
        _INFER | {"parameters": {"priority": 1, "timeout": 1, "sequence_id": 1}},
    ),
    ("http", "/v2/models/ensemble/infer", _INFER),
    ("http", "/v2/repository/index", {"ready": True}),
    ("http", "/v2/repository/models/draft/load", {"parameters": {"config": "{}", "file:1/a": "YQ=="}}),
    ("http", "/v2/repository/models/draft/unload", {"parameters": {"unload_dependents": False}}),
    ("http", "/v2/logging", {"log_info": True, "log_format": "default", "log_warning": True}),
    *(("http", path, _TRACE) for path in ("/v2/trace/setting", "/v2/models/ensemble/trace/setting")),
    ("http", "/v2/systemsharedmemory/region/a/register", {"key": "/a", "offset": 0, "byte_size": 1}),
    *(("http", f"/v2{path}", None) for path in ("", "/health/live", "/health/ready", "/models/stats", "/logging")),
    *(("http", f"/v2/models/ensemble{path}", None) for path in ("", "/ready", "/config", "/versions/1/stats")),
]
_METHODS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods
_INTEGERS = [0, 1, -1, 2, 255, 2**31 - 1, 2**31, -(2**31) - 1, 2**32 + 3, 2**62, 2**63 - 1, -(2**63), 2**64 - 1, 2**64]
_REALS = [0.0, 0.5, -1.5, 5e-324, 1e39, 1e308, float("inf"), float("nan")]
_STRINGS = ["", "1", "-1", "9" * 30, "\0", "é🦜", "%s%n", "../a", "a" * 3000, "[" * 300, "{}", "[]", "null", "\r\n"]
_NAMES = [
    *(*ALL_INPUTS, "ensemble", "orchestrator", "preprocessing", "draft", "request", "id", "parameters", "ssd_ticket"),
    *("BYTES", "INT32", "FP16", "classification", "shared_memory_region", "binary_data_size", "binary_data_output"),
    *("timeout", "priority", "sequence_id", "sequence_start", "triton_enable_empty_final_response", "triton_other"),
    *(*_TRACE, "trace_file", "trace_mode", "TIMESTAMPS", "TENSORS", "log_file", "log_error"),
    *("ensemble\0", "target\0", "ssd_ticket\0", "text_output"),
]
_HEADERS = {
    "content-type": ["application/x-www-form-urlencoded", "multipart/form-data; boundary=a", "", "\xff"],
    "content-encoding": ["gzip", "deflate", "br", "identity", "gzip, gzip"],
    "accept-encoding": ["gzip", "deflate;q=a", "*;q=", ",,,", "gzip;q=1e999"],
    "inference-header-content-length": ["0", "-1", "5", "99999999999", "a"],
    "content-length": ["0", "1", "-1", "1e3", "9" * 19, "9000000"],
    "transfer-encoding": ["chunked", "gzip"],
    "expect": ["100-continue"],
    "connection": ["close", "upgrade"],
    "upgrade": ["websocket", "h2c"],
    "traceparent": ["00-" + "f" * 99, "\xe9"],
    "cookie": ["a" * 9000, "a" * 70000],
}


class Reply(NamedTuple):
    route: str
    status: object  # HTTP's, gRPC's, or None if the client left or got nothing
    text: str = ""


class Mutator:
    def __init__(self, seed, server):
        self.random, self.server = random.Random(seed), server

    def chance(self, share):
        return self.random.random() < share

    def value(self):
        scalars = self.random.choice([_INTEGERS, _REALS, _STRINGS, _NAMES, [None, True, False, "\ud800"]])
        value = self.random.choice(scalars)
        for _ in range(self.random.choice([0, 0, 0, 0, 1, 1, 2, 250])):
            value = [value] if self.chance(0.6) else {self.random.choice(_NAMES): value}
        return [value] * 9000 if self.chance(0.005) and not isinstance(value, list | dict) else value

    def json(self, value):
        if not (isinstance(value, dict | list) and value) or self.chance(0.05):
            return self.value()
        value = copy.copy(value)
        place = self.random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if self.chance(0.3) and isinstance(value, dict):
            value[self.random.choice(_NAMES)] = self.value()
        elif self.chance(0.1) and place != "max_tokens":  # which keeps answers short
            del value[place]
        else:
            value[place] = self.json(value[place])
        return value

    def bytes(self, data):
        at, size = self.random.randint(0, len(data)), self.random.choice([1, 1, 2, 8, 100])
        middle = self.random.choice([b"", self.random.randbytes(size), data[at : at + size] * 9, b"\xff" * size])
        return data[:at] + middle + data[at + size :]

    def message(self, proto, depth=0):
        field = self.random.choice(proto.DESCRIPTOR.fields or [None])
        if not field or depth > 3:
            return
        held = getattr(proto, field.name)
        with suppress(TypeError, ValueError):  # Protobuf takes only what fits the field.
            if field.message_type and field.message_type.GetOptions().map_entry:
                self.message(held[self.random.choice(_NAMES)], depth + 1)
            elif field.message_type and field.is_repeated:
                self.message(self.random.choice(held) if held and self.chance(0.8) else held.add(), depth + 1)
            elif field.message_type:
                self.message(held, depth + 1)
            elif field.is_repeated:
                del held[self.random.randint(0, len(held)) :]
                held.append(self.scalar(field))
            else:
                setattr(proto, field.name, self.scalar(field))

    def scalar(self, field):
        if field.type == FieldDescriptor.TYPE_BYTES:
            return self.bytes(struct.pack("<I", 1) + b"a")
        kinds = {FieldDescriptor.TYPE_STRING: _STRINGS + _NAMES, FieldDescriptor.TYPE_BOOL: [True, False]}
        kinds |= dict.fromkeys((FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE), _REALS)
        return self.random.choice(kinds.get(field.type, _INTEGERS))

    def key(self):
        return self.server.key if self.chance(0.95) else "wrong"

    def patience(self):
        """Seconds after which the client leaves."""
        return self.random.choice([0, 0.001, 0.005, 0.02]) if self.chance(0.15) else None

    def http(self):
        port, route, fields = self.random.choice(HTTP_REQUESTS + HTTP_REQUESTS[8:16] * 2)
        for _ in range(self.random.choice([0, 1, 1, 1, 2, 4]) if fields else self.chance(0.1)):
            fields = self.json(fields)
        body, path = b"" if fields is None else json.dumps(fields).encode(), route
        headers, method = key_headers(self.key()), "POST" if body else "GET"
        if self.chance(0.1):
            body = self.bytes(body)
        if self.chance(0.05):
            body, headers["content-encoding"] = gzip.compress(body, mtime=0), "gzip"
        if self.chance(0.1):
            parts = path.split("/")
            parts[self.random.randrange(len(parts))] = self.random.choice([*_NAMES, "9" * 30, "%00", "..", "", "?a=%"])
            path = "/".join(parts)
        if self.chance(0.03):
            method = self.random.choice(["GET", "POST", "HEAD", "PUT", "OPTIONS", "CONNECT"])
        whole = True
        if self.chance(0.1):
            body, headers["transfer-encoding"] = (
                b"%x\r\n%s\r\n" % (len(body), body) * bool(body) + b"0\r\n\r\n",
                "chunked",
            )
        else:
            headers["content-length"] = len(body)
        if self.chance(0.15):
            name = self.random.choice(list(_HEADERS))
            headers[name], whole = (
                self.random.choice(_HEADERS[name]),
                name not in ("content-length", "transfer-encoding"),
            )
        data = head(path, headers, method) + body
        if self.chance(0.05):
            data, whole = self.bytes(data) + data * self.chance(0.3), False
        return self._send_http(port, route, data, self.patience() if whole else 0.05)

    def grpc(self, channel):
        method = self.random.choice(_METHODS)
        route = STREAM_INFER if self.chance(0.6) else f"{SERVICE}/{method.name}"
        messages = []
        for _ in range(self.random.choice([1, 1, 1, 1, 0, 3])):
            proto = message_factory.GetMessageClass(method.input_type)()
            if route.endswith("Infer"):
                proto = message(stream=self.chance(0.5), max_tokens=3, stop_words=["b"])
                proto.model_name = "preprocessing" if route != STREAM_INFER or self.chance(0.1) else "ensemble"
            for _ in range(self.random.choice([0, 1, 1, 2, 4])):
                self.message(proto)
            data = proto.SerializeToString(deterministic=True)
            messages.append(self.bytes(data) if self.chance(0.1) else data)
        metadata = [*key_headers(self.key(), grpc=True).items(), *[("triton_grpc_error", "true")] * self.chance(0.4)]
        compression = grpc.Compression.Gzip if self.chance(0.05) else None
        return self._send_grpc(channel, route, messages, self.patience(), metadata=metadata, compression=compression)

    async def _send_http(self, port, route, data, patience):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.ports[port])
        try:
            writer.write(data)
            async with asyncio.timeout(TIMEOUT if patience is None else patience):
                start = await reader.readuntil(b"\r\n\r\n")
                start = await reader.readuntil(b"\r\n\r\n") if start.startswith(b"HTTP/1.1 100") else start
                status = int(start.split()[1])
                text = await reader.read(300) if status >= 500 and not data.startswith(b"HEAD") else b""
                return Reply(route, status, text.decode(errors="replace"))
        except TimeoutError:
            assert patience is not None, f"no answer to {data[:500]}"
            return Reply(route, None)
        finally:
            writer.transport.abort()

    async def _send_grpc(self, channel, route, messages, patience, **options):
        timeout = TIMEOUT if patience is None else patience
        call = channel.stream_stream(route)(iter(messages), timeout=timeout, **options)
        return await asyncio.to_thread(_finish, call, route, patience)


def _finish(call, route, patience):
    with suppress(grpc.RpcError):
        list(call)
    if call.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        assert patience is not None, f"no answer from {route}"
        return Reply(route, None)
    return Reply(route, call.code(), call.details())


async def send_mutants(server, channel, seeds, clients=8):
    """The replies by seed."""
    seeds, replies = iter(seeds), {}

    async def client():
        for seed in seeds:
            mutator = Mutator(seed, server)
            replies[seed] = await (mutator.grpc(channel) if mutator.chance(0.35) else mutator.http())

    await asyncio.gather(*(client() for _ in range(clients)))
    return replies

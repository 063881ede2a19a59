"""The flags after `--`. Those about the public ports are for the front door, and the rest go to Triton."""

import argparse
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from triton_ssd.api.tensors import TICKET
from triton_ssd.errors import StartupError

_REFUSED = {
    **dict.fromkeys(("--allow-http", "--id", "--reuse-http-port", "--reuse-grpc-port"), "Leave it out."),
    **dict.fromkeys(("--allow-sagemaker", "--allow-vertex-ai"), "Its port would have no key and no limits."),
    **dict.fromkeys(("--http-port", "--grpc-port"), "Give it before the --."),
    **dict.fromkeys(("--http-address", "--grpc-address"), "Give --host before the --."),
}
_BOOLEANS = dict.fromkeys(("true", "on", "1"), True) | dict.fromkeys(("false", "off", "0"), False)
_LEVELS = ("none", "low", "medium", "high")
# Triton hands a model's calls and responses to 32 threads in turn, so each finds its caches cold. None of ours has
# more than four under way: the orchestrator's are two calls, a chunk and the answer to a cancel.
_FEW_THREADS = "--backend-config=python,thread-pool-size=4"
_TRACING_HEADERS = ("traceparent", "tracestate")
# These headers are about the client's own connection, or Triton 2.51 crashes on some of their values.
# A header would also become a parameter, and only the door may write the ticket, which names the tenant.
_NEVER_FORWARDED = re.compile(
    rf"content-|transfer-|accept-|inference-|grpc-|(connection|expect|upgrade|te|triton_grpc_error|{TICKET})$"
)
_PLAIN_VALUE = re.compile(r"[ -~]{0,4096}")


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(text)
    return _BOOLEANS[text.lower()]


def _level(text: str) -> int:
    return _LEVELS.index(text.lower())


def _age(text: str) -> int:
    return int(text) or 2**31 - 1  # To Triton, 0 means no limit.


# By flag: the option that Triton would set on its own gRPC server, and the parser of its value.
_CHANNEL_OPTIONS: Mapping[str, tuple[str, Any]] = {
    "--grpc-keepalive-time": ("grpc.keepalive_time_ms", int),
    "--grpc-keepalive-timeout": ("grpc.keepalive_timeout_ms", int),
    "--grpc-keepalive-permit-without-calls": ("grpc.keepalive_permit_without_calls", _boolean),
    "--grpc-http2-max-pings-without-data": ("grpc.http2.max_pings_without_data", int),
    "--grpc-http2-min-recv-ping-interval-without-data": ("grpc.http2.min_ping_interval_without_data_ms", int),
    "--grpc-http2-max-ping-strikes": ("grpc.http2.max_ping_strikes", int),
    "--grpc-max-connection-age": ("grpc.max_connection_age_ms", _age),
    "--grpc-max-connection-age-grace": ("grpc.max_connection_age_grace_ms", _age),
    "--grpc-infer-response-compression-level": ("grpc.default_compression_level", _level),
}
_FOR_DOOR: Mapping[str, Any] = {
    **dict.fromkeys(("--allow-grpc", "--grpc-use-ssl", "--grpc-use-ssl-mutual"), _boolean),
    **dict.fromkeys(("--grpc-server-cert", "--grpc-server-key", "--grpc-root-cert"), Path),
    "--metrics-address": str,
    "--metrics-port": int,
    **{flag: kind for flag, (_, kind) in _CHANNEL_OPTIONS.items()},
}
_REPEATABLE = ("--model-repository", "--model-store", "--http-restricted-api", "--grpc-restricted-protocol")
_FOR_BOTH: Mapping[str, Any] = {
    "--allow-metrics": _boolean,
    **dict.fromkeys(("--http-header-forward-pattern", "--grpc-header-forward-pattern"), str),
    **dict.fromkeys(_REPEATABLE, str),
}


class Tls(NamedTuple):
    certificate: Path
    key: Path
    root: Path | None
    mutual: bool


class Forwarding:
    """What Triton may be sent on one protocol."""

    def __init__(self, wanted: str, restrictions: Sequence[str], other_models: bool, prefix: str = "") -> None:
        """`wanted` is a pattern for further headers. A restriction is `APIS:HEADER=VALUE`."""
        apis = [api for each in restrictions for api in each.partition(":")[0].split(",")]
        headers = [each.partition(":")[2].partition("=") for each in restrictions]
        self.keys = tuple((prefix + name.lower(), value) for name, _, value in headers)
        # That API reads and writes any shared memory that it is told, a stub's too, so it is open only if restricted.
        self.shared_memory = "shared-memory" in apis
        self.other_models = other_models  # inferences for models of the user's own, whose inputs the door does not know
        try:
            self._pattern = re.compile(wanted, re.IGNORECASE) if wanted else None
        except re.error as error:
            raise StartupError(f"{wanted!r:.80} is no pattern for headers: {error}.") from error

    def select(self, headers: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
        return tuple((name, value) for name, value in headers if self._passes(name, value))

    def _passes(self, name: str, value: str) -> bool:
        if not _PLAIN_VALUE.fullmatch(value):
            return False
        if name in _TRACING_HEADERS or name in dict(self.keys):
            return True
        return bool(self._pattern and self._pattern.search(name) and not _NEVER_FORWARDED.match(name))


class TritonFlags:
    def __init__(self, flags: Sequence[str]) -> None:
        _check(flags)
        given, self.for_triton = _take(flags, _FOR_DOOR)
        shared, _ = _take(self.for_triton, _FOR_BOTH)
        values = _single_values(given | shared)
        other_models = bool(shared["--model-repository"] or shared["--model-store"])
        # These go before `for_triton`, which may override them. A user's own models may need more threads.
        self.defaults = [] if other_models else [_FEW_THREADS]
        http = values.get("--http-header-forward-pattern", ""), shared["--http-restricted-api"]
        grpc = values.get("--grpc-header-forward-pattern", ""), shared["--grpc-restricted-protocol"]
        self.http = Forwarding(*http, other_models)
        self.grpc = Forwarding(*grpc, other_models, prefix="triton-grpc-protocol-")
        self.allow_grpc: bool = values.get("--allow-grpc", True)
        self.allow_metrics: bool = values.get("--allow-metrics", True)
        self.tls = _tls(values)
        self.grpc_options = {name: int(values[flag]) for flag, (name, _) in _CHANNEL_OPTIONS.items() if flag in values}
        places = {"host": "--metrics-address", "metrics_port": "--metrics-port"}
        self.metrics_place = {setting: values[flag] for setting, flag in places.items() if flag in values}


def _check(flags: Sequence[str]) -> None:
    for before, flag in pairwise(["", *flags]):
        is_value = before.startswith("-") and "=" not in before
        if not flag.startswith("-") and not is_value:
            raise StartupError(f"{flag!r:.80} is not a flag.", "Name a model with --target, and a file with --config.")
        if (name := flag.partition("=")[0]) in _REFUSED:
            raise StartupError(f"{name} cannot be passed on to Triton: `serve` owns the ports.", _REFUSED[name])


def _take(flags: Sequence[str], kinds: Mapping[str, Any]) -> tuple[dict[str, list[Any]], list[str]]:
    """The values of these flags, and the other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag, kind in kinds.items():
        parser.add_argument(flag, dest=flag, type=kind, action="append", default=[])
    try:
        values, rest = parser.parse_known_args(flags)
    except argparse.ArgumentError as error:
        raise StartupError(f"{error.argument_name} has no value that Triton takes.", "See Triton's --help.") from error
    return vars(values), rest


def _single_values(given: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    single = {flag: values for flag, values in given.items() if values and flag not in _REPEATABLE}
    for flag, values in single.items():
        if len(values) > 1:
            raise StartupError(f"{flag} is given {len(values)} times.", "Keep one of them.")
    return {flag: value for flag, (value,) in single.items()}


def _tls(given: Mapping[str, Any]) -> Tls | None:
    mutual = given.get("--grpc-use-ssl-mutual", False)
    if not (mutual or given.get("--grpc-use-ssl")):
        return None
    if not given.keys() >= {"--grpc-server-cert", "--grpc-server-key"}:
        raise StartupError("TLS needs a certificate and its key.", "Add --grpc-server-cert and --grpc-server-key.")
    return Tls(given["--grpc-server-cert"], given["--grpc-server-key"], given.get("--grpc-root-cert"), mutual)

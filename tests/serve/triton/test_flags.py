"""The flags after `--` that are about the public ports."""

import subprocess
from contextlib import contextmanager

import grpc
import pytest

from tests.support.commands import TIMEOUT, free_ports
from tests.support.serving import HTTP
from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import Service
from triton_ssd.serve.triton.flags import TritonFlags


@contextmanager
def open_door(*flags):
    """With no Triton behind it, as while the models load."""
    with Service(settings := on_private_ports(Settings()), flags).door:
        yield settings


def test_the_door_takes_its_flags_and_triton_gets_the_rest_in_order():
    ours = ["--grpc-keepalive-time", "5", "--grpc-infer-response-compression-level=high", "--grpc-max-connection-age=9"]
    tritons = ["--log-verbose", "1", "--allow-metrics=false", "--load-model=*", "--trace-config=level=TIMESTAMPS"]
    flags = TritonFlags([*tritons[:2], *ours, *tritons[2:]])
    assert (flags.for_triton, flags.allow_metrics) == (tritons, False)
    assert flags.grpc_options == {
        "grpc.keepalive_time_ms": 5,
        "grpc.max_connection_age_ms": 9,
        "grpc.default_compression_level": 3,
    }


def test_a_users_own_models_keep_all_of_tritons_threads():
    assert TritonFlags([]).defaults == ["--backend-config=python,thread-pool-size=4"]
    assert TritonFlags(["--model-repository=more"]).defaults == []


def test_triton_gets_only_the_headers_that_its_flags_name_and_those_for_tracing():
    flags = [
        "--http-header-forward-pattern=TENANT|content|ssd",
        "--grpc-restricted-protocol=trace,shared-memory:Admin=a",
    ]
    parsed = TritonFlags(flags)
    names = ["traceparent", "x-tenant", "content-type", "ssd_ticket", "authorization", "triton-grpc-protocol-admin"]
    headers = [*((name, "a") for name in names), ("tracestate", "é")]
    assert [name for name, _ in parsed.http.select(headers)] == ["traceparent", "x-tenant"]
    assert [name for name, _ in parsed.grpc.select(headers)] == ["traceparent", "triton-grpc-protocol-admin"]
    assert (parsed.http.shared_memory, parsed.grpc.shared_memory) == (False, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grpc-use-ssl=yes"], "--grpc-use-ssl has no value"),
        (["--grpc-keepalive-time"], "--grpc-keepalive-time has no value"),
        (["--grpc-use-ssl=1"], "TLS needs a certificate"),
        (["--grpc-use-ssl=1", "--grpc-server-cert=nowhere", "--grpc-server-key=nowhere"], "with TLS: .*nowhere"),
        (["--grpc-use-ssl=1", f"--grpc-server-cert={__file__}", f"--grpc-server-key={__file__}"], "Give PEM files"),
        (["--allow-sagemaker=true"], "no key and no limits"),
        (["--http-header-forward-pattern=("], "no pattern"),
        (["--metrics-port=1", "--metrics-port", "2"], "--metrics-port is given 2 times"),
        (["--grpc-header-forward-pattern=a", "--grpc-header-forward-pattern=b"], "pattern is given 2 times"),
    ],
)
def test_a_flag_that_cannot_work_is_named(flags, message):
    with pytest.raises(StartupError, match=message), open_door(*flags):
        pass


def test_the_metrics_can_have_another_place():
    (port,) = free_ports(["metrics_port"]).values()
    with open_door("--metrics-address=127.0.0.2", f"--metrics-port={port}"):
        assert "not ready" in HTTP.get(f"http://127.0.0.2:{port}/metrics").json()["error"]


def test_mutual_tls_lets_in_only_a_client_with_a_certificate(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    openssl = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate)
    subprocess.run([*openssl.split(), *names], check=True, capture_output=True)
    files = (f"--grpc-server-key={key}", f"--grpc-server-cert={certificate}", f"--grpc-root-cert={certificate}")

    def reaches_the_door(port, *own):
        credentials = grpc.ssl_channel_credentials(certificate.read_bytes(), *(file.read_bytes() for file in own))
        with grpc.secure_channel(f"127.0.0.1:{port}", credentials, [("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.unary_unary("/inference.GRPCInferenceService/ServerLive").future(b"", timeout=TIMEOUT)
            return "the server is not ready" in call.details()

    with open_door("--grpc-use-ssl-mutual=true", *files) as settings:
        assert [reaches_the_door(settings.grpc_port, *own) for own in ((), (key, certificate))] == [False, True]

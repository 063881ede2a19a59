"""The files in docker/, and the real Prometheus to try them on."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

ROOT = Path(__file__).parents[2]
PROMETHEUS_FILES = ROOT / "docker" / "prometheus"

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool on the PATH: .ci/run shows how to unpack Debian's",
)


def alerts():
    return yaml.safe_load((PROMETHEUS_FILES / "alerts.yml").read_text())["groups"][0]["rules"]


def dashboard():
    return json.loads((ROOT / "docker" / "grafana" / "dashboard.json").read_text())


@contextmanager
def running_prometheus(folder, metrics_port):
    """A client for its API. It has the shipped configuration, but for the port and a faster pace."""
    shutil.copytree(PROMETHEUS_FILES, folder, dirs_exist_ok=True)
    config = folder / "prometheus.yml"
    config.write_text(config.read_text().replace(":8002", f":{metrics_port}").replace("15s", "1s"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}", f"--web.listen-address={address}"]
    with (
        subprocess.Popen(["prometheus", *flags, "--log.level=warn"]) as process,
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60) as api,
    ):
        try:
            yield api
        finally:
            process.kill()

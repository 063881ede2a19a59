import re
import subprocess

import pytest

from tests.support.monitoring import PROMETHEUS_FILES, ROOT, alerts, dashboard, needs_prometheus
from triton_ssd.pipeline.telemetry.catalog import METRICS
from triton_ssd.pipeline.telemetry.recorder import Ending
from triton_ssd.speculation.config import WAITS

MANUAL = (ROOT / "docs" / "running.md").read_text()


def test_the_manual_explains_every_value_of_a_label():
    assert [value for value in (*Ending, *WAITS) if f"`{value}`" not in MANUAL] == []


def test_every_alert_is_in_the_manual_and_fires_in_a_rule_test():
    names = {rule["alert"] for rule in alerts()}
    assert set(re.findall(r"`(Ssd\w+)`", MANUAL)) == names
    assert set(re.findall(r'alertname="(\w+)"', (PROMETHEUS_FILES / "alerts_test.yml").read_text())) == names


def test_the_dashboard_shows_every_metric():
    shown = set(re.findall(r"(ssd_\w+?)(?:_bucket)?\{", str(dashboard()["panels"])))
    assert shown == {metric.name for metric in METRICS}


@needs_prometheus
@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes(arguments):
    subprocess.run(["promtool", *arguments.split()], cwd=PROMETHEUS_FILES, check=True, timeout=120)

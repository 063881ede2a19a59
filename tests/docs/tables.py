"""The tables that come from the code's own declarations. As a program, it rewrites them and the client's schema."""

import re

from tests.docs import client_schema
from tests.docs.markdown import PAGES, code, table
from tests.docs.tensor_tables import TENSOR_TABLES
from triton_ssd.pipeline.telemetry.catalog import METRICS

MARKED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def metrics():
    rows = [[_with_labels(metric), metric.kind, metric.help] for metric in METRICS]
    return table(["Metric", "Type", "Meaning"], rows)


def _with_labels(metric):
    return f"{code(metric.name)} by {code(*metric.labels)}" if metric.labels else code(metric.name)


TABLES = {"metrics": metrics, **TENSOR_TABLES}


def updated(text):
    return MARKED.sub(lambda found: f"{found[1]}{TABLES[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    client_schema.FILE.write_text(client_schema.source())
    for page in PAGES:
        page.write_text(updated(page.read_text(encoding="utf-8")), encoding="utf-8")

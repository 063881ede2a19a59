"""The tables that come from the code's own declarations. As a program, it rewrites them and the client's schema."""

import re

from tests.docs import client_schema
from tests.docs.markdown import PAGES, code, table
from tests.docs.tensor_tables import TENSOR_TABLES
from triton_ssd.config.settings import Settings, allowed_values, flag_name
from triton_ssd.config.settings_schema import SECTIONS
from triton_ssd.pipeline.telemetry.catalog import METRICS

MARKED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def settings():
    header = ["Setting", "Values", "Default", "Meaning"]
    return "\n\n".join(f"## {each.heading}\n\n{table(header, map(_setting, each.model_fields))}" for each in SECTIONS)


def _setting(name):
    field = Settings.model_fields[name]
    default = str(field.default).lower() if field.annotation is bool else field.default
    values = allowed_values(name).replace("|", ", ")
    return [code(flag_name(name)), values, "" if default is None else code(default), field.description]


def metrics():
    rows = [[code(metric.name), metric.kind, code(*metric.labels), metric.help] for metric in METRICS]
    return table(["Metric", "Type", "Labels", "Meaning"], rows)


TABLES = {
    "settings": settings,
    "metrics": metrics,
    **TENSOR_TABLES,
}


def updated(text):
    return MARKED.sub(lambda found: f"{found[1]}{TABLES[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    client_schema.FILE.write_text(client_schema.source())
    for page in PAGES:
        page.write_text(updated(page.read_text(encoding="utf-8")), encoding="utf-8")

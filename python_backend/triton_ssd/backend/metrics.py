"""Our metrics on Triton's metrics port."""

from functools import cache
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.pipeline.telemetry.catalog import Metric, Series


@cache  # Triton takes a series off the port when it, or its family, is collected.
def triton_instrument(series: Series) -> Any:
    buckets = {"buckets": list(series.metric.buckets)} if series.metric.buckets else {}
    return _family(series.metric).Metric(labels=series.labels, **buckets)


@cache
def _family(metric: Metric) -> Any:
    kind = getattr(pb_utils.MetricFamily, metric.kind.name)
    return pb_utils.MetricFamily(name=metric.name, description=metric.help, kind=kind)

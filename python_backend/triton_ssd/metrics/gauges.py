"""The gauges, which are read off the pipeline's status. Nothing records them."""

from triton_ssd.metrics import catalog
from triton_ssd.metrics.catalog import Series
from triton_ssd.pipeline.observer import Status
from triton_ssd.speculation.config import Mode


def gauges(status: Status) -> dict[Series, float]:
    values: dict[Series, float] = {
        catalog.RUNNING(): status.running,
        catalog.WAITING(): status.waiting,
        catalog.BRANCHES(): status.expanded,
        catalog.DRAFT_UP(): int(not status.draft_down),
        catalog.TARGET_UP(): int(not status.target_down),
    }
    for model, kv in (("target", status.target_kv), ("draft", status.draft_kv)):
        states = {"in_use": kv.in_use, "reusable": kv.reusable, "free": max(0, kv.total - kv.in_use - kv.reusable)}
        values |= {catalog.KV_TOKENS(model, state): tokens for state, tokens in states.items()}
    if forecast := status.forecast:
        branches = forecast.width * (forecast.mode == Mode.SSD)
        controls = {"lookahead": forecast.lookahead, "branches": branches, "batch": forecast.batch}
        values |= {catalog.CHOSEN(control): value for control, value in controls.items()}
        values |= {catalog.FORECAST(mode): speed * forecast.measured for mode, speed in forecast.speeds.items()}
    return values

"""Writes requests' timelines as a trace for Perfetto, or as a picture.

Each bar is the time of a call as the orchestrator sees it, with the overhead of calling the model.

draft    `draft` while the target waits, `branches` while it verifies: the first `nodes`, and the limit of `steps`
cache    `hit` or `miss`: in `ssd`, whether the draft had predicted the outcome
target   `verify`, with the proposed `nodes`, their depth as `drafted`, and the new `tokens`; `bubble` between two

Either model's calls during the request's prefill are called `prefill`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_ssd_client import Event

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Timelines = Mapping[str, Sequence[Event]]  # by title

_LANES = ("draft", "cache", "target")  # from the top
_PICTURED_ROUNDS = 16
_BARS = {
    "draft": ("#e69f00", "draft, while the target waits"),
    "branches": ("#f3d9a4", "branches, drafted ahead"),
    "verify": ("#0072b2", "verification, with its new tokens"),
    "bubble": ("#f2b8b5", "bubble"),
}
_MARKS = {"hit": ("#009e73", "o"), "miss": ("#c1272d", "X")}


def write_timelines(file: Path, timelines: Timelines) -> None:
    complete = {title: _completed(events) for title, events in timelines.items()}
    if file.suffix.lower() != ".json":
        _draw(file, complete)
    else:
        events = [event for process, each in enumerate(complete.items(), start=1) for event in _trace(process, *each)]
        file.write_text(json.dumps({"displayTimeUnit": "ms", "traceEvents": events}) + "\n")


def _completed(events: Sequence[Event]) -> list[Event]:
    """Gives every event an end, and adds a bubble for each gap between two calls to the target."""
    last = max((event.end or event.start for event in events), default=0.0)
    ended = [replace(event, end=event.end or (event.start if event.lane == "cache" else last)) for event in events]
    calls = pairwise(event for event in ended if event.lane == "target")
    return ended + [Event("target", "bubble", _end(before), after.start, {}) for before, after in calls]


def _end(event: Event) -> float:
    return event.end or event.start


def _trace(process: int, title: str, events: list[Event]) -> Iterator[dict[str, Any]]:
    """In Chrome's trace event format: a process for the request, and a thread for each lane."""
    threads = {lane: 10 * process + place for place, lane in enumerate(_LANES, start=1)}
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": title}}
    for lane, thread in threads.items():
        yield {"ph": "M", "pid": process, "tid": thread, "name": "thread_name", "args": {"name": lane}}
        yield {"ph": "M", "pid": process, "tid": thread, "name": "thread_sort_index", "args": {"sort_index": thread}}
    for event in sorted(events, key=lambda event: event.start):
        start, end = round(event.start * 1e6), round(_end(event) * 1e6)  # Whole numbers, so neighbours cannot overlap.
        shape = {"ph": "i", "s": "t"} if event.lane == "cache" else {"ph": "X", "dur": end - start}
        place = {"pid": process, "tid": threads[event.lane], "ts": start}
        yield {"name": event.name, **place, **shape, "args": dict(event.details)}


def _draw(file: Path, timelines: Mapping[str, list[Event]]) -> None:
    """The first rounds after the first token, on one time axis."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    decoding = {title: _after_first_token(events) for title, events in timelines.items()}
    width = max(map(_first_rounds, decoding.values()))
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "timeline", "text.parse_math": False}):
        figure = Figure(figsize=(10, 0.8 + 1.2 * len(decoding)), layout="constrained")
        panels = figure.subplots(len(decoding), sharex=True, squeeze=False)[:, 0]
        for panel, (title, events) in zip(panels, decoding.items(), strict=True):
            _draw_panel(panel, title, [event for event in events if event.start < width], width)
        panels[-1].set_xlabel("milliseconds after the first token")
        legend = {
            label: handle for panel in panels for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
        }
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=6, frameon=False)
        figure.savefig(file, dpi=150, metadata={"Date": None})


def _after_first_token(events: list[Event]) -> list[Event]:
    """The later events, in milliseconds from that token."""
    zero = next((_end(event) for event in events if "tokens" in event.details), 0.0)
    later = (event for event in events if event.start >= zero)
    return [replace(event, start=(event.start - zero) * 1000, end=(_end(event) - zero) * 1000) for event in later]


def _first_rounds(events: list[Event]) -> float:
    return max([_end(event) for event in events if event.name == "verify"][:_PICTURED_ROUNDS], default=1.0)


def _draw_panel(panel: "Axes", title: str, events: list[Event], width: float) -> None:
    heights = {"draft": 1.0, "cache": 0.5, "target": 0.0}
    for name, (colour, label) in _BARS.items():
        if bars := [event for event in events if event.name == name]:
            spans = [(event.start, _end(event) - event.start) for event in bars]
            lane = heights[bars[0].lane] - 0.33, 0.66
            panel.broken_barh(spans, lane, facecolor=colour, edgecolor="white", linewidth=0.5, label=label)
    for name, (colour, marker) in _MARKS.items():
        if times := [event.start for event in events if event.name == name]:
            panel.scatter(times, [heights["cache"]] * len(times), s=22, color=colour, marker=marker, label=name)
    rounds = [event for event in events if event.name == "verify" and _end(event) <= width]
    for event in rounds:
        middle, tokens = (event.start + _end(event)) / 2, event.details.get("tokens", 0)
        panel.text(middle, heights["target"], f"+{tokens}", color="white", ha="center", va="center_baseline")
    panel.set_title(title, loc="left")
    panel.set_title(f"{sum(event.details.get('tokens', 0) for event in rounds)} tokens", loc="right")
    panel.set(xlim=(0, width), ylim=(-0.45, 1.45))
    panel.set_yticks([heights["draft"], heights["target"]], ["draft", "target"])
    panel.tick_params(axis="y", length=0)
    panel.spines[["top", "right", "left"]].set_visible(False)

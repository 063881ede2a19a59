"""A report as pictures."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from triton_ssd.bench.report import Report, cpu_name
from triton_ssd.bench.results import Result, grouped
from triton_ssd.bench.tables import describe, figure, printable

Draw = Callable[[Axes, Sequence[Result]], None]
Panels = dict[str, list[Result]]  # by title

_STYLE = {
    "text.parse_math": False,  # A $ in a name is text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "svg.fonttype": "none",
}
_COLORS = {"ar": "#8da0cb", "sd": "#66c2a5", "ssd": "#fc8d62", "auto": "#e78ac3"}
_PEER_COLOR = "#b3b3b3"


def write_plots(report: Report, folder: Path) -> None:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for name, picture in pictures(report):
            picture.savefig(folder / f"{name}.png", dpi=130)


def pictures(report: Report) -> Iterator[tuple[str, Figure]]:
    results = report.results()
    overall = results.overall()
    conditions = grouped(overall, lambda row: describe(row.condition))
    by_task = results.by_task()
    tasks = grouped(by_task, lambda row: f"{describe(row.condition)}: {printable(row.condition.task or '')}")
    loaded = overall if any(row.condition.clients > 1 for row in overall) else []
    plots: dict[str, tuple[Draw, Panels]] = {
        "speed": (_speeds, conditions),
        "first-token": (_first_tokens, conditions if report.times_prefill else {}),
        "inter-token": (_gaps, conditions),
        "tasks": (_speeds, tasks),
        "concurrency": (_load, grouped(loaded, lambda row: describe(row.condition).partition(",")[0])),
    }
    title = f"SIMULATED ({report.simulated})" if report.simulated else f"{report.setup['models'][0]}\n{cpu_name()}"
    for name, (draw, panels) in plots.items():
        if panels:
            yield name, _picture(title, draw, panels)


def _picture(title: str, draw: Draw, panels: Panels) -> Figure:
    heights = [1.1 + 0.27 * len(rows) for rows in panels.values()]
    picture = Figure(figsize=(8, 0.6 + sum(heights)), layout="constrained")
    picture.suptitle(title, fontsize=10, wrap=True)
    grid = picture.add_gridspec(len(panels), height_ratios=heights)
    for number, (heading, rows) in enumerate(panels.items()):
        draw(picture.add_subplot(grid[number], title=heading), rows)
    return picture


def _speeds(axes: Axes, rows: Sequence[Result]) -> None:
    _bars(axes, rows, [row.speed or 0 for row in rows], [row.repeats for row in rows], ".1f")
    kind = "decode" if rows[0].condition.clients == 1 else "total"
    axes.set_xlabel(f"{kind} tokens/s; a dot for each repeat")


def _first_tokens(axes: Axes, rows: Sequence[Result]) -> None:
    _bars(axes, rows, [row.first_token_seconds * 1000 for row in rows], [[]] * len(rows), ".0f")
    axes.set_xlabel("mean ms to the first token")


def _gaps(axes: Axes, rows: Sequence[Result]) -> None:
    counted = [(place, row.inter_token_percentiles) for place, row in enumerate(rows) if row.inter_token_percentiles]
    for index, (name, marker) in enumerate({"p50": "o", "p90": "s", "p99": "x"}.items()):
        times = [astuple(each)[index] * 1000 for _, each in counted]
        axes.plot(times, [place for place, _ in counted], marker, label=name, clip_on=False)
    axes.set_yticks(range(len(rows)), [row.label.name for row in rows])
    axes.set(xlabel="ms between tokens", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _load(axes: Axes, rows: Sequence[Result]) -> None:
    for label, own in grouped(rows, lambda row: row.label).items():
        speeds = [row.total_tokens_per_second or 0 for row in own]
        axes.plot([row.condition.clients for row in own], speeds, "o-", label=label.name)
    axes.set(xlabel="clients", ylabel="total tokens/s", ylim=(0, None))
    axes.set_xticks(sorted({row.condition.clients for row in rows}))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _bars(axes: Axes, rows: Sequence[Result], values: Sequence[float], dots: Sequence[list[float]], spec: str) -> None:
    axes.barh(range(len(rows)), values, color=[_COLORS.get(row.label.mode, _PEER_COLOR) for row in rows])
    for place, (value, own) in enumerate(zip(values, dots, strict=True)):
        axes.plot(own, [place] * len(own), "k.", markersize=4)
        axes.annotate(figure(value, spec), (max([value, *own]), place), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [row.label.name for row in rows])
    axes.margins(x=0.1)
    axes.invert_yaxis()

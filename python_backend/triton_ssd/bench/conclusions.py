"""What a report comes to, in sentences."""

from collections.abc import Iterator, Sequence

from triton_ssd.bench.lineup import choices_of
from triton_ssd.bench.measure import Label
from triton_ssd.bench.report import Report
from triton_ssd.bench.results import Result, Speedup, grouped
from triton_ssd.bench.tables import describe
from triton_ssd.config.settings import flag_name
from triton_ssd.speculation.config import Mode


def conclusion(report: Report) -> str:
    """What won under the first condition, and what to do about it."""
    results = report.results()
    overall = results.overall()
    rows = [row for row in overall if row.condition == overall[0].condition and row.speed]
    if len(rows) < 2:
        return "There is nothing to compare. Name more with --modes, or use prompts that call for longer answers."
    ranked = _fastest_first(rows)
    best = ranked[0]
    auto = next((label for label in ranked if label in report.served and label.name == Mode.AUTO), None)
    rival = ranked[1] if auto is None or auto is best else auto
    lead = results.speedup(overall[0].condition, best, rival)
    won = f"{best.name} was the fastest, at {lead} times the speed of {rival.name}"
    if best is auto:
        return f"{won}. Keep the default mode."
    if not (lead and lead.is_gain):
        return f"{won}, which is within the noise. {'Keep the default mode' if auto else 'Use more --num-prompts'}."
    if best not in report.served:
        return f"{won}. Run `triton-ssd tune` to see whether other settings close the gap."
    flags = "".join(f" --{flag_name(name)} {value}" for name, value in choices_of(best).items())
    return f"{won}. To use it, serve with --mode {best.mode}{flags}."


def gpu_conclusions(report: Report) -> Iterator[str]:
    """Sets the server's fastest speculation against the fastest peer on GPUs, or mode on fewer of them."""
    results = report.results()
    for condition, rows in grouped(results.overall(), lambda row: row.condition).items():
        ranked = [label for label in _fastest_first(rows) if label.gpus]
        speculating = [label for label in ranked if label in report.served and label.mode != Mode.AR]
        if not speculating:
            continue
        ours = speculating[0]
        rivals = [label for label in ranked if label not in report.served or label.gpus != ours.gpus]
        if rivals and (lead := results.speedup(condition, ours, rivals[0])):
            yield f"{describe(condition)}: {what_gpus_buy(ours, rivals[0], lead)}"


def what_gpus_buy(label: Label, rival: Label, lead: Speedup) -> str:
    """Both have GPUs, and `lead` is the first one's speed over the second one's."""
    per_gpu = lead.per_gpu(label, rival)
    assert label.gpus and rival.gpus and per_gpu
    gpus = "1 GPU" if label.gpus == 1 else f"{label.gpus} GPUs"
    facts = f"{label.name} on {gpus} has {lead} times the speed of {rival.name} on {rival.gpus}"
    if (more := label.gpus - rival.gpus) <= 0:
        return f"{facts}."
    if per_gpu.is_gain:
        bought = "faster answers, and more tokens for each GPU"
    elif not lead.is_gain:
        bought = "nothing" if lead.is_loss else "nothing beyond the noise"
    else:
        bought = f"faster answers, but {'fewer' if per_gpu.is_loss else 'about as many'} tokens for each GPU"
    further = "The further GPU buys" if more == 1 else f"The {more} further GPUs buy"
    return f"{facts}, or {per_gpu} times per GPU. {further} {bought}."


def _fastest_first(rows: Sequence[Result]) -> list[Label]:
    return [row.label for row in sorted(rows, key=lambda row: row.speed or 0, reverse=True)]

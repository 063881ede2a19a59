"""Searches the controls of `sd` and `ssd` one at a time, judges whether SSD pays, and writes the settings file."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomlkit

from triton_ssd.bench.conclusions import what_gpus_buy
from triton_ssd.bench.lineup import CONTROLS, Choices, choices_of, label_of
from triton_ssd.bench.measure import Label, Progress, Wave, measure, warm_up
from triton_ssd.bench.report import Report
from triton_ssd.bench.results import Speedup, speed, speedup
from triton_ssd.bench.server import BenchServer
from triton_ssd.bench.workload import Workload
from triton_ssd.checkpoints.hub import is_folder_name
from triton_ssd.config.settings import Settings, flag_name
from triton_ssd.config.settings_schema import KEY_VARIABLE
from triton_ssd.errors import StartupError
from triton_ssd.speculation.config import Mode

Race = Callable[[str, Sequence[Label]], Mapping[Label, float]]  # times the labels together, under a step's name

# Each step tries these in place of what is best so far, which at first is the mode's defaults.
_STEPS: Mapping[str, Sequence[Choices]] = {
    "proposal": [{"proposal": "chain"}],
    "lookahead": [*({"lookahead": tokens} for tokens in (3, 7)), *({"confidence": least} for least in (0.2, 0.4))],
    "branches": [{"branches": count} for count in (4, 16)],
    "fallback": [{"fallback": name} for name in ("short", "ngram")],
    "long match": [{"long_match": 0}],
}
_MARGIN = 1.02  # what a change must gain, so that noise alone seldom adds a setting
_SHARED = "Draft and target share a device here. SSD needs compute that the target cannot use: see --draft-device."
_PADDED = (
    "On this engine, ar pays for the whole lookahead in every round, so these ratios to it are too high. "
    "`triton-ssd bench` also times the engine without speculation."
)


def tune(server: BenchServer, workload: Workload, progress: Progress, show: Callable[[str], None]) -> Report:
    """Searches on some prompts, and times the winners on the others, since a winner has also had the most luck."""
    workload.check(server.tokenizer, server.plans[0].max_context)
    trial, final = workload.split()

    def run(labels: Sequence[Label], part: Workload, reuse_prompts: bool) -> Report:
        contenders, waves = server.contenders(labels), part.waves(server.tokenizer)
        warm_up(contenders, waves, progress)
        done = list(measure(contenders, waves, part.repeats, progress, reuse_prompts))
        return replace(Report.empty(server, part, labels), waves=done, complete=True)

    def race(step: str, labels: Sequence[Label]) -> dict[Label, float]:
        report = run(labels, trial, reuse_prompts=True)
        speeds = {label: speed(report.waves, own) or 0 for label, own in zip(labels, report.served, strict=True)}
        figures = (f"  {tokens:7.1f}  {label.name}" for label, tokens in speeds.items())
        show("\n".join([f"Tokens/s by {step}:", *figures]))
        return speeds

    target, *draft = server.plans
    modes = [Mode.SD, Mode.SSD] if draft else [Mode.SD]
    best = search(modes, server.settings.given(), target.capacity.lookahead, race)
    return run([Label(Mode.AR.value), *best, Label(Mode.AUTO.value)], final, reuse_prompts=False)


def search(modes: Sequence[str], held: Collection[str], longest: int, race: Race) -> list[Label]:
    """The best of each mode. The `held` controls stay as the server has them, and no lookahead exceeds `longest`."""
    best = [Label(str(mode)) for mode in modes]
    for step, options in _STEPS.items():
        allowed = [each for each in options if not each.keys() & held and int(each.get("lookahead") or 0) <= longest]
        rivals = {label: _variations(label, allowed) for label in best}
        if entrants := [each for label in best if rivals[label] for each in (label, *rivals[label])]:
            speeds = race(step, entrants)
            best = [_winner(label, rivals[label], speeds) if rivals[label] else label for label in best]
    return best


def _variations(label: Label, options: Sequence[Choices]) -> list[Label]:
    fitting = (each for each in options if all(label.mode in CONTROLS[control] for control in each))
    return [label_of(label.mode, {**choices_of(label), **each}) for each in fitting]


def _winner(incumbent: Label, rivals: Sequence[Label], speeds: Mapping[Label, float]) -> Label:
    rival = max(rivals, key=speeds.__getitem__)
    return rival if speeds[rival] > speeds[incumbent] * _MARGIN else incumbent


@dataclass(frozen=True)
class Verdict:
    ssd_over: dict[str, Speedup]  # `ar` and the best `sd`; empty without a draft model
    fastest: Label  # of the fixed modes
    over_auto: Speedup
    chosen: Label
    over_plain: Speedup  # of the chosen one
    labels: dict[str, Label]  # by mode

    @property
    def ssd_pays(self) -> bool | None:
        """It is None if that is too close to call."""
        if not self.ssd_over or any(each.is_loss for each in self.ssd_over.values()):
            return False
        return True if all(each.is_gain for each in self.ssd_over.values()) else None

    def sentences(self) -> Iterator[str]:
        if self.ssd_over:
            answers = {True: "SSD pays here", False: "SSD does not pay here", None: "SSD is too close to call here"}
            over_ar, over_sd = self.ssd_over[Mode.AR], self.ssd_over[Mode.SD]
            yield f"{answers[self.ssd_pays]}: it has {over_ar} times the speed of ar, and {over_sd} times that of sd."
            yield from self._on_gpus()
        else:
            yield "SSD does not pay here: it needs a draft model, and the proposals come from n-grams."
        yield f"The fastest fixed choice is {self.fastest.name}, at {self.over_auto} times the speed of auto."
        reason = "" if self.chosen == self.fastest else ", which nothing clearly beats and which follows the load"
        yield f"Chosen: {self.chosen.name}{reason}. It has {self.over_plain} times the speed of plain decoding."

    def _on_gpus(self) -> Iterator[str]:
        """Says what the draft's GPU buys, if it has one that the target does not use."""
        plain, ssd = self.labels[Mode.AR], self.labels[Mode.SSD]
        if not plain.gpus or plain.gpus == ssd.gpus:
            return
        yield what_gpus_buy(ssd, plain, self.ssd_over[Mode.AR])
        yield (
            "The models of sd take turns, so its draft could share a GPU with the target, if it fits there. "
            f"At the same speed, ssd would have {self.ssd_over[Mode.SD].per_gpu(ssd, plain)} times as much per GPU."
        )
        if self.chosen == plain:
            yield "To free the draft's GPU, serve with --draft ngram."

    def caveats(self, server: BenchServer) -> Iterator[str]:
        if not self.ssd_pays and server.shares_a_device:
            yield _SHARED
        if server.plans[0].capabilities.fixed_lookahead:
            yield _PADDED

    def as_json(self) -> dict[str, Any]:
        verdict = {"ssd_pays": self.ssd_pays, "chosen": self.chosen.name, "gpus": self.chosen.gpus}
        return verdict | {"summary": list(self.sentences())}


def judge(waves: Sequence[Wave]) -> Verdict:
    """The waves have one contender of each mode."""

    def over(label: Label, other: Label) -> Speedup:
        if not (result := speedup(waves, label, other)):
            raise StartupError("The answers were too short to time.", "Use prompts that call for longer ones.")
        return result

    labels = {label.mode: label for label in waves[0].runs}
    auto, ssd = labels[Mode.AUTO], labels.get(Mode.SSD)
    fastest = max((label for label in labels.values() if label != auto), key=lambda label: speed(waves, label) or 0)
    chosen = fastest if over(fastest, auto).is_gain else auto
    ssd_over = {str(mode): over(ssd, labels[mode]) for mode in (Mode.AR, Mode.SD)} if ssd else {}
    return Verdict(ssd_over, fastest, over(fastest, auto), chosen, over(chosen, labels[Mode.AR]), labels)


def settings_file(settings: Settings, chosen: Label, comments: Sequence[str]) -> str:
    """What the user gave, and what was chosen. It names both models, and holds in any working directory."""
    values = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"api_key"})
    for role, name in {"target": settings.target, "draft": settings.draft_model}.items():
        if name:
            values[role] = str(Path(name).expanduser().absolute()) if is_folder_name(name) else name
    for setting in values.keys() & {"chat_template", "api_key_file"}:
        values[setting] = str(Path(values[setting]).expanduser().absolute())
    values |= {"mode": chosen.mode, **choices_of(chosen)}
    document = tomlkit.document()
    for comment in comments:
        document.add(tomlkit.comment(comment))
    if settings.api_key:
        document.add(tomlkit.comment(f"The API key is left out: give it in {KEY_VARIABLE}."))
    document.add(tomlkit.nl())
    document.update({flag_name(name): value for name, value in values.items()})
    return tomlkit.dumps(document)

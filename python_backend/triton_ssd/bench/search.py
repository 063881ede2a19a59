"""Finds the fastest settings of `sd` and of `ssd`: one control at a time, with the others at their best so far."""

from collections.abc import Callable, Collection, Mapping, Sequence

from triton_ssd.bench.contenders import Label
from triton_ssd.bench.lineup import CONTROLS, Choices, choices_of, label_of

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


def search(modes: Sequence[str], held: Collection[str], longest: int, race: Race) -> list[Label]:
    """The best of each mode. The `held` controls stay as the server has them, and no lookahead exceeds `longest`."""
    best = [Label(str(mode)) for mode in modes]
    for step, options in _STEPS.items():
        allowed = [each for each in options if not each.keys() & held and int(each.get("lookahead") or 0) <= longest]
        rivals = {label: own for label in best if (own := _variations(label, allowed))}
        if rivals:
            speeds = race(step, [each for label, own in rivals.items() for each in (label, *own)])
            best = [_winner(label, rivals[label], speeds) if label in rivals else label for label in best]
    return best


def _variations(label: Label, options: Sequence[Choices]) -> list[Label]:
    fitting = (each for each in options if all(label.mode in CONTROLS[control] for control in each))
    return [label_of(label.mode, {**choices_of(label), **each}) for each in fitting]


def _winner(incumbent: Label, rivals: Sequence[Label], speeds: Mapping[Label, float]) -> Label:
    rival = max(rivals, key=speeds.__getitem__)
    return rival if speeds[rival] > speeds[incumbent] * _MARGIN else incumbent

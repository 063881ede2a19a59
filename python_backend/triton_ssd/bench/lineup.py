"""Who is timed: the contenders that `--modes`, `--lookaheads`, `--vary` and `--openai` name."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from triton_ssd.bench.measure import Label, Value
from triton_ssd.bench.peers import PEERS, PeerConfig
from triton_ssd.config.settings import Settings, flag_name
from triton_ssd.engines.choices import EngineName
from triton_ssd.errors import StartupError
from triton_ssd.speculation.config import Mode

# What a request can set, and the modes that a sweep of it applies to. `auto` is there to choose for itself.
CONTROLS: Mapping[str, tuple[str, ...]] = {
    "lookahead": (Mode.SD, Mode.SSD),
    "proposal": (Mode.SD, Mode.SSD),
    "confidence": (Mode.SD, Mode.SSD),
    "long_match": (Mode.SD, Mode.SSD),
    "fast_forward": (Mode.SD, Mode.SSD),
    "guesses": (Mode.SD, Mode.SSD),
    "branches": (Mode.SSD,),
    "spread": (Mode.SSD,),
    "fallback": (Mode.SSD,),
}
_UNSET = "default"
_MAX_CONTENDERS = 256

Choices = Mapping[str, Value | None]  # by control; None leaves one to the server


@dataclass(frozen=True)
class Lineup:
    served: Sequence[Label]
    peers: PeerConfig
    openai: Sequence[str]  # each as NAME=URL
    openai_key: str | None

    @property
    def has_peers(self) -> bool:
        return bool(self.peers.names or self.openai)

    def with_baselines(self, engine: EngineName) -> Self:
        """Where `ar` pays for a fixed lookahead, the engine's own peers join it, unless the user has named one."""
        baselines = [name for name, peer in PEERS.items() if peer.baseline_of == engine]
        if set(baselines) & set(self.peers.names) or all(label.mode != Mode.AR for label in self.served):
            return self
        return replace(self, peers=replace(self.peers, names=[*self.peers.names, *baselines]))

    def alone(self) -> Iterator[PeerConfig]:
        """The peers that need the GPUs to themselves. One that speculates gets each lookahead of `sd` and `ssd`."""
        lookaheads = dict.fromkeys(label.lookahead for label in self.served if label.mode in CONTROLS["lookahead"])
        return self.peers.alone(list(lookaheads) or [None])


def parse_lineup(modes: str, sweeps: Sequence[str], peers: Sequence[str]) -> tuple[list[Label], list[str]]:
    """The server's contenders, and the peers that were named. A sweep is such as `branches=4,8`."""
    values = _parse_sweeps(sweeps)
    entries = list(dict.fromkeys(entry.strip().lower() for entry in modes.split(",")))
    labels = [label for entry in entries if entry not in peers for label in _labels(entry, values, peers)]
    for control in values:
        if not set(CONTROLS[control]) & set(entries):
            remedy = f"Add {' or '.join(CONTROLS[control])} to --modes."
            raise StartupError(f"No mode here takes a sweep of {flag_name(control)}.", remedy)
    return list(dict.fromkeys(labels)), [entry for entry in entries if entry in peers]


def label_of(mode: str, choices: Choices) -> Label:
    given = {name: value for name in CONTROLS if (value := choices.get(name)) is not None}
    lookahead = given.pop("lookahead", None)
    return Label(str(mode), None if lookahead is None else int(lookahead), tuple(given.items()))


def choices_of(label: Label) -> dict[str, Value]:
    return ({"lookahead": label.lookahead} if label.lookahead else {}) | dict(label.overrides)


def _labels(entry: str, sweeps: Mapping[str, Sequence[Value | None]], peers: Sequence[str]) -> list[Label]:
    """`ssd` takes every combination of the sweeps. `ssd:lookahead=4:branches=8` is just what it says."""
    mode, *own = (part.strip() for part in entry.split(":"))
    if mode not in list(Mode):
        raise StartupError(f"--modes cannot hold {entry!r:.80}.", f"Use some of {','.join([*Mode, *peers])}.")
    if own:
        return [label_of(mode, {control: values[0] for control, values in _parse_sweeps(own).items()})]
    swept = {control: values for control, values in sweeps.items() if mode in CONTROLS[control]}
    if (count := math.prod(map(len, swept.values()))) > _MAX_CONTENDERS:
        raise StartupError(f"The sweeps make {count} contenders of {mode}.", f"Keep to {_MAX_CONTENDERS}.")
    return [label_of(mode, dict(zip(swept, values, strict=True))) for values in product(*swept.values())]


def _parse_sweeps(sweeps: Sequence[str]) -> dict[str, list[Value | None]]:
    parsed: dict[str, list[Value | None]] = {}
    for sweep in sweeps:
        name, equals, values = sweep.lower().partition("=")
        control = name.strip().replace("-", "_")
        if not equals or control not in CONTROLS:
            remedy = f"Write such as branches=8, with one of {', '.join(map(flag_name, CONTROLS))}."
            raise StartupError(f"A request cannot set {sweep!r:.80}.", remedy)
        if control in parsed:
            raise StartupError(f"{flag_name(control)} is given twice.", "Keep one of them.")
        parsed[control] = [_value(control, text.strip()) for text in values.split(",")]
    return parsed


def _value(control: str, text: str) -> Value | None:
    """The value is checked like the server's setting of that name."""
    return None if text == _UNSET else Settings.parse({control: text}).model_dump(mode="json")[control]

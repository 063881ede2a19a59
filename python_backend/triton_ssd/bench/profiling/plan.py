"""What `profile` measures: the loads on the ensemble, and the variants of the orchestrator."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

from triton_ssd.config.settings import Settings
from triton_ssd.errors import StartupError
from triton_ssd.speculation.config import Mode
from triton_ssd.speculation.paths import MAX_LOOKAHEAD

CLIENTS, LOOKAHEADS, BRANCH_COUNTS = (1, 2, 4, 8), (3, 5, 7), (4, 16)


class Variant(NamedTuple):
    mode: Mode
    lookahead: int
    branches: int | None = None  # Only `ssd` has any.

    @property
    def parameters(self) -> dict[str, str]:
        """As config.pbtxt has them."""
        return {name: str(value) for name, value in self._asdict().items() if value}

    @property
    def flags(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in self.parameters.items())


@dataclass(frozen=True)
class ProfilePlan:
    served: Variant  # what the settings give. The loads meet this one, and the sweep starts with it.
    swept: Sequence[Variant]
    clients: Sequence[int]  # rising. The sweep has the first.

    @classmethod
    def of(cls, settings: Settings, clients: Sequence[int], lookaheads: Sequence[int], branches: Sequence[int]) -> Self:
        """An empty list stands for the defaults that the settings allow."""
        mode = _fixed_mode(settings)
        if branches and mode != Mode.SSD:
            raise StartupError("--branch-counts needs ssd: sd has no branches.", "Leave it out.")
        clients = _within("--clients", clients, CLIENTS, settings.max_sequences, "--max-sequences")
        lookaheads = _within("--lookaheads", lookaheads, LOOKAHEADS, MAX_LOOKAHEAD)
        lookahead = settings.lookahead_ceiling
        if mode == Mode.SD:
            return cls(Variant(mode, lookahead), [Variant(mode, each) for each in lookaheads], clients)
        branches = _within("--branch-counts", branches, BRANCH_COUNTS, settings.cache_capacity, "--cache-capacity")
        served = Variant(mode, lookahead, settings.branches or settings.cache_capacity)
        return cls(served, [Variant(mode, *each) for each in product(lookaheads, branches)], clients)


def _fixed_mode(settings: Settings) -> Mode:
    """`auto`, the default of `serve`, would change its mode under a measurement."""
    if settings.mode == Mode.AUTO:
        return Mode.SSD if settings.draft_model else Mode.SD
    if settings.mode == Mode.AR:
        raise StartupError("--mode ar has no lookahead to sweep.", "Use sd or ssd. `triton-ssd bench` also times ar.")
    if settings.mode == Mode.SSD and not settings.draft_model:
        raise StartupError("--mode ssd needs a draft model, and --draft is ngram.", "Name one, or use --mode sd.")
    return settings.mode


def _within(flag: str, given: Sequence[int], defaults: Sequence[int], most: int, limit: str = "") -> list[int]:
    """Beyond the limit, a value would not take effect."""
    if given and max(given) > most:
        remedy = f"Use 1..{most}, or raise {limit}." if limit else f"Use 1..{most}."
        raise StartupError(f"{flag} cannot be {max(given)}.", remedy)
    return sorted(given or {min(value, most) for value in defaults})

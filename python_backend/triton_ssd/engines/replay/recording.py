"""What a simulation knows before its server starts."""

from dataclasses import dataclass

import numpy as np

from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.paths import Tokens

# Rows and milliseconds on an H100, for the shapes of Llama-3.1-8B and Llama-3.2-1B, by `benchmarks/passes.py`.
_VERIFICATION = (1, 8, 32, 512, 2**21), (6.56, 6.83, 7.15, 27.01, 27.01 * 2**12)
_STEP = (1, 64, 2**21), (1.48, 2.21, 0.0116 * 2**21)


@dataclass(frozen=True)
class Costs:
    """The seconds of a pass. For other numbers of rows, they are scaled by the curves of an H100."""

    verification: float  # of 8 rows
    draft_step: float  # of 24 rows

    def verifying(self, rows: int) -> float:
        return float(self.verification * np.interp(rows, *_VERIFICATION) / np.interp(8, *_VERIFICATION))

    def drafting(self, rows: int) -> float:
        return float(self.draft_step * np.interp(rows, *_STEP) / np.interp(24, *_STEP))

    def __str__(self) -> str:
        return f"{self.verification * 1000:g} ms a verification, {self.draft_step * 1000:g} ms a draft step"


@dataclass(frozen=True)
class Recording:
    """Under shared noise the text does not depend on what was drafted, so one text serves every mode and setting."""

    prompt: Tokens
    sampling: Sampling
    text: Tokens
    answers_file: bytes = b""  # The path of the draft's answers. It is bytes because a stub's file names are ASCII.


@dataclass(frozen=True)
class Simulation:
    recordings: tuple[Recording, ...]
    costs: Costs

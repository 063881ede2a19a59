"""The range of a number. Each is stated once, and the API, the settings, the flags and the pipeline all check by it."""

from typing import Any, NamedTuple

from triton_ssd.errors import RequestError


class Range(NamedTuple):
    low: float
    high: float
    excludes_low: bool = False

    @property
    def bounds(self) -> dict[str, Any]:
        """The arguments for pydantic's `Field`."""
        return {"gt" if self.excludes_low else "ge": self.low, "le": self.high}

    @property
    def span(self) -> str:
        """The short form, for use in brackets: "1 to 256"."""
        return str(self).removeprefix("from ")

    def __str__(self) -> str:
        low, high = (f"{end:g}" if isinstance(end, float) else end for end in (self.low, self.high))
        return f"above {low} and up to {high}" if self.excludes_low else f"from {low} to {high}"

    def check(self, name: str, *values: float | None) -> None:
        """None passes, since it stands for a value that was left out. NaN does not."""
        for value in values:
            if value is not None and (not self.low <= value <= self.high or (self.excludes_low and value == self.low)):
                raise RequestError(f"out of range: {name} must be {self}")


MAX_INT = 2**31 - 1
NATURAL = Range(0, MAX_INT)  # token ids and counts of tokens
NATURAL_OR_OFF = Range(-1, MAX_INT)
POSITIVE = Range(1, MAX_INT)
UNIT = Range(0, 1)  # probabilities and shares

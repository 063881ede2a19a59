"""Terminals for the numbers within bounds, written out or with an exponent.

A positive number is 0.DIGITS times ten to its **order**. No regular expression compares every spelling with a bound,
since zeros and exponent can offset each other without end. And a mantissa that is no valid number by itself is a trap:
a model that meant just that number must add an exponent. So where there is a bound or a step, an exponent follows a
mantissa from 1 to below 10, as every encoder writes it, and others from 0.1 to below 1000 only if they need none.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from triton_ssd.text.grammars.digits import numerals
from triton_ssd.text.grammars.rules import Rules, UnenforceableError

_ANY = r"/(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_OTHER_MANTISSAS = (0, 2, 3)  # their orders
_ZEROS = "0{1,16}"  # where no other digit may follow. They change no value, and a model could go on for ever.
_ZERO = rf"/-?0(\.{_ZEROS})?([eE][+-]?[0-9]{{1,3}})?/"
_PLACES = 19  # after the point of a mantissa, and in a long division: all that 64 bits have
_DIVIDED_PLACES = 4  # after the point of a mantissa in a long division
_LARGEST_DIVISOR = 1024
_SMALLEST, _LARGEST = Decimal("1e-990"), Decimal("1e990")  # in place of a bound that is not given
_LARGEST_MULTIPLE = Decimal(repr(sys.float_info.max))  # A client would read a larger one as infinity.
_UP, _DOWN = Context(40, ROUND_CEILING), Context(40, ROUND_FLOOR)  # for a bound with more digits


class Interval(NamedTuple):
    """The multiples of `step` from `low` to `high`, with both."""

    low: Decimal | None
    high: Decimal | None
    step: Fraction | None

    def holds(self, value: Decimal) -> bool:
        within = (self.low is None or self.low <= value) and (self.high is None or value <= self.high)
        return within and not (self.step and Fraction(value) % self.step)


def exact(number: float) -> Decimal:
    """As the schema spelt it."""
    return Decimal(repr(number))


def beyond(bound: float, direction: int) -> Decimal:
    """The nearest value that is past an exclusive bound, also once a client has read it as a double."""
    if abs(bound) >= (2**53 if isinstance(bound, int) else sys.float_info.max):
        return Decimal(int(exact(bound)) + direction)
    return exact(math.nextafter(bound, direction * math.inf))


def equal_to(value: Decimal) -> str:
    if not value:
        return _ZERO
    digits, power = _digits(value), value.adjusted()
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    exponent = rf"\+?0{{0,2}}{power}" if power > 0 else f"-0{{0,2}}{-power}" if power else "[+-]?0{1,3}"
    spellings = f"{whole}{_decimals(fraction.rstrip('0'))}|{digits[0]}{_decimals(digits[1:])}[eE]{exponent}"
    return f"/{'-' * (value < 0)}({spellings})/"


def within(rules: Rules, interval: Interval) -> str:
    """Empty if there is no such number. Raises UnenforceableError for the step."""
    low, high, step = interval
    magnitudes = _Magnitudes(rules, Context(1000).divide(step.numerator, step.denominator) if step else None)
    ways = [_ZERO] if interval.holds(Decimal(0)) else []
    mirrored = (None if bound is None else bound.copy_negate() for bound in (high, low))
    for sign, (least, most) in (("", (low, high)), ('"-" ', mirrored)):
        least = max(least or Decimal(0), Decimal(0))
        found = list(magnitudes.between(least, most)) if least or most is not None or step else [_ANY]
        ways += [sign + rules.any_of(found)] if found else []
    return rules.any_of(ways) if ways else ""


class _State(NamedTuple):
    """Where a number stands after some of its digits."""

    before: int  # the digits that are left before the point; past it, minus those after it
    low: str  # what the remaining digits must reach
    high: str | None  # and may not pass
    remainder: int
    places: int  # that it may have after the point
    exponents: tuple[int, int] | None  # the least and the most, unless it is written out

    def after(self, digit: int, divisor: int) -> "_State":
        low = self.low[1:] if self.low.startswith(str(digit)) else ""
        high = self.high[1:] if self.high is not None and (self.high or "0").startswith(str(digit)) else None
        remainder = (self.remainder * 10 + digit) % divisor
        return self._replace(before=self.before - 1, low=low, high=high, remainder=remainder)


class _Magnitudes:
    """Positive numbers, digit by digit. `&` and `~` would be shorter, but llguidance runs out of fuel on them."""

    def __init__(self, rules: Rules, step: Decimal | None) -> None:
        self._rules, self._step = rules, step
        self._divisor = int(_digits(step)) if step else 1  # The step is this, times ten to the power.
        self._power = step.adjusted() + 1 - len(str(self._divisor)) if step else -sys.maxsize
        if self._divisor > _LARGEST_DIVISOR:
            raise UnenforceableError(f"its digits make a number over {_LARGEST_DIVISOR}")
        self._rest = cache(self._unfinished)

    def between(self, least: Decimal, most: Decimal | None) -> Iterator[str]:
        largest = _LARGEST_MULTIPLE if self._step else _LARGEST
        least = _UP.plus(max(least, self._step or _SMALLEST))
        most = _DOWN.plus(largest if most is None else min(most, largest))
        if least > most:
            return
        first, last = least.adjusted() + 1, most.adjusted() + 1
        mantissas = {1: _PLACES if self._divisor == 1 else _DIVIDED_PLACES}  # by their order, with their places
        for own in _OTHER_MANTISSAS:
            if self._divisor == 1 and self._power <= 0 and least <= Decimal(10) ** (own - 1) and 10**own <= most:
                mantissas[own] = min(_PLACES, -self._power)
        spans = [(first, first, _digits(least), _digits(most) if first == last else None)]
        spans += [(first + 1, last - 1, "", None)] * (first + 1 < last) + [(last, last, "", _digits(most))] * (
            first < last
        )
        for start, end, low, high in spans:
            for own, places in mantissas.items():
                yield from self._starting(_State(own, low, high, 0, places, (start - own, end - own)))
            yield from self._written_out(start, end, low, high)

    def _written_out(self, first: int, last: int, low: str, high: str | None) -> Iterator[str]:
        if self._divisor > 1:
            last = min(last, self._power + _PLACES + 1)
        elif first < last:  # Many orders at once.
            if last > 0:
                yield f"/[1-9]{self._any_digits(max(first, 1) - 1, last - 1)}/"
                last = 0
            if first <= last and not self._step:
                yield rf"/0\.0{{{-last},{-first}}}[1-9][0-9]*/"
                last = first - 1
        for order in range(first, last + 1):
            yield from self._starting(_State(order, low, high, 0, max(-self._power, 0), None))

    def _starting(self, state: _State) -> Iterator[str]:
        if digits := self._next_digit(state, smallest=1):
            leading = "0." + "0" * -state.before if state.before < 0 else "0" * (not state.before)
            yield f'"{leading}" {digits}'

    def _unfinished(self, state: _State) -> str:
        """Digits of which one is no zero."""
        if state.low or state.high is not None or self._divisor > 1 or (state.exponents and self._step):
            return self._next_digit(state, smallest=0)
        if state.exponents:
            digits = _any_digits(state.before, state.before, state.places, zeros="")
            return self._rules.terminal(f"/{digits}{_exponent(*state.exponents)}/")
        return self._rules.terminal(f"/{self._any_digits(state.before, state.before)}/")

    def _any_digits(self, least: int, most: int) -> str:
        if self._power <= 0:
            return _any_digits(least, most, -self._power if self._step else None, zeros=f"({_ZEROS})?")
        return rf"[0-9]{{{least - self._power},{most - self._power}}}0{{{self._power}}}(\.{_ZEROS})?"

    def _next_digit(self, state: _State, smallest: int) -> str:
        if state.before <= max(-state.places, self._power - (state.exponents or (0, 0))[1]):
            return ""
        branches: defaultdict[str, str] = defaultdict(str)
        largest = 9 if state.high is None else int(state.high[:1] or 0)
        for digit in range(max(smallest, int(state.low[:1] or 0)), largest + 1):
            later = state.after(digit, self._divisor)
            for way in (later.high != "" and self._rest(later), digit and not later.low and self._finished(later)):
                if way:
                    branches[way] += str(digit)
        point = r"\." * (not state.before)
        ways = [f"/{point}[{digits}]/ {way}" for way, digits in branches.items()]
        return self._rules.any_of(ways) if ways else ""

    def _finished(self, state: _State) -> str:
        """Zeros alone."""
        if (spare := _spare_tens(state.remainder, self._divisor)) is None:
            return ""
        least, most = state.exponents or (0, 0)
        if (least := max(least, self._power + spare - state.before)) > most:
            return ""
        zeros = f"({_ZEROS})?" if state.before < 0 else rf"0{{{state.before}}}(\.{_ZEROS})?"
        return self._rules.terminal(f"/{zeros}{_exponent(least, most) if state.exponents else ''}/")


@cache
def _spare_tens(remainder: int, divisor: int) -> int | None:
    """How many zeros more than the step has would leave no remainder, if any number would."""
    return next((tens for tens in range(divisor.bit_length()) if not remainder * 10**tens % divisor), None)


def _any_digits(least: int, most: int, places: int | None, zeros: str) -> str:
    """With so many before the point, as `_State.before` counts them, and after so many places only zeros."""
    if least < 0:
        return ("[0-9]*" if places is None else f"[0-9]{{0,{places + least}}}") + zeros
    fraction = "[0-9]+" if places is None else f"[0-9]{{1,{places}}}" if places else "0"
    return rf"[0-9]{{{least},{most}}}(\.{fraction}{zeros})?"


@cache
def _exponent(least: int, most: int) -> str:
    ways = []
    for sign, ranges in ((r"\+?", ((least, most),)), ("-", ((-most, -least),))):
        widths = (numerals(ranges, (("", "0123456789"),) * width) for width in (1, 2, 3))
        ways += [sign + each for each in widths if each]
    return f"[eE]({'|'.join(ways)})"


def _digits(value: Decimal) -> str:
    return "".join(map(str, value.as_tuple().digits)).rstrip("0")


def _decimals(fraction: str) -> str:
    return rf"\.{fraction}({_ZEROS})?" if fraction else rf"(\.{_ZEROS})?"

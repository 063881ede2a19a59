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
from typing import Any, NamedTuple

from triton_ssd.text.grammars.characters import numerals
from triton_ssd.text.grammars.rules import Rules, UnenforceableError
from triton_ssd.text.grammars.schemas import Node, Reader, first_with, is_number, values_of

_ANY = r"/(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_OTHER_MANTISSA_ORDERS = (0, 2, 3)
_ZEROS = "0{1,16}"  # where no other digit may follow. They change no value, and a model could go on for ever.
_ZERO = rf"/-?0(\.{_ZEROS})?([eE][+-]?[0-9]{{1,3}})?/"
_PLACES = 19  # after the point of a mantissa, and in a long division: all that 64 bits have
_DIVIDED_PLACES = 4  # after the point of a mantissa in a long division
_LARGEST_DIVISOR = 1024
_SMALLEST, _LARGEST = Decimal("1e-990"), Decimal("1e990")  # in place of a bound that is not given
_LARGEST_MULTIPLE = Decimal(repr(sys.float_info.max))  # A client would read a larger one as infinity.
_UP, _DOWN = Context(40, ROUND_CEILING), Context(40, ROUND_FLOOR)  # for a bound with more digits


class _Interval(NamedTuple):
    """The multiples of `step` from `low` to `high`, both included."""

    low: Decimal | None
    high: Decimal | None
    step: Fraction | None

    def holds(self, value: Decimal) -> bool:
        within = (self.low is None or self.low <= value) and (self.high is None or value <= self.high)
        return within and not (self.step and Fraction(value) % self.step)


def of(reader: Reader, rules: Rules, parts: Node, values: list[Any] | None, whole: bool) -> str:
    """The terminal, or "" if there is no such number. `values` are those of an `enum`."""
    lows = [*map(_exact, values_of(parts, "minimum"))]
    lows += [_beyond(bound, 1) for bound in values_of(parts, "exclusiveMinimum")]
    highs = [*map(_exact, values_of(parts, "maximum"))]
    highs += [_beyond(bound, -1) for bound in values_of(parts, "exclusiveMaximum")]
    step = unit = Fraction(1) if whole else None
    for each in map(Fraction, map(_exact, values_of(parts, "multipleOf"))):
        step = each * (step / each).numerator if step else each  # the least common multiple
    interval = _Interval(max(lows, default=None), min(highs, default=None), step)
    if values is not None:
        listed = [_exact(value) for value in values if is_number(value)]
        return rules.any_of(_equal_to(value) for value in listed if interval.holds(value))
    try:
        return rules.once(_within, interval)
    except UnenforceableError as error:
        reader.leave_out("multipleOf", first_with(parts, "multipleOf"), error)
        return rules.once(_within, interval._replace(step=unit))


def _exact(number: float) -> Decimal:
    """The decimal that the schema spelt, and not the nearest double."""
    return Decimal(repr(number))


def _beyond(bound: float, direction: int) -> Decimal:
    """The nearest value that is past an exclusive bound, also once a client has read it as a double."""
    if abs(bound) >= (2**53 if isinstance(bound, int) else sys.float_info.max):
        return Decimal(int(_exact(bound)) + direction)
    return _exact(math.nextafter(bound, direction * math.inf))


def _equal_to(value: Decimal) -> str:
    if not value:
        return _ZERO
    digits, power = _digits(value), value.adjusted()
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    if power > 0:
        exponent = rf"\+?0{{0,2}}{power}"
    elif power < 0:
        exponent = f"-0{{0,2}}{-power}"
    else:
        exponent = "[+-]?0{1,3}"
    sign = "-" if value < 0 else ""
    return f"/{sign}({whole}{_decimals(fraction.rstrip('0'))}|{digits[0]}{_decimals(digits[1:])}[eE]{exponent})/"


def _within(rules: Rules, interval: _Interval) -> str:
    low, high, step = interval
    magnitudes = _Magnitudes(rules, Context(1000).divide(step.numerator, step.denominator) if step else None)
    ways = [_ZERO] if interval.holds(Decimal(0)) else []
    for sign, least, most in (("", low, high), ('"-" ', _negated(high), _negated(low))):
        least = least if least and least > 0 else Decimal(0)
        is_unconstrained = not least and most is None and not step
        if terminal := rules.any_of([_ANY] if is_unconstrained else magnitudes.between(least, most)):
            ways.append(sign + terminal)
    return rules.any_of(ways)


class _State(NamedTuple):
    before: int  # how many digits are left before the point; past it, minus the number of those after it
    low: str  # the digits that the remaining ones must reach
    high: str | None  # the digits that they may not pass
    remainder: int  # of the digits so far, divided by those of the step
    places: int  # how many digits it may have after the point
    exponents: tuple[int, int] | None  # the least and the most, or None for a number without an exponent


class _Magnitudes:
    """Positive numbers, digit by digit. `&` and `~` would be shorter, but they are slower and run out of fuel."""

    def __init__(self, rules: Rules, step: Decimal | None) -> None:
        self._rules, self._step = rules, step
        self._divisor = int(_digits(step)) if step else 1  # The step is divisor * 10 ** power.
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
        # Only the lowest and the highest order have digits to compare with a bound.
        spans = [(first, first, _digits(least), _digits(most) if first == last else None)]
        if first + 1 < last:
            spans.append((first + 1, last - 1, "", None))
        if first < last:
            spans.append((last, last, "", _digits(most)))
        for start, end, low, high in spans:
            for own, places in self._mantissas(least, most).items():
                yield from self._starting(_State(own, low, high, 0, places, (start - own, end - own)))
            yield from self._written_out(start, end, low, high)

    def _mantissas(self, least: Decimal, most: Decimal) -> dict[int, int]:
        """The orders that a mantissa may have, each with its most places after the point."""
        if self._divisor > 1:
            return {1: _DIVIDED_PLACES}
        valid = [own for own in _OTHER_MANTISSA_ORDERS if least <= Decimal(10) ** (own - 1) and 10**own <= most]
        return {1: _PLACES} | {own: min(_PLACES, -self._power) for own in valid if self._power <= 0}

    def _written_out(self, first: int, last: int, low: str, high: str | None) -> Iterator[str]:
        if self._divisor > 1:
            last = min(last, self._power + _PLACES + 1)
        elif first < last:  # With no digits to compare or divide, one expression covers many orders.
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
            leading = "0" if state.before <= 0 else ""
            if state.before < 0:
                leading += "." + "0" * -state.before
            yield f'"{leading}" {digits}'

    def _unfinished(self, state: _State) -> str:
        """The rest of a number that still has a digit other than zero."""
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
        _, largest_exponent = state.exponents or (0, 0)
        if state.before <= max(-state.places, self._power - largest_exponent):
            return ""
        branches: defaultdict[str, str] = defaultdict(str)
        largest = 9 if state.high is None else int(state.high[:1] or 0)
        for digit in range(max(smallest, int(state.low[:1] or 0)), largest + 1):
            low = state.low[1:] if state.low.startswith(str(digit)) else ""
            high = state.high[1:] if state.high is not None and digit == largest else None
            remainder = (state.remainder * 10 + digit) % self._divisor
            later = state._replace(before=state.before - 1, low=low, high=high, remainder=remainder)
            if later.high != "" and (rest := self._rest(later)):
                branches[rest] += str(digit)
            if digit and not later.low and (zeros := self._finished(later)):
                branches[zeros] += str(digit)
        point = r"\." if state.before == 0 else ""
        return self._rules.any_of(f"/{point}[{digits}]/ {way}" for way, digits in branches.items())

    def _finished(self, state: _State) -> str:
        """The rest of a number that has only zeros left."""
        if (spare := _spare_tens(state.remainder, self._divisor)) is None:
            return ""
        least, most = state.exponents or (0, 0)
        least = max(least, self._power + spare - state.before)
        if least > most:
            return ""
        zeros = f"({_ZEROS})?" if state.before < 0 else rf"0{{{state.before}}}(\.{_ZEROS})?"
        return self._rules.terminal(f"/{zeros}{_exponent(least, most) if state.exponents else ''}/")


@cache
def _spare_tens(remainder: int, divisor: int) -> int | None:
    """How many further zeros would leave no remainder, or None if no number of them would."""
    return next((tens for tens in range(divisor.bit_length()) if not remainder * 10**tens % divisor), None)


def _any_digits(least: int, most: int, places: int | None, zeros: str) -> str:
    """From least to most digits before the point, as `_State.before` counts them. Only zeros follow the places."""
    if least < 0:
        return ("[0-9]*" if places is None else f"[0-9]{{0,{places + least}}}") + zeros
    fraction = {None: "[0-9]+", 0: "0"}.get(places, f"[0-9]{{1,{places}}}")
    return rf"[0-9]{{{least},{most}}}(\.{fraction}{zeros})?"


@cache
def _exponent(least: int, most: int) -> str:
    ways = []
    for sign, ranges in ((r"\+?", ((least, most),)), ("-", ((-most, -least),))):
        widths = (numerals(ranges, (("", "0123456789"),) * width) for width in (1, 2, 3))
        ways += [sign + each for each in widths if each]
    return f"[eE]({'|'.join(ways)})"


def _negated(bound: Decimal | None) -> Decimal | None:
    return None if bound is None else bound.copy_negate()


def _digits(value: Decimal) -> str:
    return "".join(map(str, value.as_tuple().digits)).rstrip("0")


def _decimals(fraction: str) -> str:
    return rf"\.{fraction}({_ZEROS})?" if fraction else rf"(\.{_ZEROS})?"

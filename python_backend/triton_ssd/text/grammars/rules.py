"""Collects Lark definitions. A terminal is a regular expression, in which `&` is "and" and `~` is "not"."""

import re
from collections.abc import Callable, Hashable, Iterable

from llguidance import LLMatcher, LLTokenizer

from triton_ssd.sampling.grammar import error_of, matcher_for

_BYTES = LLTokenizer("byte")  # The target's would take longer to load than most schemas to compile.
_WORD = re.compile(r"\w+")

# Any bytes at all, as "not nothing". llguidance sees at once that its complement is empty. With `.*` in its place, it
# finds that out only by trying each length that a string may have, and gives up in the middle of an answer.
ANY_BYTES = r"(~/[^\s\S]/)"


class UnenforceableError(ValueError):
    """No grammar here holds a value to some constraint. The message says why."""


class Rules:
    """Equal definitions share a name. All names start with the prefix, so that two sets fit in one grammar."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._attributes: dict[str, str] = {}  # They follow a rule's name where it is defined.
        self._matches: dict[str, bool] = {}
        self._made: dict[tuple[Hashable, ...], str] = {}

    def once(self, make: Callable[..., str], *arguments: Hashable) -> str:
        """What `make` gives for these rules. A request's tools have many of their constraints in common."""
        if (key := (make, *arguments)) not in self._made:
            self._made[key] = make(self, *arguments)
        return self._made[key]

    def terminal(self, body: str) -> str:
        return self._named(self._prefix.upper(), body)

    def rule(self, body: str) -> str:
        return self._named(self._prefix, body)

    def lazy(self, terminal: str) -> str:
        """A rule for one lexeme, which ends as soon as it matches."""
        name = self._named(self._prefix, f"({terminal})")
        self._attributes[name] = "[lazy]"
        return name

    def all_of(self, terminals: Iterable[str]) -> str:
        return self.terminal(" & ".join(terminals))

    def any_of(self, terminals: Iterable[str]) -> str:
        return self.terminal(" | ".join(terminals))

    def reserve(self) -> str:
        """The name of a rule that is needed before its body is known."""
        self._bodies[name := f"{self._prefix}{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, body: str, parametric: bool = False) -> None:
        self._bodies[name] = body
        if parametric:
            self._attributes[name] = "::_"

    def text(self, *roots: str) -> str:
        """The definitions that the roots lead to."""
        reached, found = set(roots), list(dict.fromkeys(roots))
        for name in found:
            for word in _WORD.findall(self._bodies[name]):
                if word in self._bodies and word not in reached:
                    reached.add(word)
                    found.append(word)
        return "\n".join(f"{name}{self._attributes.get(name, '')}: {self._bodies[name]}" for name in found)

    def matches_any(self, terminal: str) -> bool:
        """One that matches nothing would lead an answer into a dead end.

        It gets llguidance's own limits, which are far below those that an answer has.
        """
        if terminal not in self._matches:
            grammar = f'start: WHOLE\nWHOLE: {terminal} "\\n"\n{self.text(terminal)}'
            fault = _first_fault(LLMatcher(_BYTES, grammar, log_level=0))
            if fault and not fault.startswith("NoExtension"):
                raise UnenforceableError("it is too complex")
            self._matches[terminal] = not fault
        return self._matches[terminal]

    def _named(self, prefix: str, body: str) -> str:
        if body in self._bodies:
            return body
        name = self._names.setdefault((prefix, body), f"{prefix}{len(self._bodies)}")
        self._bodies[name] = body
        return name


def fault_of(grammar: str) -> str:
    """Why llguidance cannot compile the grammar or start on it, or nothing."""
    return _first_fault(matcher_for(_BYTES, grammar))


def _first_fault(matcher: LLMatcher) -> str:
    matcher.compute_bitmask()
    return error_of(matcher)


def repeated(symbol: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"{symbol}{{{least},{'' if most is None else most}}}"


def listed(item: str, separator: str, least: int, most: int | None) -> str:
    """At least one item."""
    if most == 1:
        return item
    return f"{item} {repeated(f'({separator} {item})', max(least - 1, 0), most and most - 1)}"

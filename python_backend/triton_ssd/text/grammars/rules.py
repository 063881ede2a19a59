"""Collects Lark definitions. A terminal is a regular expression, in which `&` is "and" and `~` is "not"."""

import re
from collections.abc import Callable, Iterable
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from triton_ssd.sampling.grammar import error_of, matcher_for

_BYTES = LLTokenizer("byte")  # The target's tokenizer would take longer to load than most schemas to compile.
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
        self.matches_any = cache(self._matches_any)
        # `once(make, *arguments)` keeps `make(rules, *arguments)`, since a request's tools share many constraints.
        self.once: Callable[..., str] = cache(lambda make, *arguments: make(self, *arguments))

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
        """Without terminals it is "", which callers take to mean that no text is allowed."""
        body = " | ".join(terminals)
        return self.terminal(body) if body else ""

    def reserve(self) -> str:
        """The name of a rule that is needed before its body is known."""
        name = f"{self._prefix}{len(self._bodies)}"
        self._bodies[name] = ""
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

    def _matches_any(self, terminal: str) -> bool:
        """A terminal that matches nothing would lead an answer into a dead end.

        This check runs under llguidance's default limits, which are far below those that an answer has.
        """
        grammar = f'start: WHOLE\nWHOLE: {terminal} "\\n"\n{self.text(terminal)}'
        fault = _first_fault(LLMatcher(_BYTES, grammar, log_level=0))
        if fault and not fault.startswith("NoExtension"):
            raise UnenforceableError("it is too complex")
        return not fault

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


def repeated_after_one(symbol: str, least: int, most: int | None) -> str:
    """The rest of a list of that length, one of whose items is written separately."""
    if most == 1:
        return ""
    return repeated(symbol, max(least - 1, 0), None if most is None else most - 1)

"""Rules for what an object holds after its opening brace: one member or more, and the closing brace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triton_ssd.text.grammars.rules import Rules, UnenforceableError, repeated

_BITS = 64  # of a rule's parameter
_MOST_MOVES = 10 * 2**9  # enough to count ten keys in any order
_MOST_COUNTED = 100

_Keys = frozenset[int]  # by their places among the named members


class Member(NamedTuple):
    rule: str  # for its key and its value
    last: str  # the same before the closing. It differs where a value's lexeme takes in what follows it.
    required: bool


@dataclass(frozen=True)
class Members:
    rules: Rules
    comma: str
    closing: str
    named: Sequence[Member]
    other: Member | None  # one with a further key, if there may be any

    def in_order(self) -> str:
        others = [self._listed(self.other, 1, None)] if self.other else []
        return f"{self._some([*self.named, *others]).last} {self.closing}"

    def in_any_order(self) -> str:
        """A bit of the parameter says that a key has come. Required keys get theirs first."""
        named = sorted(self.named, key=lambda member: not member.required)
        if (required := sum(member.required for member in named)) > _BITS:
            return self.in_order()
        tracked, rest = named[:_BITS], one_of(self.rules, [*named[_BITS:], *filter(None, [self.other])])
        member = self.rules.reserve()
        # As rules, they are shared. Each mention of a terminal takes one of the 65,000 symbols that llguidance has.
        comma, closing = (mark and self.rules.rule(f"({mark})") for mark in (self.comma, self.closing))
        complete = f" %if is_ones([0:{required}])" if required else ""
        unfinished = "" if rest else f" %if not(is_ones([0:{len(tracked)}]))"

        def from_here(each: Member) -> str:
            ways = f"{each.last} {closing}{complete} | {each.rule} {comma} {member}::_{unfinished}"
            self.rules.define(name := self.rules.reserve(), ways, parametric=True)
            return name

        ways = [f"{from_here(each)}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(tracked)]
        self.rules.define(member, " | ".join([*ways, f"{from_here(rest)}::_"] if rest else ways), parametric=True)
        return f"{member}::0x0"

    def counted(self, least: int, most: int | None, ordered: bool) -> str:
        """A rule for each state: the keys that may still come, and the count so far. Raises UnenforceableError."""
        if self.other and not self.named:
            return f"{self._listed(self.other, least, most).last} {self.closing}"
        required = frozenset(index for index, member in enumerate(self.named) if member.required)
        states = [(frozenset(range(len(self.named))), 0)]
        names, moves = {states[0]: self.rules.reserve()}, 0
        for left, count in states:
            ways = []
            for member, later in self._moves(left, required, ordered):
                reached = min(count + 1, least) if most is None else count + 1
                if most is not None and reached + len(later & required) > most:
                    continue
                if not later & required and reached >= least:
                    ways.append(f"{member.last} {self.closing}")
                if reached != most and (self.other or (later and reached + len(later) >= least)):
                    if (later, reached) not in names:
                        names[later, reached] = self.rules.reserve()
                        states.append((later, reached))
                    ways.append(f"{member.rule} {self.comma} {names[later, reached]}")
            if (moves := moves + len(left)) > _MOST_MOVES or count > _MOST_COUNTED:
                raise UnenforceableError("the object has too many keys")
            self.rules.define(names[left, count], " | ".join(ways))
        return names[states[0]]

    def _moves(self, left: _Keys, required: _Keys, ordered: bool) -> list[tuple[Member, _Keys]]:
        """Each member that may come, with the keys that are then left. In order, no required one may be passed."""
        moves = []
        for index in sorted(left):
            moves.append((self.named[index], left - set(range(0 if ordered else index, index + 1))))
            if ordered and index in required:
                return moves
        return [*moves, (self.other, frozenset() if ordered else left)] if self.other else moves

    def _listed(self, member: Member, least: int, most: int | None) -> Member:
        """At least one."""
        before = "" if most == 1 else repeated(f"({member.rule} {self.comma})", max(least - 1, 0), most and most - 1)
        return Member(self.rules.rule(f"{before} {member.rule}"), self.rules.rule(f"{before} {member.last}"), False)

    def _some(self, members: Sequence[Member]) -> Member:
        """One or more, by halves. A chain of rules would be too deep for llguidance's stack."""
        if len(members) == 1:
            return members[0]
        left, right = self._some(members[: len(members) // 2]), self._some(members[len(members) // 2 :])
        both = Member(f"{left.rule} {self.comma} {right.rule}", f"{left.rule} {self.comma} {right.last}", False)
        alone = [one for one, other in ((left, right), (right, left)) if not other.required]
        return _either(self.rules, [both, *alone])._replace(required=left.required or right.required)


def one_of(rules: Rules, members: Sequence[Member]) -> Member | None:
    return _either(rules, members) if members else None


def _either(rules: Rules, members: Sequence[Member]) -> Member:
    rule, last = " | ".join(each.rule for each in members), " | ".join(each.last for each in members)
    return Member(rules.rule(rule), rules.rule(last), False)

"""Rules for what an object holds after its opening brace: one member or more, and the closing brace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triton_ssd.text.grammars.rules import Rules, UnenforceableError, repeated_after_one

_BITS = 64  # of a rule's parameter
_MAX_MOVES = 10 * 2**9  # enough to count ten keys in any order
_MAX_COUNTED = 100

_Keys = frozenset[int]  # indices of named members


class Member(NamedTuple):
    rule: str  # for its key and its value, where another member follows
    last: str  # the same where the closing follows. It differs if a value's lexeme takes in what follows it.
    required: bool = False


@dataclass(frozen=True)
class Members:
    rules: Rules
    comma: str
    closing: str
    named: Sequence[Member]
    additional: Member | None  # a member whose key the schema does not name, if there may be any

    def in_order(self) -> str:
        others = [self._listed(self.additional, 1, None)] if self.additional else []
        return f"{self._subsequence([*self.named, *others]).last} {self.closing}"

    def in_any_order(self) -> str:
        """The rule's parameter has a bit for each key that has come. A key that gets no bit can come twice.

        Required keys get their bits first. If there are too few even for those, the schema's order holds.
        """
        named = sorted(self.named, key=lambda member: not member.required)
        if (required := sum(member.required for member in named)) > _BITS:
            return self.in_order()
        tracked, untracked = named[:_BITS], named[_BITS:]
        if self.additional:
            untracked.append(self.additional)
        rest = one_of(self.rules, untracked) if untracked else None
        start = self.rules.reserve()
        # As rules, they are shared. Each mention of a terminal takes one of the 65,000 symbols that llguidance has.
        comma, closing = (self.rules.rule(f"({mark})") if mark else "" for mark in (self.comma, self.closing))
        if_complete = f" %if is_ones([0:{required}])" if required else ""
        if_any_left = "" if rest else f" %if not(is_ones([0:{len(tracked)}]))"

        def starting_with(member: Member) -> str:
            name = self.rules.reserve()
            ways = f"{member.last} {closing}{if_complete} | {member.rule} {comma} {start}::_{if_any_left}"
            self.rules.define(name, ways, parametric=True)
            return name

        ways = [f"{starting_with(each)}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(tracked)]
        if rest:
            ways.append(f"{starting_with(rest)}::_")
        self.rules.define(start, " | ".join(ways), parametric=True)
        return f"{start}::0x0"

    def counted(self, least: int, most: int | None, ordered: bool) -> str:
        """A rule for each state: the keys that may still come, and the count so far. Raises UnenforceableError."""
        if self.additional and not self.named:
            return f"{self._listed(self.additional, least, most).last} {self.closing}"
        required = frozenset(index for index, member in enumerate(self.named) if member.required)
        states = [(frozenset(range(len(self.named))), 0)]
        names = {states[0]: self.rules.reserve()}
        moves = 0
        for left, count in states:
            ways = []
            for member, later in self._moves(left, required, ordered):
                reached = min(count + 1, least) if most is None else count + 1
                if most is not None and reached + len(later & required) > most:
                    continue
                if not later & required and reached >= least:
                    ways.append(f"{member.last} {self.closing}")
                if reached != most and (self.additional or (later and reached + len(later) >= least)):
                    if (later, reached) not in names:
                        names[later, reached] = self.rules.reserve()
                        states.append((later, reached))
                    ways.append(f"{member.rule} {self.comma} {names[later, reached]}")
            moves += len(left)
            if moves > _MAX_MOVES or count > _MAX_COUNTED:
                raise UnenforceableError("the object has too many keys")
            self.rules.define(names[left, count], " | ".join(ways))
        return names[states[0]]

    def _moves(self, left: _Keys, required: _Keys, ordered: bool) -> list[tuple[Member, _Keys]]:
        """Each member that may come, with the keys that are then left. In order, no required one is skipped."""
        moves = []
        for index in sorted(left):
            moves.append((self.named[index], left - set(range(0 if ordered else index, index + 1))))
            if ordered and index in required:
                return moves
        return [*moves, (self.additional, frozenset() if ordered else left)] if self.additional else moves

    def _listed(self, member: Member, least: int, most: int | None) -> Member:
        """At least one such member."""
        before = repeated_after_one(f"({member.rule} {self.comma})", least, most)
        return Member(self.rules.rule(f"{before} {member.rule}"), self.rules.rule(f"{before} {member.last}"))

    def _subsequence(self, members: Sequence[Member]) -> Member:
        """One or more in their order, built by halves. A chain of rules would be too deep for llguidance's stack."""
        if len(members) == 1:
            return members[0]
        middle = len(members) // 2
        left, right = self._subsequence(members[:middle]), self._subsequence(members[middle:])
        both = Member(f"{left.rule} {self.comma} {right.rule}", f"{left.rule} {self.comma} {right.last}")
        alone = [half for half, skipped in ((left, right), (right, left)) if not skipped.required]
        return one_of(self.rules, [both, *alone])._replace(required=left.required or right.required)


def one_of(rules: Rules, members: Sequence[Member]) -> Member:
    rule, last = " | ".join(each.rule for each in members), " | ".join(each.last for each in members)
    return Member(rules.rule(rule), rules.rule(last))

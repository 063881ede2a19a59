"""Writes a rule for each node of a schema."""

from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any

from triton_ssd.text.grammars.members import Member, Members, one_of
from triton_ssd.text.grammars.objects import Object
from triton_ssd.text.grammars.rules import Rules, UnenforceableError, listed
from triton_ssd.text.grammars.schemas import Node, Reader, SchemaError, Strictness
from triton_ssd.text.grammars.shapes import Array, Scalar, Shape, Shapes
from triton_ssd.text.grammars.texts import Text

_MOST_KEYS = 1000  # A mask takes longer with each key that may come next.
_QUOTE = r'"\""'

# From a key's name, if the schema gives one, the terminal for that key, and its value.
MakeMember = Callable[[str | None, str, Node], Member]


class SchemaWriter:
    """For JSON. Another notation for the same values overrides what it spells differently."""

    escapes = True  # within strings
    # Enough for any layout. With no bound, a model whose wish is masked could write nothing else for ever.
    space = r"/[ \t]{0,2}((\r?\n){1,2}[ \t]{0,64})?/"
    further_key = ""  # what a key must match that the schema does not name, if not every text can be one

    def __init__(self, rules: Rules, schema: Mapping[str, Any], strictness: Strictness, ordered: bool) -> None:
        self._rules, self._ordered, self._reader = rules, ordered, Reader(schema, strictness)
        self._shapes = Shapes(self._reader, rules, self.escapes)
        self._names: dict[Node, str] = {}
        self._unwritten: list[Node] = []
        # The lexer is greedy, so each stretch of space belongs to just one mark.
        self._space = rules.terminal(self.space)
        self._comma, self._colon = (rules.terminal(f'{self._space} "{mark}" {self._space}') for mark in ",:")

    @property
    def left_out(self) -> bool:
        """Once it has written: whether it has left out a constraint that cannot be enforced."""
        return self._reader.left_out

    def write(self) -> str:
        """The name of the whole schema's rule. Raises SchemaError."""
        root = (self._reader.root,)
        if not self._shapes.is_possible(root) and not self._reader.strictness.promises_validity:
            self._shapes = Shapes(self._reader, self._rules, self.escapes, relaxed=True)
        if not self._shapes.is_possible(root):
            if self._reader.strictness is not Strictness.FORGIVING:
                raise SchemaError("no JSON value satisfies it")
            root = (self._reader.root.made("any", {"type": "object"}),)
        name = self._root(root)
        while self._unwritten:
            node = self._unwritten.pop()
            shapes = self._shapes.of(node) or self._shapes.of(())  # Only a forgiven node has none.
            self._rules.define(self._names[node], " | ".join(dict.fromkeys(map(self._shape, shapes))))
        return name

    def _root(self, node: Node) -> str:
        return self._name(node)

    def _name(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = self._rules.reserve()
            self._unwritten.append(node)
        return self._names[node]

    def _shape(self, shape: Shape) -> str:
        match shape:
            case Scalar():
                return shape.symbol
            case Text():
                return self._quoted(shape.inside)
            case Array():
                return self._array(shape)
            case Object():
                return self._object(shape)

    def _array(self, array: Array) -> str:
        first = list(map(self._name, takewhile(self._shapes.is_possible, array.first[: array.most])))
        room = None if array.most is None else array.most - len(first)
        items = ""
        if len(first) == len(array.first) and room != 0 and self._shapes.is_possible(array.rest):
            items = listed(self._name(array.rest), self._comma, array.least - len(first), room)
        for count, item in reversed(list(enumerate(first, 1))):
            later = f"{self._comma} {items}"
            items = f"{item} {later if count < array.least else self._rules.rule(later) + '?'}" if items else item
        return self._enclosed("[]", items and f"{items} {self._closing(']')}", may_be_empty=not array.least)

    def _object(self, shape: Object) -> str:
        def member(name: str | None, key: str, value: Node) -> Member:
            rule = self._rules.rule(f"{self._key(key)} {self._name(value)}")
            return Member(rule, rule, name in shape.required)

        inside = self._inside(shape, self._shapes, member, self.further_key, self._comma, self._closing("}"))
        return self._enclosed("{}", inside, may_be_empty=not (shape.required or shape.least))

    def _inside(
        self, shape: Object, shapes: Shapes, member: MakeMember, further_key: str, comma: str, closing: str
    ) -> str:
        """One member or more, and the closing. It is empty if there can be none."""
        if len(shape.named) > _MOST_KEYS:
            raise SchemaError(f"{shape.parts[0].path:.200} has {len(shape.named)} keys; the limit is {_MOST_KEYS}")
        named = [
            member(name, shapes.texts.literal(name), node)
            for name, node in shape.named.items()
            if name in shape.required or shapes.is_possible(node)
        ]
        others = [(key, node) for key, node in shape.others if shapes.is_possible(node)]
        if further_key:
            others = [(self._rules.all_of([key, further_key]), node) for key, node in others]
            others = [(key, node) for key, node in others if self._rules.matches_any(key)]
        other = one_of(self._rules, [member(None, key, node) for key, node in others])
        members = Members(self._rules, comma, closing, named, other)
        return self._members(shape, members) if (named or other) and shape.most != 0 else ""

    def _members(self, shape: Object, members: Members) -> str:
        """Only `properties` gives keys an order."""
        ordered = not members.named or (self._ordered and any(each.body.get("properties") for each in shape.parts))
        too_few = shape.least > max(len(shape.required), 1)
        too_many = shape.most is not None and (bool(members.other) or shape.most < len(members.named))
        if too_few or too_many:
            keyword = "minProperties" if too_few else "maxProperties"
            part = next(each for each in shape.parts if keyword in each.body)
            if members.other and shape.least > len(shape.required) + 1:
                self._reader.leave_out(keyword, part, "a key that the schema does not name could come twice")
            try:
                return members.counted(shape.least, shape.most, ordered)
            except UnenforceableError as error:
                self._reader.leave_out(keyword, part, error)
        return members.in_order() if ordered else members.in_any_order()

    def _key(self, inside: str) -> str:
        return f"{self._quoted(inside)} {self._colon}"

    def _enclosed(self, marks: str, inside: str, may_be_empty: bool) -> str:
        opening = self._rules.terminal(f'"{marks[0]}" {self._space}')
        ways = [f"{opening} {inside}"] * bool(inside) + [f'{opening} "{marks[1]}"'] * may_be_empty
        return " | ".join(ways)

    def _closing(self, mark: str) -> str:
        return self._rules.terminal(f'{self._space} "{mark}"')

    def _quoted(self, inside: str) -> str:
        return self._rules.terminal(f"{_QUOTE} {inside} {_QUOTE}")

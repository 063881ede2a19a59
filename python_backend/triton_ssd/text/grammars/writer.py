"""Writes a rule for each node of a schema."""

from collections.abc import Callable
from itertools import takewhile

from triton_ssd.text.grammars.members import Member, Members, one_of
from triton_ssd.text.grammars.objects import Object
from triton_ssd.text.grammars.rules import Rules, UnenforceableError, repeated_after_one
from triton_ssd.text.grammars.schemas import Node, Reader, SchemaError, Strictness, first_with
from triton_ssd.text.grammars.shapes import Array, Scalar, Shape, Shapes
from triton_ssd.text.grammars.strings import String

_MAX_KEYS = 1000  # A mask takes longer with each key that may come next.
_QUOTE = r'"\""'

# It takes the key's name if the schema gives one, the terminal for the key, and the schemas of its value.
MakeMember = Callable[[str | None, str, Node], Member]


class SchemaWriter:
    """Writes JSON. Another notation for the same values overrides what it spells differently."""

    escapes = True  # within strings
    # This is enough for any layout. With no bound, a model whose choice is masked could write space for ever.
    space = r"/[ \t]{0,2}((\r?\n){1,2}[ \t]{0,64})?/"
    additional_key = ""  # what a key must match that the schema does not name, if not every text can be one

    def __init__(self, rules: Rules, reader: Reader, ordered: bool) -> None:
        self._rules, self._reader, self._ordered = rules, reader, ordered
        self._shapes = Shapes(self._reader, rules, self.escapes)
        self._names: dict[Node, str] = {}
        self._unwritten: list[Node] = []
        # The lexer is greedy, so each stretch of space belongs to just one mark.
        self._space = rules.terminal(self.space)
        self._comma, self._colon = (rules.terminal(f'{self._space} "{mark}" {self._space}') for mark in ",:")

    def write(self) -> str:
        """The name of the whole schema's rule. Raises SchemaError."""
        root = (self._reader.root,)
        if not self._shapes.is_possible(root) and not self._reader.strictness.promises_validity:
            self._shapes = Shapes(self._reader, self._rules, self.escapes, relaxed=True)
        if not self._shapes.is_possible(root):
            if self._reader.strictness is not Strictness.FORGIVING:
                raise SchemaError("no JSON value satisfies it")
            root = (self._reader.root.synthetic("any", {"type": "object"}),)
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
            case String():
                return self._quoted(shape.content)
            case Array():
                return self._array(shape)
            case Object():
                return self._object(shape)

    def _array(self, array: Array) -> str:
        first = list(map(self._name, takewhile(self._shapes.is_possible, array.first[: array.most])))
        room = None if array.most is None else array.most - len(first)
        items = ""
        if len(first) == len(array.first) and room != 0 and self._shapes.is_possible(array.rest):
            item = self._name(array.rest)
            items = f"{item} {repeated_after_one(f'({self._comma} {item})', array.least - len(first), room)}"
        for count, item in reversed(list(enumerate(first, 1))):
            if not items:
                items = item
            elif count < array.least:
                items = f"{item} {self._comma} {items}"
            else:
                items = f"{item} {self._rules.rule(f'{self._comma} {items}')}?"
        inside = f"{items} {self._closing(']')}" if items else ""
        return self._enclosed("[]", inside, may_be_empty=not array.least)

    def _object(self, shape: Object) -> str:
        def member(name: str | None, key: str, value: Node) -> Member:
            rule = self._rules.rule(f"{self._key(key)} {self._name(value)}")
            return Member(rule, rule, name in shape.required)

        inside = self._inside(shape, self._shapes, member, self.additional_key, self._comma, self._closing("}"))
        return self._enclosed("{}", inside, may_be_empty=not (shape.required or shape.least))

    def _inside(
        self, shape: Object, shapes: Shapes, member: MakeMember, additional_key: str, comma: str, closing: str
    ) -> str:
        """One member or more, and the closing. It is empty if there can be none."""
        if len(shape.named) > _MAX_KEYS:
            raise SchemaError(f"{shape.parts[0].path:.200} has {len(shape.named)} keys; the limit is {_MAX_KEYS}")
        named = [
            member(name, shapes.strings.literal(name), node)
            for name, node in shape.named.items()
            if name in shape.required or shapes.is_possible(node)
        ]
        keys = [(key, node) for key, node in shape.additional if shapes.is_possible(node)]
        if additional_key:
            keys = [(self._rules.all_of([key, additional_key]), node) for key, node in keys]
            keys = [(key, node) for key, node in keys if self._rules.matches_any(key)]
        if shape.most == 0 or not (named or keys):
            return ""
        additional = one_of(self._rules, [member(None, key, node) for key, node in keys]) if keys else None
        return self._members(shape, Members(self._rules, comma, closing, named, additional))

    def _members(self, shape: Object, members: Members) -> str:
        """Only `properties` gives keys an order."""
        ordered = not members.named or (self._ordered and any(each.body.get("properties") for each in shape.parts))
        too_few = shape.least > max(len(shape.required), 1)
        too_many = shape.most is not None and (bool(members.additional) or shape.most < len(members.named))
        if too_few or too_many:
            keyword = "minProperties" if too_few else "maxProperties"
            part = first_with(shape.parts, keyword)
            if members.additional and shape.least > len(shape.required) + 1:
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
        ways = [f"{opening} {inside}"] if inside else []
        if may_be_empty:
            ways.append(f'{opening} "{marks[1]}"')
        return " | ".join(ways)

    def _closing(self, mark: str) -> str:
        return self._rules.terminal(f'{self._space} "{mark}"')

    def _quoted(self, inside: str) -> str:
        return self._rules.terminal(f"{_QUOTE} {inside} {_QUOTE}")

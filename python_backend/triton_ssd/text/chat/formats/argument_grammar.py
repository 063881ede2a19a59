"""Holds arguments that are not JSON to their schema. A value may hold no text that `arguments.py` takes for its end."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import product

from triton_ssd.text.chat.formats.arguments import BARE_VALUES, CONTAINERS, PYTHON_WORDS, string_endings
from triton_ssd.text.chat.formats.declaration import JSON_TYPES, Calls
from triton_ssd.text.chat.formats.layout import ANY_STRING, ArgumentTypes
from triton_ssd.text.chat.formats.markers import Markers, literal
from triton_ssd.text.chat.formats.spellings import KEY, TYPE, head, joined
from triton_ssd.text.grammars.members import Member
from triton_ssd.text.grammars.objects import Object
from triton_ssd.text.grammars.rules import ANY_BYTES, Rules
from triton_ssd.text.grammars.schemas import Node, Reader
from triton_ssd.text.grammars.shapes import Array, Scalar, Shape, Shapes
from triton_ssd.text.grammars.strings import String
from triton_ssd.text.grammars.writer import SchemaWriter

_ADDITIONAL_KEY = r'/[^<>"\n]*/'  # for a key that the schema does not name


class _ArgumentWriter(SchemaWriter):
    def __init__(self, rules: Rules, reader: Reader, ordered: bool, calls: Calls, markers: Markers) -> None:
        super().__init__(rules, reader, ordered)
        self._calls, self._markers = calls, markers

    def _bare(self, scalar: Scalar) -> str:
        """Some templates write these as Python does, and so their models may too."""
        words = [literal(word) for word, own in PYTHON_WORDS.items() if literal(own) == scalar.symbol]
        return self._rules.any_of([scalar.symbol, *words])

    def _without(self, terminal: str, texts: Sequence[str], last: Sequence[str] = ()) -> str:
        """The terminal's texts that hold none of `texts`, and end in none of `last`."""
        banned = [f"{_one_of(texts)} {ANY_BYTES}", *([_one_of(last)] if last else [])]
        return self._rules.all_of([terminal, f"~({ANY_BYTES} ({' | '.join(banned)}))"])


class QuotedWriter(_ArgumentWriter):
    """For a format with a `quote`."""

    escapes = False
    space = '""'
    # A model that slips into JSON writes a space or a quotation mark before a key, which would become a part of it.
    additional_key = r'/([^:}"\s][^:]*)?/'

    def _shape(self, shape: Shape) -> str:
        if isinstance(shape, String):
            return self._string(shape)
        return self._bare(shape) if isinstance(shape, Scalar) else super()._shape(shape)

    def _key(self, inside: str) -> str:
        return self._rules.terminal(f'{inside} ":"')

    def _string(self, text: String) -> str:
        """A quote that is no token always ends a string, since the lexer cannot look ahead."""
        quote = self._calls.quote
        written, spelt = self._markers.fixed(quote), f"{self._without(text.content, [quote])} {literal(quote)}"
        if self._markers.split(quote) == [quote]:
            return f"{written} {self._rules.lazy(spelt)}"
        ways = [f"{self._without(text.content, string_endings(quote))} {written}"]
        if not _ends_plainly(text):
            ways.append(self._rules.lazy(spelt))
        return f"{written} ({' | '.join(ways)})"


class TaggedWriter(_ArgumentWriter):
    """For a format with `tags`. Its rule ends within the call's closing, with the second of the `tag_followers`."""

    _raw: Shapes  # for values whose strings are not escaped. Strings within an array or an object are JSON's.

    def __init__(self, rules: Rules, reader: Reader, ordered: bool, calls: Calls, markers: Markers) -> None:
        super().__init__(rules, reader, ordered, calls, markers)
        assert self._calls.tags
        self._tags = self._calls.tags
        self._next, self._end = self._calls.tag_followers
        self._types: defaultdict[str | None, set[str]] = defaultdict(set)  # None stands for all additional keys.

    @property
    def types(self) -> ArgumentTypes:
        """The types that each key's value may have. They are known after `write`."""
        found = {key: tuple(sorted(types)) for key, types in self._types.items()}
        return ArgumentTypes({key: types for key, types in found.items() if key is not None}, found.get(None, ()))

    def _root(self, node: Node) -> str:
        self._raw = self._shapes.unescaped()
        objects = [shape for shape in self._raw.of(node) if isinstance(shape, Object)]
        self._note_types(objects)
        return self._rules.rule(" | ".join(map(self._arguments, objects)))

    def _note_types(self, objects: Sequence[Object]) -> None:
        """The parser knows only a value's key, and not which of the objects it belongs to."""
        names = dict.fromkeys(name for shape in objects for name in shape.named)
        for shape, name in product(objects, [*names, None]):
            nodes = [shape.named[name]] if name in shape.named else [node for _, node in shape.additional]
            for node in nodes:
                if name in shape.required or self._raw.is_possible(node):
                    values = self._values(node)
                    self._types[name].update(each.type for each in values)
                    # A free string may look like any other type, unless its value must be valid.
                    if any(map(_is_free, values)) and not self._reader.strictness.promises_validity:
                        self._types[name].add(ANY_STRING)

    def _arguments(self, shape: Object) -> str:
        inside = self._inside(shape, self._raw, partial(self._argument, shape), _ADDITIONAL_KEY, comma="", closing="")
        first, end = (self._rules.rule(self._markers.fixed(each)) for each in self._calls.tag_followers)
        if not inside:
            return end
        return f"{first} {inside}" if shape.required or shape.least else f"{first} {inside} | {end}"

    def _argument(self, of: Object, name: str | None, key: str, value: Node) -> Member:
        """A model that leaves out a required key, or adds one, must be turned away while its value is still intact."""
        shapes = self._values(value)
        too_early = self._distinct_start(self._end, self._next) if of.required - {name} or of.least > 1 else ""
        going_on = self._tagged(name, shapes, self._next, too_early)
        last = self._tagged(name, shapes, self._end, self._distinct_start(self._next, self._end))
        return Member(self._rules.rule(f"{key} {going_on}"), self._rules.rule(f"{key} {last}"), name in of.required)

    def _values(self, node: Node) -> list[Shape]:
        node = node if self._shapes.is_possible(node) else ()  # An impossible one was forgiven, and allows anything.
        containers = [shape for shape in self._shapes.of(node) if isinstance(shape, Array | Object)]
        return [*(shape for shape in self._raw.of(node) if isinstance(shape, Scalar | String)), *containers]

    def _distinct_start(self, follower: str, other: str) -> str:
        """Enough of a follower's start to tell it from the other. A token is masked whole."""
        starts_with_token = not self._markers.split(follower)[0]
        return follower if starts_with_token else follower[: len(head((follower, other))) + 1]

    def _tagged(self, name: str | None, shapes: list[Shape], follower: str, unwanted: str) -> str:
        """The rule from the key's end to the follower's end. No closing in it may stand before `unwanted`."""
        words = dict(zip(JSON_TYPES, self._tags.types, strict=False))
        by_word = defaultdict(list)
        for shape in shapes:
            by_word[words.get(shape.type.replace("integer", "number"), "")].append(shape)
        ways = []
        for word, same in by_word.items():
            opening = tuple(each.partition(KEY)[2].replace(TYPE, word) for each in self._tags.opening)
            value = self._value(same, self._lookalikes(name, same), follower, unwanted)
            ways.append(f"{self._rules.rule(self._markers.either(opening))} {value}")
        return self._rules.rule(" | ".join(ways))

    def _lookalikes(self, name: str | None, shapes: list[Shape]) -> list[str]:
        """The other types that a string must not spell, since it would be read as a value of those that is not valid.

        Another object's types count only for a free string, which they cannot leave without any text.
        """
        types = {shape.type for shape in shapes}
        if any(map(_is_free, shapes)) and not self._tags.types:
            types = set() if ANY_STRING in self._types[name] else self._types[name]
        return sorted(types - {"string"})

    def _value(self, shapes: list[Shape], lookalikes: list[str], follower: str, unwanted: str) -> str:
        closings = self._tags.closing
        ending = self._rules.rule(self._markers.either(joined(closings, follower)))
        ways = [f"({self._shape(shape)}) {ending}" for shape in shapes if isinstance(shape, Array | Object)]
        if bare := [shape for shape in shapes if isinstance(shape, Scalar | String)]:
            value = self._bare_value(bare, lookalikes)
            for (rest, is_lazy), each in self._lexemes(value, bare, follower, unwanted).items():
                lexeme = self._rules.any_of(each)
                after = self._rules.rule(self._markers.fixed(rest)) if rest else ""
                ways.append(f"{self._rules.lazy(lexeme) if is_lazy else lexeme} {after}")
        return self._rules.rule(" | ".join(ways))

    def _bare_value(self, shapes: Sequence[Shape], lookalikes: list[str]) -> str:
        """Strings and scalars share one terminal, since a string's lexeme would swallow a scalar's."""
        scalars = [self._bare(shape) for shape in shapes if isinstance(shape, Scalar)]
        if not (texts := [shape.content for shape in shapes if isinstance(shape, String)]):
            return self._rules.any_of(scalars)
        strings = self._rules.all_of([self._rules.any_of(texts), *(f"~{_read_as(name)}" for name in lookalikes)])
        return self._rules.any_of([strings, *scalars])

    def _lexemes(
        self, value: str, shapes: Sequence[Shape], follower: str, unwanted: str
    ) -> dict[tuple[str, bool], list[str]]:
        """Each lexeme takes in a start of the ending. They are grouped by its rest, and by whether they are lazy."""
        lexemes = defaultdict(list)
        has_text = any(isinstance(shape, String) for shape in shapes)
        for closing in self._tags.closing:
            ending = closing + follower
            for text, is_lazy in self._taken_in(ending, shapes):
                own = self._before(value, closing, text, unwanted) if has_text else value
                lexemes[ending.removeprefix(text), is_lazy].append(f"{own} {literal(text)}")
        return lexemes

    def _before(self, value: str, closing: str, text: str, unwanted: str) -> str:
        """The values that are read back whole if the text follows them, which is a start of their ending.

        The bans are on the value alone. If they took in the text, llguidance would search through a long string's
        every length for a way to match.
        """
        closings = self._tags.closing
        early = joined(closings, unwanted) if unwanted else ()
        last = [each.removesuffix(closing) for each in closings if each != closing and each.endswith(closing)]
        last += [each[:at] for each in early for at in range(1, len(each)) if text.startswith(each[at:])]
        return self._without(value, joined(closings, self._calls.tag_followers) + early, last)

    def _taken_in(self, ending: str, shapes: Sequence[Shape]) -> list[tuple[str, bool]]:
        """What a lexeme takes in, and whether it is lazy: the ending up to its first token, or all if it has none.

        A free string may hold a tag's token, which then closes it only before a follower. After any other value the
        tag can be the only way on, and llguidance would spell it out.
        """
        is_free = any(map(_is_free, shapes))
        text, *tokens = self._markers.split(ending, tags_as_text=is_free)
        if not tokens:
            return [(ending, True)]
        if is_free or all(map(_ends_plainly, shapes)):
            return [(str(text), False)]
        spelling = next(spelling for spelling, token in self._markers.tokens if token == tokens[0])
        return [(str(text), False), (f"{text}{spelling}", True)]


def _one_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(literal, dict.fromkeys(texts)))})"


def _read_as(kind: str) -> str:
    """The texts that the parser takes for a value of this type."""
    brackets = {name: bracket for bracket, name in CONTAINERS.items()}
    return f"({literal(brackets[kind])} {ANY_BYTES})" if kind in brackets else f"/{BARE_VALUES[kind]}/"


def _is_free(shape: Shape) -> bool:
    return isinstance(shape, String) and shape.is_free


def _ends_plainly(shape: Shape) -> bool:
    """Whether the lexer can tell where such a value must end.

    If it cannot, a token must not be the only way on from there, or llguidance fails an assertion of its own. So after
    any other value, that token may also be spelt out.
    """
    return bool(shape.is_free or shape.values) if isinstance(shape, String) else shape.type in ("null", "boolean")

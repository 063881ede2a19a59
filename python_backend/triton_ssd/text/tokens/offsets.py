"""Where each token of an answer stands in its text, so that those of a thought can be counted."""

from array import array
from bisect import bisect_left, bisect_right


class TokenOffsets:
    """A token has a range of characters. The ranges of tokens that share a character overlap."""

    def __init__(self) -> None:
        self._starts, self._stops = array("q"), array("q")
        self._silent = array("q")  # the offsets of the tokens that add no text
        self._length = 0  # of the pieces so far
        self._held = ""

    def add(self, piece: str, held: str) -> None:
        """`piece` is the text that a token completes. `held` has a U+FFFD for the incomplete bytes after that."""
        # If the held bytes come out unchanged before other text, they were invalid, and belong to earlier tokens alone.
        follows_invalid = len(piece) > len(self._held) and piece.startswith(self._held)
        start = self._length + (len(self._held) if follows_invalid else 0)
        self._length, self._held = self._length + len(piece), held
        if piece or held:
            self._starts.append(start)
            self._stops.append(self._length + len(held))
        else:
            self._silent.append(start)

    def count(self, characters: range) -> int:
        """The tokens that have a byte in these characters, and those without text among them or at either end."""
        start, stop = characters.start, characters.stop
        written = bisect_left(self._starts, stop) - bisect_right(self._stops, start) if characters else 0
        return written + bisect_right(self._silent, stop) - bisect_left(self._silent, start)

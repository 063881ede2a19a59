"""Finds stop strings in text that comes in pieces."""


class StopStrings:
    """Holds back the end of the text for as long as it could be the start of a stop string."""

    def __init__(self, words: tuple[str, ...]) -> None:
        self.matched = False
        self._words = words
        self._held = ""  # shorter than the longest word

    def add(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now safe to send. At a match, that is all before it; of several, before the first."""
        text, held = self._held + piece, len(self._held)
        # Only a match that ends in this piece is new.
        starts = [start for word in self._words if (start := text.find(word, max(0, held - len(word) + 1))) >= 0]
        if starts and may_stop:
            self.matched = True
            return text[: min(starts)]
        safe = next((start for start in range(len(text)) if self._begins_word(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self, piece: str) -> str:
        """The text ends with this piece, which is not searched."""
        return "" if self.matched else self._held + piece

    def _begins_word(self, text: str) -> bool:
        return any(len(text) < len(word) and word.startswith(text) for word in self._words)

"""Sorts a tokenizer's added tokens by what they do in a chat."""

import re
from collections.abc import Collection, Iterable
from os.path import commonprefix
from typing import Any, NamedTuple, Self

from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.text.chat.conversation import Chat, Json
from triton_ssd.text.chat.detection.samples import ASK, QUESTION, TEXT, THOUGHT, Samples, rendered
from triton_ssd.text.chat.formats.catalog import FORMATS, PROMPTED
from triton_ssd.text.chat.formats.declaration import Format
from triton_ssd.text.chat.formats.spellings import markers_in
from triton_ssd.text.chat.templates.rewrites import Quirks, rewrites_for
from triton_ssd.text.chat.templates.template import Render, Template
from triton_ssd.text.tokens.files import TAG

_END_NAMES = ("eos_token", "eot_token", "eom_token")
# A model may write these though its template shows none of them. Those of a framed thought also stand between turns.
_THOUGHTS = [each.thought for each in FORMATS.values() if each.thought and not each.frame]
_USUAL_MARKERS = PROMPTED.markers.union(*(markers_in(*each.opening, *each.closing) for each in _THOUGHTS))
_NEXT = "32384"  # the user's next words
_REPLY = {"role": "assistant", "content": TEXT}


class Turns(NamedTuple):
    """What the template writes around an answer. Each is empty where it fails."""

    opening: str  # from the user's words to where the model goes on
    before: str  # from the user's words to those of an earlier answer
    within: str  # from a thought to its answer
    after: str  # from an answer to the user's next words
    closing: str  # after an answer that is the last message

    @classmethod
    def of(cls, render: Render) -> Self:
        template = Template(render, rewrites_for(PROMPTED, Quirks()))

        def written(*messages: Json, next_turn: bool = False) -> str:
            return rendered(template.write, Chat(messages), next_turn)

        asked = written(ASK, next_turn=True)
        whole = written(ASK, _REPLY, {"role": "user", "content": _NEXT})
        always_opens_turn = asked == written(ASK)
        return cls(
            asked.partition(QUESTION)[2],
            _between(whole, QUESTION, TEXT),
            _between(written(ASK, {**_REPLY, "reasoning_content": THOUGHT}), THOUGHT, TEXT),
            _between(whole, TEXT, _NEXT),
            "" if always_opens_turn else written(ASK, _REPLY).partition(TEXT)[2],
        )

    def ends(self, special: Collection[str], added: Collection[str]) -> set[str]:
        """The tokens, or else the text, that end an answer. Where nothing closes a turn, the next one's start does."""
        text = self.closing.strip() or self.after.rstrip()
        ends = {self._first(special, text) or self._first(added, text) or text}
        if self.opening.startswith(self.before):  # If not, the model writes parts of the frame itself, as gpt-oss does.
            ends.add(self._first(special, self.after))
        return {end for end in ends if end not in self.within}  # This also leaves out an empty one.

    def _first(self, tokens: Collection[str], text: str) -> str:
        found = [token for token in tokens if token in text and token not in self.within]
        return min(found, key=lambda token: (text.index(token), -len(token)), default="")


def _between(text: str, start: str, end: str) -> str:
    between, found, _ = text.partition(start)[2].partition(end)
    return between if found else ""


class AddedTokens:
    ends: frozenset[int]  # those that the model's files name, and the template's end of turn
    end_strings: tuple[str, ...]  # These ends are no single token. They act as stop strings, in chats only.
    unknown: tuple[str, ...]  # The template writes these within an answer, and they are no part of the format.
    shown: frozenset[int]  # An answer's text keeps these special tokens, so no thought is glued to what follows it.
    guarded: frozenset[int]  # Only the template may write these.

    def __init__(
        self, tokenizer: Any, checkpoint: Checkpoint, chat_format: Format, samples: Samples, turns: Turns
    ) -> None:
        added = tokenizer.added_tokens_decoder
        self.spellings: dict[int, str] = {index: token.content for index, token in added.items()}
        self.special = frozenset(index for index, token in added.items() if token.special)
        self._tags = {
            spelling: token
            for token, spelling in self.spellings.items()
            if (token in self.special or TAG.fullmatch(spelling)) and spelling.strip()
        }
        markers = {tag for tag in self._tags if tag in _USUAL_MARKERS or chat_format.has_marker(tag)}
        others = [tag for tag in self._tags if tag not in markers]

        ends = self._chat_ends(checkpoint, turns, others)
        self.end_strings = tuple(end for end in ends if end not in self.spellings.values())
        named = self._ids([*ends, *chat_format.ends, *map(tokenizer.special_tokens_map.get, _END_NAMES)])
        named |= checkpoint.end_tokens | ({tokenizer.eos_token_id} - {None})
        # Whatever a file says, an answer goes on after the marker that closes its thought or its frame.
        spans = [span for span in (chat_format.thought, chat_format.frame) if span]
        self.ends = named - self._ids(markers_in(*(closing for span in spans for closing in span.closing)))

        last = [*self.end_strings, *(self.spellings[token] for token in self.ends & self.spellings.keys())]
        written = _written_in_answers(samples, self._tags, last)
        self.unknown = tuple(tag for tag in written if not chat_format.has_marker(tag) and tag != chat_format.calls.cue)
        self.shown = self._ids([*markers, *self.unknown]) & self.special

        # DeepSeek's files, for one, do not mark the tokens between turns as special.
        between = [*(tag for tag in others if tag in turns.before), *chat_format.ends]
        between += [tag for tag in self._tags if tag in turns.after and tag not in _USUAL_MARKERS]
        self.guarded = self.special | self._ids(between)

    def _chat_ends(self, checkpoint: Checkpoint, turns: Turns, tags: list[str]) -> list[str]:
        special = [tag for tag in tags if self._tags[tag] in self.special]
        named = checkpoint.read_json("generation_config.json").get("stop_strings") or []
        ends = [*sorted(turns.ends(special, tags)), *([named] if isinstance(named, str) else named)]
        return list(filter(None, ends))

    def _ids(self, spellings: Iterable[str | None]) -> frozenset[int]:
        wanted = set(spellings)
        return frozenset(token for token, spelling in self.spellings.items() if spelling in wanted)


def _written_in_answers(samples: Samples, tags: Iterable[str], ends: list[str]) -> list[str]:
    """The tags that a model writes itself. They stand between the prompt's end and the answer's first end token."""
    answers = [each for each in (samples.answer, samples.call) if each]
    start = len(commonprefix([samples.opening, *answers]))  # noqa: RUF071
    present = {tag for tag in (*tags, *ends) if any(tag in answer for answer in answers)}
    pattern = re.compile("|".join(map(re.escape, sorted(present, key=len, reverse=True))) or "(?!)")
    written = []
    for answer in answers:
        for tag in (found[0] for found in pattern.finditer(answer) if found.end() > start):
            if tag in ends:
                break
            written.append(tag)
    return list(dict.fromkeys(written))

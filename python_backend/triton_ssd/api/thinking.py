"""Whether a request lets the model think, how hard, and for how long."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from triton_ssd.api.inputs import EFFORTS, Inputs, JsonObject
from triton_ssd.errors import RequestError
from triton_ssd.sampling.settings import Place, ThoughtBudget
from triton_ssd.text.chat.formats.layout import Layout, Start
from triton_ssd.text.chat.formats.spellings import joined, trigger
from triton_ssd.text.chat.tokenizer import Tokenizer

_SWITCHES = ("enable_thinking", "thinking")  # Templates know theirs by either name.
_NO_EFFORT = "31415"  # a word that no template knows


class Thinking:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known_effort = cache(self._nearest_effort)

    def variables(self, inputs: Inputs) -> JsonObject:
        """The request's variables for the template. They have the switch under both names, whichever was set."""
        is_on = self._is_on(inputs)
        effort = inputs.reasoning_effort
        variables: JsonObject = {} if is_on is None else dict.fromkeys(_SWITCHES, is_on)
        if effort and is_on != (effort != "none"):  # Some templates go by the effort alone.
            effort = "low" if is_on else "none"
        if effort and (known := self._known_effort(effort)):
            variables["reasoning_effort"] = known
        return variables | inputs.chat_template_kwargs

    def limit(self, inputs: Inputs) -> int | None:
        """The most tokens of thought. A template may have no switch, and a model may think in spite of it."""
        if (tokens := inputs.thinking_token_budget) is not None:
            return tokens if tokens >= 0 else None
        return 0 if inputs.messages and self._is_on(inputs) is False else None

    def _is_on(self, inputs: Inputs) -> bool | None:
        """The first of these that says anything holds. None leaves it to the template."""
        effort = {"reasoning_effort": inputs.reasoning_effort}
        switches = _switch(inputs.chat_template_kwargs), _switch(effort), _switch(self._tokenizer.variables)
        return next((switch for switch in switches if switch is not None), None)

    def _nearest_effort(self, wanted: str) -> str | None:
        """Templates refuse an effort that they do not know, or show it to a model that has never seen it."""
        if wanted == "none":
            unknown = self._probe(_NO_EFFORT, is_on=False).replace(_NO_EFFORT, wanted)
            if self._probe(wanted, is_on=False) not in ("", unknown):
                return wanted
        place = EFFORTS.index("low" if wanted == "none" else wanted)
        highest_first = [each for each in reversed(EFFORTS) if each != "none"]  # so that ties go up
        nearest_first = sorted(highest_first, key=lambda each: abs(EFFORTS.index(each) - place))
        return next((each for each in nearest_first if self._probe(each, is_on=wanted != "none")), None)

    def _probe(self, effort: str, is_on: bool) -> str:
        """A short chat's prompt, or nothing if the template refuses it."""
        variables = {"reasoning_effort": effort, **dict.fromkeys(_SWITCHES, is_on)}
        try:
            tokens = self._tokenizer.encode_chat([{"role": "user", "content": "Hello"}], variables=variables)
        except RequestError:
            return ""
        return self._tokenizer.decode(tokens, with_special=True)


def _switch(variables: Mapping[str, Any]) -> bool | None:
    """Whether a template's variables turn thinking on or off, if they do either."""
    for name in _SWITCHES:
        if isinstance(variables.get(name), bool):
            return bool(variables[name])
    effort = variables.get("reasoning_effort")
    return effort != "none" if effort in EFFORTS else None


def thought_budget(tokens: int, layout: Layout, lead: str, has_grammar: bool) -> ThoughtBudget | None:
    """None if the answer can have no thought. Only between frames can it have a second, unless a grammar bans that."""
    if not (thought := layout.thought):
        return None
    before = Place.BEFORE if layout.may_open_thought else Place.TEXT
    start = Place.THOUGHT if layout.start is Start.IN_THOUGHT else before
    budget = ThoughtBudget(tokens, start, thought.opening, thought.closing, breaks=layout.thought_breaks, lead=lead)
    if frame := layout.required_frame:
        reopenings = () if has_grammar else joined(frame.closing, ("", "\n"), thought.opening)
        budget = replace(budget, reopenings=reopenings, sequel="" if layout.calls else frame.opening[0])
    else:
        budget = replace(budget, barred=tuple(map(trigger, thought.opening)))
    return budget if budget.start is not Place.TEXT or budget.reopenings else None

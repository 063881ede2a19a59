"""Finds a template's quirks by giving it a few made-up chats, so that no request has to search for them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from triton_ssd.text.chat.conversation import Chat, Json
from triton_ssd.text.chat.detection.samples import ASK, TEXT, THOUGHT, rendered
from triton_ssd.text.chat.formats.declaration import THINK, Format
from triton_ssd.text.chat.templates.call_rewrites import (
    arguments_as_strings,
    missing_ids,
    one_call_a_turn,
    own_ids,
    short_ids,
    text_before_calls,
)
from triton_ssd.text.chat.templates.preambles import texts_as_preambles
from triton_ssd.text.chat.templates.prefix import Spacing
from triton_ssd.text.chat.templates.rewrites import Quirks, Rewrite, Step, content_as_parts, thoughts_as_parts
from triton_ssd.text.chat.templates.template import Render, Template
from triton_ssd.text.chat.templates.tool_prompt import (
    calls_in_content,
    results_in_tags,
    thoughts_in_content,
    tools_as_text,
)

_NAME = "find"
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "What to find."}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Finds it.", "parameters": _PARAMETERS}}]

Steps = tuple[Step, ...]

# Each lists alternatives, of which the first that works is taken.
_FOR_TOOLS: Sequence[Steps] = ((), (tools_as_text,))
_OWN_IDS: Sequence[Steps] = ((own_ids,), (partial(own_ids, by_turn=True),))
_OTHER_IDS: Sequence[Steps] = ((missing_ids,), (short_ids,))
_SHAPES: Sequence[Steps] = ((), (arguments_as_strings,))


def find_quirks(render: Render, chat_format: Format) -> Quirks:
    if chat_format.prompted:
        return Quirks()
    probe = _Probe(render, chat_format)
    tools = next((steps for steps in _FOR_TOOLS if probe.write([ASK], steps)), ())
    calls, shapes = _for_calls(probe, tools)
    shapes += _for_thoughts(probe, calls + tools + shapes)
    if calls_in_content in calls:
        calls = _beside_written_calls(probe, calls + tools + shapes) + calls
    return Quirks(_for_preambles(probe, calls + tools + shapes), calls + tools, shapes)


def find_spacing(render: Render, rewrites: Sequence[Rewrite], chat_format: Format) -> Spacing:
    """The white space that the template puts around a thought. Most keep a thought within a loop of calls."""
    template = Template(render, [each for each in rewrites if each.apply is not thoughts_in_content])
    thought = chat_format.thought or THINK
    around = rf"{re.escape(thought.opening[0])}(\s*){THOUGHT}(\s*){re.escape(thought.closing[0])}(\s*)"
    chat = Chat(_call_loop(TEXT, reasoning_content=THOUGHT), _TOOLS, format=chat_format)
    if found := re.search(around, rendered(template.write, chat)):
        return Spacing(*found.groups())
    return Spacing("\n", "\n", "\n\n") if thought == THINK else Spacing()


def _for_calls(probe: "_Probe", tools: Steps) -> tuple[Steps, Steps]:
    """The ids and the shape with which the template writes calls. If there are none, we write them into the content."""
    syntax = probe.format.calls
    all_ids = _OWN_IDS if syntax.id else _OTHER_IDS
    in_content = (calls_in_content,) if syntax.separator else (one_call_a_turn, calls_in_content)
    ways = [(ids, shape) for shape in _SHAPES for ids in all_ids] + [(ids + in_content, ()) for ids in all_ids]
    for calls, shape in ways:
        if (text := probe.write(_call_loop(), calls + tools + shape)) and _ids_agree(text):
            return calls, shape
    return (), ()


def _ids_agree(text: str) -> bool:
    """Some templates number the calls of each turn anew, and show the id of a result as it was sent."""
    ids = re.findall(f"{_NAME}:[0-9]", text)
    return all(ids.count(each) > 1 for each in ids)


def _for_thoughts(probe: "_Probe", earlier: Steps) -> Steps:
    """A thought goes as a part only if the template then writes its marker. Any can print a list of parts."""
    thought, loop = probe.format.thought, _call_loop(reasoning_content=THOUGHT)
    if not thought or THOUGHT in probe.write(loop, earlier):
        return ()
    takes_parts = thought.opening[0] + THOUGHT in probe.write(loop, (*earlier, thoughts_as_parts))
    return (thoughts_as_parts,) if takes_parts else ()


def _beside_written_calls(probe: "_Probe", earlier: Steps) -> Steps:
    """A template that has no place for calls may have none for the rest of their loop."""
    loop = _call_loop(reasoning_content=THOUGHT)
    written = probe.write(loop, earlier)
    without_results = [{**each, "role": "user"} if each["role"] == "tool" else each for each in loop]
    steps: Steps = (results_in_tags,) if written == probe.write(without_results, earlier) else ()
    return (*steps, thoughts_in_content) if probe.format.thought and THOUGHT not in written else steps


def _for_preambles(probe: "_Probe", earlier: Steps) -> Steps:
    """The rewrites to try for a text beside calls. Mistral's, Hermes' and gpt-oss's templates drop or refuse one."""
    calls, frame = probe.format.calls, probe.format.frame
    if calls_in_content in earlier:
        return ()
    if (calls.in_text or frame) and probe.write(_call_loop(TEXT), (texts_as_preambles, *earlier)):
        return partial(texts_as_preambles, only_last=True), texts_as_preambles
    return (text_before_calls,)


@dataclass(frozen=True)
class _Probe:
    render: Render
    format: Format

    def write(self, messages: Sequence[Json], steps: Steps) -> str:
        rewrites = [*(Rewrite(step, always=True) for step in steps), Rewrite(content_as_parts)]
        return rendered(Template(self.render, rewrites).write, Chat(messages, _TOOLS, format=self.format))


def _call_loop(text: str = "", **thought: str) -> list[Json]:
    messages = [ASK]
    for key in ("call_1", "call_2"):
        call = {"id": key, "type": "function", "function": {"name": _NAME, "arguments": {"word": "this"}}}
        messages.append({"role": "assistant", "content": text, "tool_calls": [call], **thought})
        messages.append({"role": "tool", "tool_call_id": key, "content": "Found."})
    return messages

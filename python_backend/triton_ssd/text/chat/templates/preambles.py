"""A preamble is a text that calls follow. Where a template has no place for one, it is put into the rendered prompt.

So the prompt has it where the model wrote it: right before the opening of the first call.
"""

import re
from collections.abc import Callable

from triton_ssd.text.chat.conversation import Chat, Json, split_thought, without
from triton_ssd.text.chat.formats.spellings import NAME
from triton_ssd.text.chat.formats.writer import write_preamble
from triton_ssd.text.chat.templates.escaping import secret_number

PREAMBLE = "preamble"  # a message's key for it

_SECRET = secret_number()


def texts_as_preambles(chat: Chat, only_last: bool = False) -> Chat:
    """A thought within the text is dropped. A template that kept thoughts there would have kept the text too."""
    messages = list(chat.messages)
    calling = [at for at, message in enumerate(messages) if "tool_calls" in message]
    for at in calling[-1:] if only_last else calling:
        if content := messages[at]["content"]:
            messages[at] = {**messages[at], "content": "", PREAMBLE: split_thought(content, chat.thought)[1]}
    return chat.with_messages(messages)


def render_with_preambles(render: Callable[[Chat], str], chat: Chat) -> str:
    """A tag before the function's name shows where a call went. The preamble is put before that call's opening."""
    if not any(PREAMBLE in message for message in chat.messages):
        return render(chat)
    tagged = [_tagged(message, at) if PREAMBLE in message else message for at, message in enumerate(chat.messages)]
    calls = chat.format.calls
    openings = sorted({each.partition(NAME)[0] for each in calls.first + calls.each.opening}, key=len, reverse=True)
    # The pieces alternate between a text and a tag's number.
    *pieces, rest = re.split(f"{_SECRET}([0-9]{{7}})", render(chat.with_messages(tagged)))
    written = []
    for text, number in zip(pieces[::2], pieces[1::2], strict=True):
        # Without a known opening the preamble is left out, and the check of the marks then rejects this rewrite.
        opening = next((each for each in openings if text.endswith(each)), "")
        preamble = write_preamble(chat.format, chat.messages[int(number)][PREAMBLE]) if opening else ""
        written += [text.removesuffix(opening), preamble, opening]
    return "".join([*written, rest])


def _tagged(message: Json, number: int) -> Json:
    first, *others = message["tool_calls"]
    function = {**first["function"], "name": f"{_SECRET}{number:07}{first['function']['name']}"}
    return without(message, PREAMBLE) | {"tool_calls": [{**first, "function": function}, *others]}

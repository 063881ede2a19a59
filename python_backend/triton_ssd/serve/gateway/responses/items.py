"""A block of an answer as an output item of `/v1/responses`, and the events that stream it."""

from collections.abc import Iterator

from triton_ssd.serve.gateway.blocks import Block, Change, Kind, Step
from triton_ssd.serve.gateway.responses.tools import CUSTOM_INPUT, Callee, CallType
from triton_ssd.serve.gateway.shapes import Json

Event = tuple[str, Json]  # its name after `response.`, and its fields

_TEXT_TYPES = {Kind.THOUGHT: "reasoning", Kind.TEXT: "message"}
_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    CallType.FUNCTION: "fc",
    CallType.CUSTOM: "ctc",
    CallType.SEARCH: "tsc",
}


class Item:
    def __init__(self, block: Block, callees: dict[str, Callee]) -> None:
        self.block = block
        self._callee = callees.get(block.name) or Callee(CallType.FUNCTION, block.name)
        self._type = _TEXT_TYPES.get(block.kind, self._callee.call_type)
        self._id = f"{_PREFIXES[self._type]}_{block.key}"

    def as_json(self) -> Json:
        item: Json = {"id": self._id, "status": "completed" if self.block.whole else "incomplete", "type": self._type}
        if self.block.kind is Kind.THOUGHT:
            return item | {"summary": [], "content": [self._part()]}
        if self.block.kind is Kind.TEXT:
            return item | {"role": "assistant", "content": [self._part()]}
        return item | {"call_id": f"call_{self.block.key}"} | self._call()

    def to_keep(self) -> Json:
        """As much of it as a later prompt needs."""
        return self.as_json() | ({"content": self.block.text} if self.block.kind is Kind.TEXT else {})

    def events(self, change: Change) -> Iterator[Event]:
        is_call = self.block.kind is Kind.CALL
        place = {"output_index": self.block.index}
        if change.step is Step.OPEN:
            empty: Json = {} if is_call else {"content": []}
            yield "output_item.added", place | {"item": self.as_json() | empty | {"status": "in_progress"}}
        for name, fields in self._call_events(change) if is_call else self._text_events(change):
            yield name, place | {"item_id": self._id} | fields
        if change.step is Step.CLOSE:
            yield "output_item.done", place | {"item": self.as_json()}

    def _part(self) -> Json:
        if self.block.kind is Kind.THOUGHT:
            return {"type": "reasoning_text", "text": self.block.text}
        return {"type": "output_text", "text": self.block.text, "annotations": [], "logprobs": self.block.logprobs}

    def _text_events(self, change: Change) -> Iterator[Event]:
        part, place = self._part(), {"content_index": 0}
        if change.step is Step.OPEN:
            yield "content_part.added", place | {"part": part}
        elif change.step is Step.ADD:
            logprobs = {"logprobs": change.logprobs} if self.block.kind is Kind.TEXT else {}
            yield f"{part['type']}.delta", place | {"delta": change.text} | logprobs
        else:
            yield f"{part['type']}.done", place | part
            yield "content_part.done", place | {"part": part}

    def _call(self) -> Json:
        if self._type is CallType.SEARCH:
            return {"execution": "client", "arguments": self.block.arguments("trailing-strings")}
        names = {"name": self._callee.name}
        if self._callee.namespace:
            names["namespace"] = self._callee.namespace
        if self._type is CallType.CUSTOM:
            return names | {"input": self.block.arguments("trailing-strings").get(CUSTOM_INPUT, "")}
        return names | {"arguments": self.block.text}

    def _call_events(self, change: Change) -> Iterator[Event]:
        """The model writes a custom tool's input as a string of JSON, so that is sent in one piece at the end."""
        match self._type, change.step:
            case CallType.FUNCTION, Step.ADD:
                yield "function_call_arguments.delta", {"delta": change.text}
            case CallType.FUNCTION, Step.CLOSE:
                yield "function_call_arguments.done", {"name": self._callee.name, "arguments": self.block.text}
            case CallType.CUSTOM, Step.CLOSE:
                text = self._call()["input"]
                yield "custom_tool_call_input.delta", {"delta": text}
                yield "custom_tool_call_input.done", {"input": text}

"""A block of an answer as an output item of `/v1/responses`, and the events that stream it."""

from collections.abc import Iterator

from triton_ssd.serve.gateway.blocks import Block, Change, Kind, Step
from triton_ssd.serve.gateway.responses.tools import CUSTOM_INPUT, Callee, CallType
from triton_ssd.serve.gateway.shapes import Json

Event = tuple[str, Json]  # its name after `response.`, and its fields


class Item:
    id_prefix: str

    def __init__(self, block: Block) -> None:
        self.block, self.id = block, f"{self.id_prefix}_{block.key}"
        self._place = {"output_index": block.index, "item_id": self.id}

    def as_json(self) -> Json:
        return {"id": self.id, "status": "completed" if self.block.whole else "incomplete", **self.contents()}

    def contents(self) -> Json:
        raise NotImplementedError

    def to_keep(self) -> Json:
        """As much of it as a later prompt needs."""
        return self.as_json()

    def events(self, change: Change) -> Iterator[Event]:
        place = {"output_index": self.block.index}
        if change.step is Step.OPEN:
            empty: Json = {} if self.block.kind is Kind.CALL else {"content": []}
            yield "output_item.added", place | {"item": self.as_json() | empty | {"status": "in_progress"}}
            yield from self._opened()
        elif change.step is Step.ADD:
            yield from self._added(change)
        else:
            yield from self._closed()
            yield "output_item.done", place | {"item": self.as_json()}

    def _opened(self) -> list[Event]:
        return []

    def _added(self, change: Change) -> list[Event]:
        return []

    def _closed(self) -> list[Event]:
        return []


class _Text(Item):
    """An item whose content is one part of text."""

    part_type: str

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.block.text}

    def _within(self, **fields: object) -> Json:
        return {**self._place, "content_index": 0, **fields}

    def _opened(self) -> list[Event]:
        return [("content_part.added", self._within(part=self._part()))]

    def _added(self, change: Change) -> list[Event]:
        return [(f"{self.part_type}.delta", self._within(delta=change.text))]

    def _closed(self) -> list[Event]:
        part = self._part()
        return [(f"{self.part_type}.done", self._within(**part)), ("content_part.done", self._within(part=part))]


class _Thought(_Text):
    id_prefix, part_type = "rs", "reasoning_text"

    def contents(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": [self._part()]}


class _Message(_Text):
    id_prefix, part_type = "msg", "output_text"

    def contents(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()]}

    def to_keep(self) -> Json:
        return self.as_json() | {"content": self.block.text}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": self.block.logprobs}

    def _added(self, change: Change) -> list[Event]:
        return [("output_text.delta", self._within(delta=change.text, logprobs=change.logprobs))]


class _Call(Item):
    def __init__(self, block: Block, callee: Callee) -> None:
        super().__init__(block)
        self._callee = callee

    def contents(self) -> Json:
        callee = self._callee
        namespace = {"namespace": callee.namespace} if callee.namespace else {}
        return {"type": callee.call_type, "call_id": f"call_{self.block.key}", "name": callee.name, **namespace}


class _FunctionCall(_Call):
    id_prefix = "fc"

    def contents(self) -> Json:
        return super().contents() | {"arguments": self.block.text}

    def _added(self, change: Change) -> list[Event]:
        return [("function_call_arguments.delta", self._place | {"delta": change.text})]

    def _closed(self) -> list[Event]:
        done = {"name": self._callee.name, "arguments": self.block.text}
        return [("function_call_arguments.done", self._place | done)]


class _CustomCall(_Call):
    """The model writes the input as a string of JSON, so it is sent in one piece at the end."""

    id_prefix = "ctc"

    def contents(self) -> Json:
        return super().contents() | {"input": self.block.arguments("trailing-strings").get(CUSTOM_INPUT, "")}

    def _closed(self) -> list[Event]:
        text = self.contents()["input"]
        return [
            ("custom_tool_call_input.delta", self._place | {"delta": text}),
            ("custom_tool_call_input.done", self._place | {"input": text}),
        ]


class _SearchCall(_Call):
    id_prefix = "tsc"

    def contents(self) -> Json:
        call = {
            "call_id": f"call_{self.block.key}",
            "execution": "client",
            "arguments": self.block.arguments("trailing-strings"),
        }
        return {"type": CallType.SEARCH, **call}


_CALLS = {CallType.FUNCTION: _FunctionCall, CallType.CUSTOM: _CustomCall, CallType.SEARCH: _SearchCall}


def item_of(block: Block, callees: dict[str, Callee]) -> Item:
    if block.kind is not Kind.CALL:
        return _Thought(block) if block.kind is Kind.THOUGHT else _Message(block)
    callee = callees.get(block.name) or Callee(CallType.FUNCTION, block.name)
    return _CALLS[callee.call_type](block, callee)

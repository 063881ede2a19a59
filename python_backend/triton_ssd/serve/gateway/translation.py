"""Responses and Messages become a chat completion, so one conversation gives the same tokens in all three APIs."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from triton_ssd.api.declaration import MAX_INPUT_BYTES
from triton_ssd.api.inputs import MAX_TOOLS
from triton_ssd.serve.gateway.completions.bodies import ChatBody
from triton_ssd.serve.gateway.errors import ApiError, refusal
from triton_ssd.serve.gateway.generation import Generation
from triton_ssd.serve.gateway.shapes import GeneratingBody, Json


class TranslatedBody(GeneratingBody):
    chat_template_kwargs: Json | None = None

    def chat_fields(self) -> Json:
        """The fields that have the same name and meaning in a chat completion."""
        return self.shared() | {"seed": self.seed, "chat_template_kwargs": self.chat_template_kwargs}


class Function(NamedTuple):
    """A tool as the model is offered it."""

    definition: Json  # a function in OpenAI's chat format
    place: str  # in the client's body
    deferred: bool = False  # The prompt does not list it, and the conversation describes it once it is loaded.

    @property
    def name(self) -> str:
        return str(self.definition["name"])


class Translation:
    """A chat completion in the making. It notes where the client put each part, so that an error can name that."""

    def __init__(self, fields: Json, names: Mapping[str, str], schema_key: str) -> None:
        """`names` has the API's own names for fields of a chat, and `schema_key` that for a tool's parameters."""
        self.fields = fields
        self.messages: list[Json] = []
        self.functions: dict[str, Function] = {}
        self._places, self._schema_key = dict(names), schema_key
        self._loaded: set[str] = set()
        self._described_bytes = 0

    def set_effort(self, effort: str | None, place: str) -> None:
        """A conversation may change it, and the latest holds."""
        if effort:
            self.fields["reasoning_effort"], self._places["reasoning_effort"] = effort, place

    def add(self, message: Json, place: str) -> None:
        self._places[f"messages.{len(self.messages)}"] = place
        self.messages.append(message)

    def add_result(self, result: Json, place: str, id_key: str) -> None:
        self._places[f"messages.{len(self.messages)}.tool_call_id"] = f"{place}.{id_key}"
        self.add({"role": "tool", **result}, place)

    def add_call(self, call_id: str, name: str, arguments: object, place: str) -> None:
        """Adds it to the last message, which must be the assistant's."""
        calls = self.messages[-1].setdefault("tool_calls", [])
        self._places[f"messages.{len(self.messages) - 1}.tool_calls.{len(calls)}"] = place
        calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def offer(self, function: Function) -> None:
        if function.name in self.functions:
            raise refusal(f"{function.place}.name", f"two tools are named {function.name}")
        self._put(function)

    def load(self, functions: Iterable[Function]) -> str:
        """Make tools callable from within the conversation, and give the text that describes them there.

        Among the others at the top of the prompt, they would cost the cached prefix.
        """
        definitions = []
        for function in functions:
            known = self.functions.get(function.name)
            self._put(function._replace(deferred=known.deferred if known else True))
            self._loaded.add(function.name)
            definitions.append(json.dumps(function.definition, ensure_ascii=False))
            self._described_bytes += len(definitions[-1])
            if self._described_bytes > MAX_INPUT_BYTES:  # A short reference may stand for a long definition.
                raise refusal(function.place, f"the loaded tools are over the limit of {MAX_INPUT_BYTES} bytes in all")
        return "\n".join(["You can now also call:", *definitions]) if definitions else "No tools were found."

    def _put(self, function: Function) -> None:
        self.functions[function.name] = function
        if len(self.functions) > MAX_TOOLS:
            raise refusal(function.place, f"over the limit of {MAX_TOOLS} tools in all")

    def list_in_prompt(self, names: Iterable[str]) -> None:
        """Lists these tools at the top of the prompt, unless the conversation has described them."""
        for name in (self.functions.keys() & names) - self._loaded:
            self.functions[name] = self.functions[name]._replace(deferred=False)

    def generation(self) -> Generation:
        """Its refusals, now and later, name the places in the client's own body."""
        tools = []
        for index, function in enumerate(self.functions.values()):
            self._places[f"tools.{index}"] = self._places[f"tools.{index}.function"] = function.place
            self._places[f"tools.{index}.function.parameters"] = f"{function.place}.{self._schema_key}"
            tools.append(
                {"type": "function", "function": function.definition, "defer_loading": function.deferred or None}
            )
        try:
            body = ChatBody.of(self.fields | {"messages": self.messages, "tools": tools})
            return replace(body.generation(), places=self._places)
        except ApiError as error:
            raise error.renamed(self._places) from error

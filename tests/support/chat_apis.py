"""One conversation through each of the three chat APIs, by their makers' packages, streamed or not."""

import json
from typing import NamedTuple

from tests.support.real_answers import Turn


class Reply(NamedTuple):
    turn: Turn
    wants_results: bool  # as its finish reason says
    reasoning_tokens: int | None  # Messages does not count them.


class _Conversation:
    """Thinking is on. What a reply has is sent back with the next request, as that API's users do."""

    def __init__(self, client, stream, tools, budget=None):
        self._client, self._stream, self._budget = client, stream, budget
        self._functions = [tool["function"] for tool in tools or ()]
        self._history, self._call_ids = [], []

    def ask(self, question):
        self._history.append({"role": "user", "content": question})
        return self._reply()

    def give(self, result):
        """As that of each call."""
        self._history += self._results(result)
        return self._reply()

    def _options(self, tools):
        budget = {} if self._budget is None else {"thinking_token_budget": self._budget}
        return {"model": "any", "temperature": 0, "extra_body": budget} | ({"tools": tools} if tools else {})


class ChatCompletions(_Conversation):
    def _reply(self):
        options = self._options([{"type": "function", "function": each} for each in self._functions])
        options |= {"messages": self._history, "max_tokens": 999, "reasoning_effort": "high"}
        if self._stream:
            with self._client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
                whole = stream.get_final_completion()
        else:
            whole = self._client.chat.completions.create(**options)
        message, calls = whole.choices[0].message, whole.choices[0].message.tool_calls or []
        self._history.append(message.to_dict(exclude_none=True))
        self._call_ids = [call.id for call in calls]
        read = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        turn = Turn(getattr(message, "reasoning_content", None) or "", message.content or "", read)
        counted = whole.usage.completion_tokens_details.reasoning_tokens
        return Reply(turn, {"tool_calls": True, "stop": False}[whole.choices[0].finish_reason], counted)

    def _results(self, result):
        return [{"role": "tool", "tool_call_id": each, "content": result} for each in self._call_ids]


class Responses(_Conversation):
    def _reply(self):
        options = self._options([{"type": "function", "strict": False, **each} for each in self._functions])
        options |= {"input": self._history, "max_output_tokens": 999, "reasoning": {"effort": "high"}}
        if self._stream:
            events = list(self._client.responses.create(**options, stream=True))
            whole = events[-1].response
            for index, item in enumerate(whole.output):
                deltas = [each.delta for each in events if each.type.endswith(".delta") and each.output_index == index]
                assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
        else:
            whole = self._client.responses.create(**options)
        assert whole.status == "completed"
        calls = [item for item in whole.output if item.type == "function_call"]
        self._history += [item.to_dict(exclude_none=True) for item in whole.output]
        self._call_ids = [call.call_id for call in calls]
        thought = "".join(item.content[0].text for item in whole.output if item.type == "reasoning")
        turn = Turn(thought, whole.output_text, [(call.name, json.loads(call.arguments)) for call in calls])
        return Reply(turn, bool(calls), whole.usage.output_tokens_details.reasoning_tokens)

    def _results(self, result):
        return [{"type": "function_call_output", "call_id": each, "output": result} for each in self._call_ids]


class Messages(_Conversation):
    def _reply(self):
        thinking = {"type": "adaptive"} if self._budget is None else {"type": "enabled", "budget_tokens": self._budget}
        options = {"model": "any", "messages": self._history, "max_tokens": 999, "thinking": thinking}
        options |= {"output_config": {"effort": "high"}, "extra_body": {"temperature": 0}}
        if self._functions:
            options["tools"] = [
                {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
                for each in self._functions
            ]
        if self._stream:
            with self._client.messages.stream(**options) as stream:
                whole = stream.get_final_message()
        else:
            whole = self._client.messages.create(**options)
        calls = [block for block in whole.content if block.type == "tool_use"]
        self._history.append({"role": "assistant", "content": whole.content})
        self._call_ids = [call.id for call in calls]
        thought, text = (
            "".join(getattr(block, kind) for block in whole.content if block.type == kind)
            for kind in ("thinking", "text")
        )
        turn = Turn(thought, text, [(call.name, call.input) for call in calls])
        return Reply(turn, {"tool_use": True, "end_turn": False}[whole.stop_reason], None)

    def _results(self, result):
        blocks = [{"type": "tool_result", "tool_use_id": each, "content": result} for each in self._call_ids]
        return [{"role": "user", "content": blocks}]

"""The `preprocessing` model: public inputs to a checked, tokenized request."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.api.inputs import GRAMMAR_INPUTS
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.requests import RequestMaker
from triton_ssd.api.stock import is_stock, own_inputs
from triton_ssd.api.tensors import ALL_INPUTS, REQUEST_ID, TICKET, TRITONS_OWN
from triton_ssd.backend.base import TritonModel
from triton_ssd.backend.files import fetch, given_template, load_tokenizer
from triton_ssd.backend.messages import error_response, send
from triton_ssd.backend.relay import request_tensor
from triton_ssd.config.plans import find_target
from triton_ssd.config.settings import Settings
from triton_ssd.errors import RequestError, StartupError
from triton_ssd.pipeline.request import MAX_INT
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.text.chat_format import ChatFormat

_LARGE_BYTES, _ELEMENT_BYTES = 2**15, 2**7
_SCHEMA_THREADS = 32  # Most of those that are busy only wait for a trial.


class PreprocessingModel(TritonModel):
    def load(self, settings: Settings) -> None:
        target = fetch(find_target(settings))
        template, tokenizer = given_template(settings), load_tokenizer(target, settings)
        try:
            tokenizer.check_variables(json.loads(settings.chat_template_kwargs or "{}"))
            if template:
                tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
        except RequestError as error:
            raise StartupError(f"Cannot render a chat: {error}", "Check --chat-template and its kwargs.") from error
        # The orchestrator's limit is the one that counts, so a config.pbtxt that names none here adds no default.
        context = target.context_within(settings.given().get("max_context", MAX_INT))
        chat_format = ChatFormat.of(target, template, settings.tool_format)
        prompter = Prompter(tokenizer, context, chat_format, grammars_for(target.tokenizer_file))
        self._make_request = RequestMaker(prompter, target.vocab_size or tokenizer.size)
        self._schema_lane = ThreadPoolExecutor(_SCHEMA_THREADS, "requests with schemas")
        self._slow_lane = ThreadPoolExecutor(1, "large requests")

    def execute(self, requests: list[Any]) -> None:
        with self.heartbeat.working():
            for request in requests:
                self._take(request)

    def unload(self) -> None:
        self._slow_lane.shutdown()
        self._schema_lane.shutdown()

    def _take(self, request: Any) -> None:
        """A large request can take seconds to tokenize, and a schema to try. Each holds up only its own kind."""
        sender = request.get_response_sender()
        try:
            values = _values(request)
        except Exception as error:
            send(sender, error_response(error), last=True)
            return
        if any(map(values.get, GRAMMAR_INPUTS)):
            self._schema_lane.submit(self._answer, sender, values)
        elif _size(list(values.values())) > _LARGE_BYTES:
            self._slow_lane.submit(self._answer, sender, values)
        else:
            self._answer(sender, values)

    def _answer(self, sender: Any, values: dict[str, object]) -> None:
        try:
            with self.heartbeat.working(), own_inputs(values) as inputs:  # on any thread
                tensor = request_tensor(self._make_request(inputs), is_stock(values), self.folder.secret)
                response = pb_utils.InferenceResponse([tensor])
        except Exception as error:
            response = error_response(error)
        send(sender, response, last=True)


def _size(value: object) -> int:
    """About its bytes. An element counts for more, since each is checked and tokenized on its own."""
    if isinstance(value, list):
        overhead = _ELEMENT_BYTES * len(value)
        return overhead if overhead > _LARGE_BYTES else overhead + sum(map(_size, value))
    return len(value) if isinstance(value, bytes | str) else 0


def _values(request: Any) -> dict[str, object]:
    """Over HTTP, Triton turns a key that names no input into a parameter, where a misspelling would go unnoticed."""
    try:
        parameters = json.loads(request.parameters())
    except ValueError as error:
        raise RequestError("parameters: a name or a value is not valid UTF-8") from error
    given = parameters.keys() - {REQUEST_ID, TICKET}
    values = {name: value for name, value in parameters.items() if name in given and not name.startswith(TRITONS_OWN)}
    for tensor in request.inputs():
        if (name := tensor.name()) in values:
            raise RequestError(f"{name}: given both as an input and as a parameter")
        values[name] = tensor.as_numpy().ravel().tolist() if ALL_INPUTS[name].is_list else tensor.as_numpy().item()
    return values

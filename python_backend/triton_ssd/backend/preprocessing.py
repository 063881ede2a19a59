"""The `preprocessing` model: public inputs to a checked, tokenized request."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.api.envelopes import encode_request
from triton_ssd.api.intake import Intake
from triton_ssd.api.prompting import Prompter
from triton_ssd.api.requests import RequestMaker
from triton_ssd.api.stock import is_stock
from triton_ssd.api.tensors import ALL_INPUTS, CHOICES, REQUEST, REQUEST_ID, TICKET, TRITONS_OWN
from triton_ssd.backend.files import fetch, given_template, load_tokenizer
from triton_ssd.backend.messages import DecoupledModel, error_response, send, text_tensor
from triton_ssd.config.plans import find_target
from triton_ssd.config.settings import Settings
from triton_ssd.errors import RequestError, StartupError
from triton_ssd.pipeline.request import Request
from triton_ssd.processes.log_lines import NOTICE
from triton_ssd.sampling.grammar import grammars_for
from triton_ssd.text.chat.format_summary import format_summary, format_warnings
from triton_ssd.text.tokens.files import file_for_grammars

logger = logging.getLogger(__name__)


class PreprocessingModel(DecoupledModel):
    def load(self, settings: Settings) -> None:
        target = fetch(find_target(settings))
        template, tokenizer = given_template(settings), load_tokenizer(target, settings)
        try:
            tokenizer.check_variables(json.loads(settings.chat_template_kwargs or "{}"))
            if template:
                tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
        except RequestError as error:
            raise StartupError(f"Cannot render a chat: {error}", "Check --chat-template and its kwargs.") from error
        logger.log(NOTICE, "Chat format: %s", format_summary(tokenizer))
        for warning in format_warnings(tokenizer):
            logger.warning("%s", warning)
        context = target.context_within(settings.max_context)
        prompter = Prompter(tokenizer, context, grammars_for(file_for_grammars(target)))
        self._intake = Intake(RequestMaker(prompter, target.vocab_size or tokenizer.size))

    def unload(self) -> None:
        self._intake.close()

    def start(self, request: Any, sender: Any) -> None:
        values = _values(request)
        answer = str(values.pop(CHOICES, ""))
        self._intake.take(values, answer, partial(self._answer, sender, is_stock(values)))

    def _answer(self, sender: Any, stock: bool, make: Callable[[], Request]) -> None:
        try:
            with self.heartbeat.working():  # on any thread
                envelope = encode_request(make(), stock, self.folder.secret)
                response = pb_utils.InferenceResponse([text_tensor(REQUEST, envelope)])
        except Exception as error:
            response = error_response(error)
        send(sender, response, last=True)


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
        values[name] = tensor.as_numpy().flatten() if ALL_INPUTS[name].is_list else tensor.as_numpy().item()
    return values

"""Errors, in OpenAI's shape and in Anthropic's."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from triton_ssd.serve.door.limits import Refusal
from triton_ssd_client import ClientError, InvalidRequestError, TooLongError, UnavailableError

ANTHROPIC_ROUTES = "/v1/messages"

# The public model's inputs that have another name in OpenAI's completions.
_FIELDS = {
    "text_input": "prompt",
    "input_ids": "prompt",
    "stop_words": "stop",
    "guided_decoding_guide": "response_format",
    "forced_tool": "tool_choice",
    "return_prompt_log_probs": "echo",
}
_PLACE = re.compile(r"\S+(?=:)")  # A refusal starts with its place.
_TOO_LONG = "context_length_exceeded"
_CODES = {HTTPStatus.UNAUTHORIZED: "invalid_api_key"}
_ANTHROPIC_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


class ApiError(Refusal):
    def __init__(self, status: HTTPStatus, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """For an API that has its own names for some places, such as `tools.2.function`. The longest match counts."""
        if not (self.param and (match := _PLACE.match(str(self)))):
            return self
        parts = match[0].split(".")
        for length in range(len(parts), 0, -1):
            if name := names.get(".".join(parts[:length])):
                # The keys within a message differ from API to API, so only those that `names` lists can be told.
                place = name if parts[0] == "messages" else ".".join([name, *parts[length:]])
                return ApiError(self.status, place + str(self)[match.end() :], place, self.code)
        return self


def error_body(error: Refusal) -> dict[str, Any]:
    return (anthropic_error if error.path.startswith(ANTHROPIC_ROUTES) else openai_error)(error)


def openai_error(error: Refusal) -> dict[str, Any]:
    kind = "server_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    param, code = (error.param, error.code) if isinstance(error, ApiError) else (None, _CODES.get(error.status))
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def anthropic_error(error: Refusal) -> dict[str, Any]:
    too_long = isinstance(error, ApiError) and error.code == _TOO_LONG  # Its clients know that only by these words.
    message = f"prompt is too long: {error}" if too_long else str(error)
    described = {"type": _ANTHROPIC_TYPES.get(error.status, "invalid_request_error"), "message": message}
    return {"type": "error", "error": described, "request_id": error.headers.get("request-id")}


def refusal(param: str, reason: str, code: str | None = None) -> ApiError:
    return ApiError(HTTPStatus.BAD_REQUEST, f"{param}: {reason}", param, code)


def unsupported(param: str, hint: str = "") -> ApiError:
    return refusal(param, "; ".join(filter(None, ("not supported by this server", hint))), "unsupported_parameter")


def from_client(error: ClientError) -> ApiError:
    message = str(error)
    if isinstance(error, UnavailableError):
        return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message)
    if not isinstance(error, InvalidRequestError):
        return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, message)
    code = _TOO_LONG if isinstance(error, TooLongError) else None
    field = error.field
    if field == "chat_template":
        return refusal("messages", "the model has no chat template; use /v1/completions, or serve with --chat-template")
    if field in _FIELDS:
        message, field = message.replace(field, _FIELDS[field], 1), _FIELDS[field]
    if code:  # LiteLLM, for one, knows the error only by these words.
        message += ". This model's maximum context length is exceeded."
    return ApiError(HTTPStatus.BAD_REQUEST, message, field, code)

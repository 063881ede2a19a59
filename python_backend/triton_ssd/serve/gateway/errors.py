"""Errors in OpenAI's shape."""

from http import HTTPStatus

from triton_ssd.serve.door.limits import Refusal
from triton_ssd.serve.gateway.shapes import Json
from triton_ssd_client import ClientError, InvalidRequestError, TooLongError, UnavailableError

# The public model's inputs that have another name here.
_FIELDS = {
    "text_input": "prompt",
    "stop_words": "stop",
    "guided_decoding_guide": "response_format",
    "forced_tool": "tool_choice",
}
_CODES = {HTTPStatus.UNAUTHORIZED: "invalid_api_key"}


class ApiError(Refusal):
    def __init__(self, status: HTTPStatus, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message)
        self.param, self.code = param, code


def error_body(error: Refusal) -> Json:
    kind = "server_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    param, code = (error.param, error.code) if isinstance(error, ApiError) else (None, _CODES.get(error.status))
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def refusal(param: str, reason: str, code: str | None = None) -> ApiError:
    return ApiError(HTTPStatus.BAD_REQUEST, f"{param}: {reason}", param, code)


def from_client(error: ClientError) -> ApiError:
    message = str(error)
    if isinstance(error, UnavailableError):
        return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message)
    if not isinstance(error, InvalidRequestError):
        return ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, message)
    code, field = "context_length_exceeded" if isinstance(error, TooLongError) else None, error.field
    if field == "chat_template":
        return refusal("messages", "the model has no chat template; use /v1/completions, or serve with --chat-template")
    if field in _FIELDS:
        message, field = message.replace(field, _FIELDS[field], 1), _FIELDS[field]
    if code:  # LiteLLM, for one, knows the error only by these words.
        message += ". This model's maximum context length is exceeded."
    return ApiError(HTTPStatus.BAD_REQUEST, message, field, code)

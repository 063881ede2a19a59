"""Checks the public model's inputs, and makes a request of them."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError
from typing_extensions import TypedDict

from triton_ssd.deploy.settings import AnyCase
from triton_ssd.errors import RequestError
from triton_ssd.pipeline.request import Request
from triton_ssd.sampling.settings import Sampling
from triton_ssd.speculation.messages import MAX_LOOKAHEAD, Mode
from triton_ssd.text.tokenizer import Tokenizer

MAX_PROMPT_BYTES = 2**21  # about half a million tokens


class _Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


class Inputs(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    text_input: str | None = None
    messages: Json[Annotated[list[_Message], Field(min_length=1)]] | None = None
    max_tokens: int = Field(512, ge=1)
    ignore_eos: bool = False
    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    mode: Annotated[Mode, AnyCase] | None = None
    num_draft_tokens: int | None = Field(None, ge=1, le=MAX_LOOKAHEAD)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate({name: _text(name, value) for name, value in values.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            field, reason = ".".join(map(str, problem["loc"])), problem["msg"]
            if problem["type"] == "extra_forbidden" and len(problem["loc"]) == 1:
                close = difflib.get_close_matches(field, cls.model_fields, n=1)
                reason = f"no such input; did you mean {close[0]}?" if close else "no such input"
            raise RequestError(f"{field:.100}: {reason}") from error

    def request(self, tokenizer: Tokenizer) -> Request:
        if self.messages is not None and self.text_input is None:
            prompt = tokenizer.encode_chat(self.messages)
        elif self.text_input is not None and self.messages is None:
            prompt = tokenizer.encode(self.text_input)
        else:
            raise RequestError("give exactly one of text_input and messages")
        sampling = Sampling.from_request(self.temperature, self.top_k, self.top_p, self.seed)
        return Request(
            prompt, self.max_tokens, sampling, self.mode, self.num_draft_tokens, self.ignore_eos, self.stream
        )


def _text(name: str, value: object) -> object:
    if not isinstance(value, bytes):
        return value
    if len(value) > MAX_PROMPT_BYTES:
        raise RequestError(f"{name}: {len(value)} bytes is over the limit of {MAX_PROMPT_BYTES}")
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise RequestError(f"{name}: not valid UTF-8 at byte {error.start}") from error

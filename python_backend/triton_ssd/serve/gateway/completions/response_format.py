"""A request's `response_format`, as OpenAI's clients write it and as llama.cpp's do."""

from typing import Literal

from pydantic import ConfigDict, Field

from triton_ssd.serve.gateway.errors import refusal
from triton_ssd.serve.gateway.shapes import Json, Lenient


class _Described(Lenient):
    # The schema is optional, so one that stands in the wrong place would otherwise go unnoticed.
    model_config = ConfigDict(extra="forbid")

    name: str = ""
    description: str = ""
    body: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class ResponseFormat(_Described):
    """OpenAI describes the schema within `json_schema`. Other servers also take the same keys beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Described | None = None

    def options(self) -> Json:
        inner = self.json_schema or _Described()
        if self.body is not None and inner.body not in (None, self.body):
            raise refusal("response_format.schema", "differs from json_schema.schema; give one of the two")
        schema = inner.body if self.body is None else self.body
        if schema is not None and self.type == "text":
            raise refusal("response_format.type", "expected json_schema, since there is a schema")
        if (description := inner.description or self.description) and self.type != "text":
            schema = _described(schema or {"type": "object"}, description)
        if schema is not None:
            # OpenAI's specification promises a valid answer only with `strict`.
            return {"guided_decoding_guide": schema, "guided_decoding_strict": bool(inner.strict or self.strict)}
        if self.type == "json_schema" and not self.json_schema:
            raise refusal("response_format.json_schema", "missing")
        return {} if self.type == "text" else {"guided_decoding_guide_type": "json"}


def _described(schema: Json, description: str) -> Json:
    """It tells the model what the format is for, as the schema's own does."""
    own = schema.get("description")
    return {**schema, "description": description if own in (None, "", description) else f"{description}\n\n{own}"}

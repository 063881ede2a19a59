"""The engines and number formats that a user can name."""

from enum import StrEnum


class EngineName(StrEnum):
    AUTO = "auto"
    NATIVE = "native"
    TRANSFORMERS = "transformers"
    TRTLLM = "trtllm"


class Dtype(StrEnum):
    AUTO = "auto"
    INT4 = "int4"
    INT8 = "int8"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

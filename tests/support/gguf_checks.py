"""What the tests of GGUF files share."""

import gguf

from tests.support.models import TOKENS, all_logits, oracle_logits, relative_error
from tests.support.pipeline import decoder
from triton_ssd.checkpoints.hub import find_model


def found(file):
    return find_model(str(file), None, with_tokenizer=True)


def setting(**keys):
    """Changes the keys of a file's architecture. None removes one."""

    def change(writer):
        for key, value in keys.items():
            writer.kv_data[0].pop(f"{writer.arch}.{key}", None)
            if value is not None:
                writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))

    return change


def assert_same_model(file, source):
    for engine in ("native", "transformers"):
        logits = all_logits(decoder(found(file).folder, engine))
        assert relative_error(logits, oracle_logits(source, TOKENS)) < 2e-5, engine

"""A context that nobody has named, in a real Triton."""

import httpx
import pytest

from tests.support.serving import PROMPT
from triton_ssd.config.repository import write_repository
from triton_ssd.config.settings import Settings
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd_client import Client, InvalidRequestError

DRAFTS_OWN = 256


def test_the_models_of_an_exported_repository_and_the_gateway_agree_on_it(tiny):
    """Only the target and the draft need `kv_memory` for themselves, and here it is what limits the context."""
    pair = {"target": str(tiny(max_position_embeddings=2**17)), "draft": str(tiny(max_position_embeddings=DRAFTS_OWN))}
    settings, lines = on_private_ports(Settings.parse(pair | {"dtype": "float32", "kv_memory": "4MB"})), []
    with (
        running_server(settings, lines.append, amend=lambda folder: write_repository(settings, folder)) as server,
        Client(server.url(), timeout=60) as client,
    ):
        context = server.plans[0].max_context
        assert 2 * DRAFTS_OWN < context < 8192
        said = [line for line in lines if line.text.startswith("Context: ")]
        assert [bool(line.model) for line in said] == [False, True]  # `serve`, and then one model for all
        assert {line.text.partition(", limited by --kv-memory.")[0] for line in said} == {
            f"Context: {context:,} of the model's 131,072 tokens"
        }
        assert httpx.get(f"{server.url('openai')}/v1/models").json()["data"][0]["max_model_len"] == context
        with pytest.raises(InvalidRequestError, match=f"allowed are 1 to {context - 1}"):
            client.generate([1] * context)
        answers = [client.generate([1] * (context - 5), mode=mode, ignore_eos=True) for mode in ("ar", "sd", "ssd")]
        assert [answer.token_ids for answer in answers] == [answers[0].token_ids] * 3
        assert len(answers[0].token_ids) == 5
        assert len(client.generate(PROMPT, max_tokens=2 * DRAFTS_OWN, ignore_eos=True).token_ids) == 2 * DRAFTS_OWN

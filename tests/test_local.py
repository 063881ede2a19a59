"""A server from Python, and batches on it."""

import asyncio
from unittest.mock import patch

import psutil
import pytest

from tests.support.serving import greedy
from triton_ssd.errors import StartupError
from triton_ssd.local import local_server
from triton_ssd_client import AsyncClient, Client, InvalidRequestError

PROMPTS = [f"{number}, " for number in range(12)]


def test_a_batch_keeps_a_private_server_full_and_the_server_ends_with_the_block(tiny, tmp_path, capsys):
    (config := tmp_path / "settings.toml").write_text('max-sequences = 2\nmax-queue = 1\ndtype = "int4"')
    before = set(psutil.Process().children(recursive=True))
    with (
        patch("triton_ssd.local.Client", wraps=Client) as opened,
        local_server(config, target=tiny(), dtype="float32") as client,
    ):
        answers = client.generate_batch(PROMPTS, max_tokens=30, ignore_eos=True)
        assert [each.token_ids for each in answers] == [greedy(tiny(), prompt=each) for each in PROMPTS]
        assert "12/12" in capsys.readouterr().err
        assert max(each.stats.queue_seconds for each in answers) > 0

        async def asynchronously(**options):
            async with AsyncClient(opened.call_args.args[0], timeout=60) as other:
                return await other.generate_batch(["a", "", [1, 2]], progress=False, max_tokens=1, **options)

        for run in (
            lambda **options: asyncio.run(asynchronously(**options)),
            lambda **options: client.generate_batch(["a", "", [1, 2]], max_tokens=1, **options),
        ):
            first, error, third = run(return_errors=True)
            assert (first.prompt_tokens, type(error), third.prompt_tokens) == (1, InvalidRequestError, 2)
            with pytest.raises(InvalidRequestError, match="prompt 1 of the batch"):
                run()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_misspelt_setting_is_named():
    with pytest.raises(StartupError, match="Did you mean max-context"), local_server(max_model_len=9):
        pass

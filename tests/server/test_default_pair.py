"""The promises about the default pair itself: `scripts/test -m default_pair`."""

import pytest

from benchmarks.quality import measure_quality
from triton_ssd.bench.prompts import load_prompts
from triton_ssd.config.settings import Settings
from triton_ssd.engines.native.cpu.features import instruction_sets
from triton_ssd.serve.ports import on_private_ports
from triton_ssd.serve.service import running_server
from triton_ssd_client import Client

pytestmark = [pytest.mark.default_pair, pytest.mark.timeout(1800)]

SAMPLINGS = [{}, {"temperature": 1.0, "seed": 1}, {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "seed": 2}]


def test_every_mode_gives_the_same_tokens_in_int8():
    settings = on_private_ports(Settings(dtype="int8", target_device="cpu"))
    with running_server(settings) as server, Client(server.url()) as grpc, Client(server.url("http")) as http:
        for prompt in load_prompts([], 3):
            chat = [{"role": "user", "content": prompt}]
            for sampling in SAMPLINGS:
                plain, *speculated = (
                    client.generate(chat, max_tokens=48, mode=mode, lookup_answers=False, **sampling)
                    for client, mode in ((grpc, "ar"), (grpc, "sd"), (http, "ssd"))
                )
                assert all(answer.token_ids == plain.token_ids for answer in speculated)
                assert all(answer.stats.accepted > 0 for answer in speculated)


def test_int8_stays_close_to_float32():
    agreement, kl = (0.96, 0.01) if instruction_sets()[0] == "avx2" else (0.97, 0.005)
    quality = measure_quality(Settings().target, load_prompts([], 6), 64)["int8"]["answers"]
    assert quality.top1_agreement >= agreement
    assert quality.mean_kl <= kl

"""The zeros of GPTQ, as each of its writers has stored them."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.support.quantized import packed
from triton_ssd.checkpoints.folder import Checkpoint
from triton_ssd.checkpoints.quantization import misread_by
from triton_ssd.checkpoints.tensors.reading import stored_tensors
from triton_ssd.errors import StartupError

INPUTS, OUTPUTS = 32, 96


def as_they_are(zeros, bits):
    return packed(zeros, bits)


def each_less_one(zeros, bits):
    return packed((zeros - 1) % 2**bits, bits)


def words_less(amounts):
    """`amounts` are for the words in turn, each as a string of bits from the lowest on."""
    numbers = [int(amount[::-1], 2) for amount in amounts]

    def store(zeros, bits):
        words = packed(zeros, bits)
        return (words - torch.tensor(numbers * (words.shape[1] // len(numbers)))).int()

    return store


THREE_BITS_OF_OLD = words_less([(run * 11)[:32] for run in ("001", "010", "100")])
FOUR_BITS = words_less(["1000" * 8])


def written_by(release, bits, **more):
    return {"bits": bits, "meta": {"quantizer": ["optimum:1.24.0", f"gptqmodel:{release}"]}, **more}


# The config, the module's own bits, and how its zeros are stored.
WRITERS = [
    ({"bits": 3}, 3, each_less_one),
    (written_by("0.9.0", 3), 3, THREE_BITS_OF_OLD),
    (written_by("6.0.3", 3), 3, THREE_BITS_OF_OLD),
    (written_by("6.0.3", 3, checkpoint_format="gptq_v2"), 3, as_they_are),
    (written_by("7.0.0", 3), 3, each_less_one),
    (written_by("10.1.0-dev", 3), 3, each_less_one),
    (written_by("2.2.0", 4), 4, FOUR_BITS),
    (written_by("7.3.1", 4), 8, FOUR_BITS),
    (written_by("5.6.12", 4), 3, FOUR_BITS),
    (written_by("7.3.2", 4), 8, words_less(["10000000" * 4])),
]


def read_zeros(folder, config, bits, words, rows=slice(0, OUTPUTS)):
    """With levels of 0 and scales of -1, a weight is its zero."""
    parts = {"qweight": torch.zeros(INPUTS * bits // 32, OUTPUTS).int(), "scales": -torch.ones(1, OUTPUTS).half()}
    parts["qzeros"] = words
    save_file({f"mlp.linear.{name}": part for name, part in parts.items()}, folder / "model.safetensors")
    quantization = {"quant_method": "gptq", **config}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": quantization}))
    return stored_tensors(Checkpoint("packed", folder))["mlp.linear.weight"][rows][:, 0].tolist()


@pytest.mark.parametrize(("config", "bits", "store"), WRITERS)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**16), first=st.integers(0, OUTPUTS - 1))
def test_any_zeros_are_read_as_their_writer_meant_them(tmp_path_factory, config, bits, store, seed, first):
    zeros = torch.randint(2**bits, (1, OUTPUTS), generator=torch.Generator().manual_seed(seed))
    folder, rows = tmp_path_factory.mktemp("gptq"), slice(first, OUTPUTS)
    assert read_zeros(folder, config | {"sym": False}, bits, store(zeros, bits), rows) == zeros[0, rows].tolist()


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(("bits", "store"), [*dict.fromkeys(row[1:] for row in WRITERS), (4, as_they_are)])
def test_symmetric_zeros_are_in_the_middle_whatever_the_config_says_of_them(tmp_path, layout, bits, store):
    middle, config = 2 ** (bits - 1), {"bits": bits, "sym": True, "checkpoint_format": layout}
    assert read_zeros(tmp_path, config, bits, store(torch.full((1, OUTPUTS), middle), bits)) == [middle] * OUTPUTS


@pytest.mark.parametrize("zeros", [torch.ones(1, OUTPUTS).long(), torch.arange(OUTPUTS)[None] % 15 + 1])
def test_other_zeros_are_refused_in_a_module_that_is_called_symmetric(tmp_path, zeros):
    config, words = {"bits": 4, "sym": True}, each_less_one(zeros, 4)
    with pytest.raises(StartupError, match=r"sym = true, but the zeros of mlp\.linear are not 8"):
        read_zeros(tmp_path, config | {"dynamic": {"+:.*attn": {"sym": False}}}, 4, words)
    assert read_zeros(tmp_path, config | {"dynamic": {"+:mlp": {"sym": False}}}, 4, words) == zeros[0].tolist()


def test_zeros_that_were_stored_with_the_wrong_fields_are_refused(tmp_path):
    with pytest.raises(StartupError, match="as if they had 3 bits"):
        read_zeros(tmp_path, written_by("7.1.0", 3), 4, packed(torch.ones(1, OUTPUTS), 4))


@pytest.mark.parametrize(
    ("config", "installed", "misread"),
    [
        (written_by("6.0.3", 3), "7.6.0", "its 3-bit zeros"),
        ({"bits": 3}, "5.8.0", "its 3-bit zeros"),
        (written_by("6.0.3", 3), "5.8.0", None),
        (written_by("6.0.3", 3, format="gptq_v2"), "7.6.0", None),
        (written_by("6.0.3", 4), "7.6.0", None),
        (written_by("7.6.0", 4, rotation="hadamard"), "7.6.0", "its rotation"),
    ],
)
def test_what_transformers_would_misread_is_known(config, installed, misread):
    assert misread_by(config, installed) == misread

"""AWQ and GPTQ as GPTQModel writes them, against Transformers on the same files."""

import numpy as np
import pytest

from tests.support.models import TOKENS, all_logits, relative_error
from tests.support.pipeline import decoder

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(900)]

# It searches for AWQ's scales only on a GPU, so here its packer gets those of plain rounding.
WRITE = """
import json, shutil, sys
import numpy as np, torch
from gptqmodel import GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AwqConfig, GPTQConfig

source, folder, options, tokens = *sys.argv[1:3], *map(json.loads, sys.argv[3:])
if options:
    rows = np.random.default_rng(0).integers(0, 256, (8, 64)).tolist()
    model = GPTQModel.load(source, QuantizeConfig(device="cpu", offload_to_disk=False, group_size=32, **options))
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows])
    model.save(folder)
    loading = GPTQConfig(options["bits"], backend="torch")
else:
    model = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    for name, linear in [each for each in model.named_modules() if each[0].endswith("_proj")]:
        low, high = linear.weight.unflatten(1, (-1, 32)).aminmax(dim=2)
        scales = ((high - low) / 13).half().float()
        packed = AwqTorchLinear(4, 32, False, False, linear.in_features, linear.out_features)
        packed.pack(linear, scales, (1 - low / scales).round())
        model.set_submodule(name, packed)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tied = {"lm_head.weight"} if model.config.tie_word_embeddings else set()
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items() if name not in tied}
    save_file(tensors, f"{folder}/model.safetensors")
    model.config.quantization_config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    model.config.save_pretrained(folder)
    loading = AwqConfig(backend="torch_awq")
oracle = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", device_map="cpu", quantization_config=loading)
np.save(f"{folder}/logits.npy", oracle(torch.tensor([tokens])).logits[0].float().detach().numpy())
"""


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("{}", id="awq"),
        '{"bits": 4, "desc_act": true, "sym": false}',
        '{"bits": 2, "sym": false}',
        '{"bits": 3, "sym": false}',
        '{"bits": 3, "sym": true}',
        '{"bits": 8, "format": "gptq_v2"}',
    ],
)
def test_the_logits_are_those_of_transformers(environment, tiny, tmp_path, options):
    """That computes these products in float16, whatever dtype it is asked for."""
    source, folder = tiny(hidden_size=128, intermediate_size=256), tmp_path / "model"
    writer = environment("gptqmodel==7.6.0", "optimum", "torch==2.13.0")
    writer.run("python", "-c", WRITE, source, folder, options, list(TOKENS), GPTQMODEL_CPU_WORKERS="2")
    assert relative_error(all_logits(decoder(folder)), np.load(folder / "logits.npy")) < 0.01

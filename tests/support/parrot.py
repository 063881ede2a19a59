"""A model that writes what it is told to, so that real clients can be led through a real server with no trained one.

It is a Mistral of one layer, with weights that are set by hand:

- A token's embedding is its id in binary, as 15 signs, and a constant 1.
- Attention head h copies the signs of the token h places back into the h-th slot of the residual stream.
- Each neuron of the MLP fires for one run of latest tokens, and adds the signs of the token that is to follow it.
"""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WINDOW = 32  # the tokens that it sees, one for each head
_SIGNS = 16
_CONSTANT = _SIGNS - 1  # No id is so high that it has this bit.
_HIDDEN = WINDOW * _SIGNS
_ROPE_THETA = 30.0  # so low that every frequency tells the places of a window apart
_SHARPNESS, _GAIN = 14.0, 20.0  # of the attention, and of a neuron


def write_parrot(folder, template, answers, special, markers=()):
    """After each cue in `answers` it writes that answer, and after anything else `special[0]`, which ends its turn."""
    tokenizer = _byte_tokenizer(special, markers)
    end = tokenizer.token_to_id(special[0])
    lines = []
    for cue, answer in answers.items():
        tokens, start = tokenizer.encode(cue + answer).ids, len(tokenizer.encode(cue).ids)
        lines.append((tokens[:start], [*tokens[start:], end]))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": special[0],
        "chat_template": template,
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return add_parrot(folder, lines)


def add_parrot(folder, lines):
    """To a folder that has a tokenizer. A line is the tokens of a cue, and those of its answer with their end."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = tokenizer.token_to_id(json.loads((folder / "tokenizer_config.json").read_text())["eos_token"])
    size = tokenizer.get_vocab_size()
    signs = 1.0 - 2 * (torch.arange(size)[:, None] >> torch.arange(_SIGNS) & 1)
    embedding = torch.nn.functional.pad(signs, (0, _HIDDEN - _SIGNS))
    layer = _attention() | _mlp(_next_tokens(tokenizer, lines, end), signs)
    weights = {f"model.layers.0.{name}": weight for name, weight in layer.items()}
    weights |= {"model.embed_tokens": embedding, "model.norm": torch.ones(_HIDDEN), "lm_head": 3 * embedding}
    config = {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "vocab_size": size,
        "hidden_size": _HIDDEN,
        "intermediate_size": len(layer["mlp.gate_proj"]),
        "num_hidden_layers": 1,
        "num_attention_heads": WINDOW,
        "num_key_value_heads": WINDOW,
        "sliding_window": WINDOW,
        "rope_theta": _ROPE_THETA,
        "max_position_embeddings": 2**17,
        "eos_token_id": end,
    }
    save_file(
        {f"{name}.weight": each for name, each in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _byte_tokenizer(special, markers):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(markers))
    return tokenizer


def _next_tokens(tokenizer, lines, end):
    """By the tokens before each, the latest first."""
    following = {(): end}
    for cue, answer in lines:
        tokens = [*cue, *answer]
        for at in range(len(cue), len(tokens)):
            seen = tuple(reversed(tokens[max(0, at - WINDOW) : at]))
            if following.setdefault(seen, tokens[at]) != tokens[at]:
                raise ValueError(f"two answers go on differently after {tokenizer.decode(seen[::-1], False)!r}")
    return following


def _attention():
    """Queries and keys are constants, so only RoPE sets the scores. Head h's query is turned back by h places."""
    query, key, value, output = (torch.zeros(_HIDDEN, _HIDDEN) for _ in range(4))
    pairs = _SIGNS // 2
    angles = torch.arange(WINDOW)[:, None] * _ROPE_THETA ** (-torch.arange(pairs) / pairs)
    query[:, _CONSTANT] = _SHARPNESS * torch.cat([angles.cos(), -angles.sin()], dim=1).flatten()
    key[:, _CONSTANT] = _SHARPNESS * (torch.arange(_HIDDEN) % _SIGNS < pairs)
    value[:, :_SIGNS] = torch.eye(_SIGNS).repeat(WINDOW, 1)
    output[_SIGNS:, _SIGNS:] = torch.eye(_HIDDEN - _SIGNS)  # The first slot has its token already.
    return {
        "input_layernorm": torch.full((_HIDDEN,), WINDOW**-0.5),  # which undoes the norm of a lone slot
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.o_proj": output,
    }


def _mlp(following, signs):
    """A gate is positive only if every sign of its run matches. Where several do, the longest run weighs the most."""
    neurons = -(-len(following) // 64) * 64
    gate, up, down = torch.zeros(neurons, _HIDDEN), torch.zeros(neurons, _HIDDEN), torch.zeros(_HIDDEN, neurons)
    up[:, _CONSTANT] = 1
    for neuron, (seen, token) in enumerate(following.items()):
        width = _SIGNS * len(seen)
        gate[neuron, :width] = _GAIN * signs[list(seen)].flatten()
        gate[neuron, _CONSTANT] -= _GAIN * (width - 1)
        down[:_SIGNS, neuron] = 1.2 ** len(seen) * signs[token]
    return {
        "post_attention_layernorm": torch.ones(_HIDDEN),
        "mlp.gate_proj": gate,
        "mlp.up_proj": up,
        "mlp.down_proj": down,
    }

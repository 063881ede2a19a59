"""From a model's name to its config, its tokenizer's files and its tensors.

hub            the way in: `find_model` and `download`
snapshots      which files of a commit on the hub are needed, and which of them are cached
folder         `Checkpoint`, a model as far as its small files describe it
config         reads config.json as Transformers does
rope_spelling  mends a config that has both spellings of the rotary positions
adapter        a LoRA adapter's options and tensor names
overlay        shows a model with other files: an adapter beside its base, or a mended config
cache          what is derived from a model's files and kept in ~/.cache/triton-ssd
weight_files   refuses a file of weights that is cut short
quantization   which quantized formats can be unpacked
drafts         the default draft for a target's name
gguf/          makes a GGUF file look like any other model
tensors/       reads the weights as floats
"""

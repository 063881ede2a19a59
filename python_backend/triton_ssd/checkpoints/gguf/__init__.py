"""Makes a GGUF file look like any other model: a folder with a config, a tokenizer and an index of its tensors.

header.py         what a file says before its weights
architectures.py  what sets each of llama.cpp's architectures apart
config.py         from llama.cpp's names for settings to those of Transformers
rope.py           the same for the scaling of rotary positions
names.py          the same for tensors, with what the converter did to each
tokenizer.py      from the vocabulary that a file carries to tokenizer.json
pretokenizers.py  the ways to split text that a file may name
folder.py         keeps that folder in the cache
choice.py         which of several files a name means
sources.py        finds the files, on disk or on the hub
"""

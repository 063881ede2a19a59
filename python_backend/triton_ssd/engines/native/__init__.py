"""Our own decoder, for the families of `families.py`.

From a checkpoint to a model:
families      how each family differs from Llama, as data
support       names what a config asks for and the engine, or one of its devices, lacks
architecture  makes the list of `layers` from a family and a config, without torch
inventory     gives the stored tensors one set of names, drops those of other modalities, and merges an adapter
reader        arranges them as the parts of `tensors`, which has each part's formula. Devices see nothing else.
rope          makes the tables of the rotary positions
costs         says what the KV cache takes in bytes
loading       builds the `decoder` for a plan, on `cpu/` or `cuda/`

The KV cache, on any device:
pool          the free slots, and the pages of the prefix cache
kv            the slots of one sequence and its tree
snapshots     the pool of a model with sliding or recurrent layers
resuming      one sequence of such a model
rows          turns queries into the rows of a pass
"""

"""Each kind of block: its weights, how they are loaded, and its stages. `tensors.py` has the formulas.

A block's weights come with its buffers, which all blocks of the same sizes share. Every layer has the same types, so
a block that it lacks is an empty one.
"""

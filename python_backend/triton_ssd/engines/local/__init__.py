"""A target and a draft on a decoder in this process: the part that `native` and `transformers` share.

decoder     what such an engine implements
target      makes a target of a decoder
draft       makes a draft of a decoder
engine      what those two share
sampler     picks tokens from its logits
shortlist   the tokens that a draft needs logits for
longrope    one decoder for a model that changes its rotary positions beyond a length
"""

"""A target and a draft on a decoder in this process: the part that `native` and `transformers` share.

decoder     what such an engine implements
engines     makes a target or a draft of a decoder
sampler     picks tokens from its logits
shortlist   the tokens that a draft needs logits for
longrope    one decoder for a model that changes its rotary positions beyond a length
"""

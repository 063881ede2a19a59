"""Reads a checkpoint's weights, whatever their format, as floats under the names that Transformers gives them.

Only this part of `checkpoints` imports torch.
"""

"""Reads a checkpoint's weights, whatever their format, as floats under the names that Transformers gives them.

Only this part of `checkpoints` imports torch.

reading     the way in: `stored_tensors`
deferred    tensors that are read a few rows at a time
quantized   unpacks FP8, MXFP4, AWQ, GPTQ and compressed-tensors, with `packed` for the integers
gguf        unpacks GGUF, and `gguf_joins` joins the results for the `transformers` engine
lora        merges an adapter
"""

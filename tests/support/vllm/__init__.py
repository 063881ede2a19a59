"""Runs the vllm engine on the real vLLM, on the CPU. The product believes in GPUs, and `python` here hides them.

vLLM's scheduler, KV manager, workers and sampler are those that a GPU runs. `kernels` and `delta` stand in for the CPU
kernels that its wheel lacks. A start takes about 10 seconds, so the tests of a file share one. A tiny model needs
`head_dim=32`.
"""

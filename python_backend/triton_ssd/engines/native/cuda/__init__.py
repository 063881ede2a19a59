"""The native decoder on a GPU: passes of fixed shapes in CUDA graphs, with the sampling on the device.

The matrix products are cuBLAS's. The other kernels are in OpenAI's Triton language, which comes with torch and has
only its name in common with the server.
"""

"""The native decoder on a GPU: passes of fixed shapes in CUDA graphs, with the sampling on the device.

The matrix products are cuBLAS's. The other kernels are in OpenAI's Triton language, which comes with torch and has
only its name in common with the server. It compiles them at the first start, with a C compiler and Python's headers.

decoder    answers queries with passes
model      the layers, captured in graphs
layout     tells the kernels of a pass's rows
queue      the CUDA stream, and the copies to and from it
weights    brings the weights to the device
mixer      what `attention` and `delta` share
rowwise    norms and the MLP's gate
processor  penalties, biases and masks
sampler    picks tokens, with `cut` for top-k, top-p and min-p and `scores` for the noise
frontier   grows the draft's trees, with `choice` for the rows of each step
sources    guesses and lookup on the device, which `listing` prepares for each call
"""

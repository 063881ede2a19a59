"""The native engine's pass for x86 CPUs, compiled with Numba. All dtypes run the same code, but for `tile`.

The host's side:
features      which kernels this CPU can run, and how they pad
decoder       answers queries with passes
model         owns the weights, the threads and the compiled pass
loader        packs and quantizes the weights at each start
rows          a pass's rows as arrays, and their order in a recurrent layer

The pass:
forward       runs the layers, each made of `blocks/`
stream        the residual stream that the blocks read and add to
attention     attention over the KV store
delta         the recurrence of Gated DeltaNet
outliers      the few neurons that stay in floating point
rowwise       norms and activations
matrix        matrix products, with `formats` for their operands, `quantize` to make those and `tile` for the inner loop

What the kernels are written with:
jit           how they are compiled, and `kernel_cache` how they are kept
vectors       16 floats as one value
instructions  the integer products of AVX2 and AVX-512 VNNI
tasks         shares a pass between threads
structs       passes nested NamedTuples by reference
memory        aligned arrays
"""

import os

# Numba turns AVX off for some CPU names that virtual machines report. We go by the CPU's features instead.
os.environ["NUMBA_ENABLE_AVX"] = "1"

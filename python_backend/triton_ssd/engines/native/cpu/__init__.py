"""The native engine's pass for x86 CPUs, compiled with Numba."""

import os

# Numba turns AVX off for some CPU names that virtual machines report. We go by the CPU's features instead.
os.environ["NUMBA_ENABLE_AVX"] = "1"

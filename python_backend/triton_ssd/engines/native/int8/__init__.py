"""The native engine's int8 pass for x86 CPUs, compiled with Numba."""

"""Measurements for those who develop triton-ssd. They are not in the wheel: run `python -m benchmarks.NAME` in a clone.

quality       how far each dtype moves a model from float32
floor         how close `ar` on a CPU comes to the time of reading its weights, and the server's memory
hybrid        what Gated DeltaNet costs on a CPU
passes        what a pass of the native engine costs on a GPU
rules         tokens per round under each acceptance rule
server_check  `serve` on random weights, which scripts/gpu-check runs
rounds/       what the rounds around the passes cost and bring
"""

"""Measuring speed: `bench`, `tune` and `profile`.

benchmark     what `bench` measures, in its order
lineup        the modes and peers that the user names
workload      the requests, made of our own `prompts` or of the user's `input_files`
server        the server under test
peers/        other ways to run the same target
measure       the timing loop, and the method
long_prompts  a round after a long prompt, and a chat's second turn
results       the arithmetic
report        all that a run found, and the format of its JSON
tables, conclusions, plots, timeline   the ways to show it
tuning        the search and the verdict of `tune`
simulation    the server at the speed of GPUs, without a GPU
profiling/    Model Analyzer and perf_analyzer
"""

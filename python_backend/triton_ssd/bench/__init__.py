"""Measuring speed: `bench`, `tune` and `profile`.

benchmark   what `bench` measures on a `server`, with the `lineup` of modes and `peers` that the user names
workload    the requests, from our own `prompts` or the user's `input_files`
measure     the timing loop, and `long_prompts` for two special cases
results     the arithmetic, which a `report` holds and `tables`, `conclusions`, `plots` and `timeline` show
tuning      the search of `tune`
simulation  GPU times without a GPU
profiling   Model Analyzer and perf_analyzer
"""

"""Runs Model Analyzer and perf_analyzer on a server of ours. `measure` has the steps."""

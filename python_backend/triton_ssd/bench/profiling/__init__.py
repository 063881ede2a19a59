"""Runs Model Analyzer and perf_analyzer on a server of ours.

plan      the loads and the variants to measure
inputs    the requests, as perf_analyzer reads them
studies   the folders that Model Analyzer runs in
tools     finds or installs both programs, which `program` runs
analyzer  one run of Model Analyzer
measure   both runs, whose figures `tables` shows
"""

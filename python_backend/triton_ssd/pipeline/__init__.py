"""The orchestrator. Start with `Scheduler._round`.

scheduler    runs the rounds of a `batch`, in which each `request` is a `sequence` with its `output`
speculator   has the draft grow the trees
verifier     has the target verify the proposals
lookup       indexes their texts between the rounds, and keeps their answers
rpc          times the calls to either, and finds out whether it is down

`telemetry` only measures.
"""

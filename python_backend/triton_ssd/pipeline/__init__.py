"""The orchestrator. Start with `Scheduler._round`.

scheduler    runs the rounds of a `batch`, in which each request is a `sequence` with its `answer`
speculator   comes up with proposals, from the `branches` that it has the draft make through the `draft_link`
verifier     sends them to the target
caller       times the calls to one `callee`, and finds out whether it is down
assembly     puts these together

`observer`, `record`, `timing` and `timeline` only measure.
"""

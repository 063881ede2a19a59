"""The orchestrator. Start with `Scheduler._round`.

scheduler    runs the rounds, by its `config`
batch        which sequences are in a round: the queue, admission and preemption
speculator   has the draft grow the trees
verifier     has the target verify the proposals
rpc          sends and times the calls of those two, and finds out whether a model is down
request      what goes in, and the chunks that come out
sequence     one request's tokens and tree
output       its text, its stops and its `parts`
lookup       indexes prompts and answers between the rounds
telemetry/   stats, metrics and logs, which change no round
"""

"""A target on vLLM, which cannot share an environment with Triton, and so runs in an interpreter of its own.

In the server, which never imports vLLM:
    installation  finds that interpreter, and reads what its vLLM knows
    support       whether a model and its options can run, when `auto` takes vLLM, and what its KV costs
    arguments     what vLLM is told to load
    process       starts the child, with the variables of `environment`
    session       drives the child, and loads the target
    rehearsal     asks for `doctor` what `survey` answers

In vLLM's interpreter:
    launcher      the child, which makes one step for each message
    core          steps vLLM's scheduler
    hooks         hands vLLM's workers our proposals and our picks
    survey        tells what is installed

In both are `messages`, and `failures`, which carries the cause of a failure to the server.

vLLM has no public way to take a proposal from outside, so `core`, `hooks` and `failures` use its private names, and any
other release is refused. Before you change `VERSION`, run `scripts/test -m vllm` and `-m "vllm and exhaustive"`, and
check `support` and `environment` against the new release's arguments and variables.
"""

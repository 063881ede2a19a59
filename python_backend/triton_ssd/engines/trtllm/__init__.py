"""A target and a draft on the LLM API of TensorRT-LLM, with its PyTorch backend.

Before it starts:  `support` checks a plan, `environment` imports it and tries MPI, and `staging` prepares its folder.
In our process:    `loading` chooses a method, and `session` starts and drives the `LLM`.
                   `draft` is the draft, and `fan` the target's fallback.
In its workers:    `worker` takes our orders and picks the tokens, and `hooks` gives it whole batches.

The target normally uses the *drafter method*, in `external/target.py`: TensorRT-LLM calls our drafter before each step,
and that waits for the round's proposals. A round is then one decode step, which can use a CUDA graph. That needs
`hooks`. Without them, or with the engine option `public_api_only`, the target uses the *fan method*.

This is written against the source of TensorRT-LLM near 1.2.1, and has run only on the stand-in in `tests/support`.
"""

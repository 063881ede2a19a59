"""What runs a model.

interface      what a target and a draft must do, which `conformance/` checks
choices        the engines by name, each with its declared capabilities
planning/      which engine, dtype and devices a checkpoint gets, and `loading` carries that out
workers        the callee's end of a call from the orchestrator
limits         what every engine does at the end of its model's context, vocabulary or KV
chunks         cuts a prefill into chunks
logprobs       log-probabilities, worked out where the logits are

local/         a target and a draft on a decoder in this process, which is one of the next two
native/        our own kernels, for a CPU or one GPU
transformers/  any other model that Transformers has
external/      what the next two share, which schedule for themselves in other processes
trtllm/        a target and a draft on TensorRT-LLM
vllm/          a target on vLLM
replay/        a target and a draft that take as long as a GPU would, for a simulation
"""

"""What the engines with a loop of their own share: `trtllm` and `vllm` schedule for themselves, in other processes.

link       the socket that carries a round, and what crosses it
session    what a running engine must offer, and the base classes of a target and a draft on one
target     the target, for which a sequence is one long request, and a round is one step
worker     our part of a step inside the engine's worker, where `sampler` picks the tokens
proof      the warm-up, and the proof at load that a right proposal is accepted
support    the checks of a setup, before anything loads

A *job* is one request to the engine, and its *tag* is the number by which both sides know it. An *order* is a job's
proposal for the next step.
"""

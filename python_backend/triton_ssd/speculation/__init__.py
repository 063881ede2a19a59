"""The algorithm: messages, outcome prediction, the speculation cache and the policy. No I/O, no tensors."""

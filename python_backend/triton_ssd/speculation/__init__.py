"""The algorithm: messages, outcome prediction and the speculation cache. No I/O, no tensors."""

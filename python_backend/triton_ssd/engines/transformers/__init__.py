"""The last resort: any decoder-only model of Transformers, on that library's own caches.

costs       what the config says of its memory, without torch
model       loads it
snapshots   what a cache must remember to go back, whatever its layers are
passes      calls the model, in one of several ways
probing     finds the fastest of those ways that gives the right logits
contexts    a sequence's snapshots, and those of closed sequences, within the KV memory
decoder     answers queries with all of these
"""

"""Speculative speculative decoding (SSD) as a Triton Inference Server ensemble."""

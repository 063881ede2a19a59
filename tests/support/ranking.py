"""The host's ranking below any given pick, as the oracle for a device that has picked by itself."""

from triton_ssd.sampling.sampler import _noisy, _rank


def rank_tokens(logits, sampling, position, picked):
    return _rank(_noisy(logits, sampling, position), picked)

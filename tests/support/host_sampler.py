"""The sampler in an engine's worker, without its kernels. vLLM's interpreter imports this too."""

import numpy as np
import torch

from tests.support.gpu import HAS_GPU
from tests.support.ranking import rank_tokens
from triton_ssd.engines.external import sampler
from triton_ssd.engines.native.cuda.sampler import NO_TOKEN
from triton_ssd.sampling.acceptance import CHILDREN
from triton_ssd.sampling.sampler import pick_token


class HostSampler:
    """`DeviceSampler` in numpy, since its kernels take seconds in the interpreter. test_cuda.py compares the two."""

    def __init__(self, queue, max_rows):
        self.results = torch.zeros(max_rows, 1 + 2 * CHILDREN)

    def prepare(self, samplings, positions):
        self._rows = list(zip(samplings, positions, strict=True))

    def pick(self, logits, cuts, wants_candidates):
        assert logits.is_contiguous()
        assert cuts == any(sampling.cuts for sampling, _ in self._rows)
        for result, row, (sampling, position) in zip(self.results.numpy(), logits.numpy(), self._rows, strict=False):
            token = pick_token(row, sampling, position)
            result[0] = NO_TOKEN if token is None else token
            if wants_candidates and token is not None:
                beliefs = rank_tokens(row, sampling, position, token)
                result[1:] = np.pad(
                    [list(beliefs), list(beliefs.values())], [(0, 0), (0, CHILDREN - len(beliefs))]
                ).ravel()


def sample_on_host():
    if not HAS_GPU:
        sampler.DeviceSampler = HostSampler

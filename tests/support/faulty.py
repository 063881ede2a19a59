"""Targets that are wrong in one way each. An engine's process imports this, so it stays clear of torch."""

import os
import signal
import sys
import threading
from dataclasses import replace

import numpy as np

from triton_ssd.engines.local.target import LocalTarget
from triton_ssd.speculation.messages import Outcome
from triton_ssd.speculation.paths import chain


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Jittery(Wrapper):
    """A decoder whose passes of several rows move each logit by up to `error`."""

    def __init__(self, inner, error):
        super().__init__(inner)
        self.error, self.random = error, np.random.default_rng(0)

    def logits(self, queries):
        return [
            rows + self.error * (len(rows) > 1) * self.random.uniform(-1, 1, rows.shape).astype(rows.dtype)
            for rows in self.inner.logits(queries)
        ]


class Mumbling(Jittery):
    """A decoder whose logits are nothing but noise, all within a near-tie of each other."""

    def logits(self, queries):
        return [self.random.uniform(0, self.error, rows.shape) for rows in self.inner.logits(queries)]


class Myopic(Wrapper):
    """A decoder whose rows all see the first drafted token in place of their own."""

    def logits(self, queries):
        return self.inner.logits([replace(q, suffix=q.suffix[:1] * len(q.suffix)) for q in queries])


class Credulous(LocalTarget):
    def verify(self, proposals):
        results = super().verify(proposals)
        return {
            name: Outcome((*chain(proposals[name]), result.bonus)) if isinstance(result, Outcome) else result
            for name, result in results.items()
        }


class Unsalted(LocalTarget):
    def open(self, sequence, tokens, sampling, max_length):
        super().open(sequence, tokens, replace(sampling, cache_salt=""), max_length)


class ShortSighted(LocalTarget):
    """It knows only bad words of one token."""

    def open(self, sequence, tokens, sampling, max_length):
        processors = replace(
            sampling.processors, bad_words=tuple(w for w in sampling.processors.bad_words if len(w) == 1)
        )
        super().open(sequence, tokens, replace(sampling, processors=processors), max_length)


class Hanging:
    def __init__(self, plan):
        pass

    def open(self, *arguments):
        threading.Event().wait()


class Raising(Hanging):
    def open(self, *arguments):
        raise RuntimeError("an illegal access")

    def shutdown(self):
        pass


def load_and_die(plan):
    print("the last words", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def load_too_much(plan):
    raise RuntimeError("CUDA out of memory")

"""The algorithm, with no I/O and no tensors. In the order of reading:

paths         the words
tree          a sequence's speculation cache, which is kept from round to round
sources       where its nodes come from, and their probabilities: the draft, `guesses` and `lookup`
selection     two inequalities: which nodes are verified, and whether the target waits for the draft
limits        the bounds on those, from the controls that a user sets in `config`
growth        how the draft spends a call, which the `stop_flag` can end
policy        what is learnt from each round: the `prices`, from measured `costs`, and the mode of `auto`
messages      the calls to the two models
"""

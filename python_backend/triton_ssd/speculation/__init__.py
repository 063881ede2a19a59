"""The algorithm, with no I/O and no tensors. In the order of reading:

paths       the terms, and the small types that all other files use
tree        a sequence's speculation cache, which is kept from round to round
sources     where its nodes and their probabilities come from: the draft, `guesses` and `lookup/`
selection   two inequalities: which nodes the target verifies, and whether it first waits for the draft
prices      the measured quantities in those inequalities
limits      the bounds on them, which follow from the controls that a user sets in `config`
growth      how the draft spends a call, until its budget is used up or the `stop_flag` is set
policy      what each round teaches: the prices, from the `costs` of passes, and the mode that `auto` picks
messages    the calls to the two models, and their replies
"""

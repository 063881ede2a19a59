"""The algorithm, with no I/O and no tensors. In the order of reading:

messages                      the words, and the calls that carry them
prediction, spread            guess a round's outcomes, and pick those that get a branch
cache, mailbox                hold the branches, and stop those that have lost
fallback, ngram               make a proposal when there is no branch
controls, tactic              what a user sets, and what a round follows
evidence, forecast, policy    get from the one to the other, by measuring
"""

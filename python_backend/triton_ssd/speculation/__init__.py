"""The algorithm, with no I/O and no tensors. In the order of reading:

messages      the words, and the calls that carry them
tree          a sequence's speculation cache, which is kept from round to round
scoring       how likely the text is to pass through a node, and `lookup` for nodes that the text itself suggests
selection     the one rule: which nodes are verified, which are expanded, and whether the target waits
growth        how the draft spends a call, which the `stop_flag` can end
policy        the prices in that rule and the mode of `auto`, from measured `costs`
config        what a user may set
"""
